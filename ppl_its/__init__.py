"""Informed Thompson sampling (Hao et al. 2023): learn from an expert's rewards and choices.

Every public name is listed here. Each is imported on first use, so that `ppl-its --help` does not
wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl_its._version import __version__ as __version__

if TYPE_CHECKING:
    from ppl_its.agent.agent import Agent as Agent
    from ppl_its.errors import (
        InferenceWarning as InferenceWarning,
        InputError as InputError,
        SamplerError as SamplerError,
    )
    from ppl_its.evaluation.bound import (
        Bound as Bound,
        informative_set_bound as informative_set_bound,
        regret_bound as regret_bound,
    )
    from ppl_its.evaluation.calibration import Calibration as Calibration, calibrate as calibrate
    from ppl_its.evaluation.comparison import compare as compare
    from ppl_its.evaluation.conformance import check_sampler as check_sampler
    from ppl_its.evaluation.offpolicy import evaluate as evaluate
    from ppl_its.inference.evidence import Evidence as Evidence
    from ppl_its.inference.plain import likelihood as likelihood, numpyro_model as numpyro_model
    from ppl_its.inference.samplers.bootstrap import Bootstrap as Bootstrap
    from ppl_its.inference.samplers.contract import Sampler as Sampler
    from ppl_its.inference.samplers.elliptical import Elliptical as Elliptical
    from ppl_its.inference.samplers.exact import Exact as Exact
    from ppl_its.inference.samplers.grid import Grid as Grid
    from ppl_its.inference.samplers.laplace import Laplace as Laplace
    from ppl_its.inference.samplers.nuts import NUTS as NUTS
    from ppl_its.inference.samplers.variational import Variational as Variational
    from ppl_its.io import Log as Log, example_log as example_log, read_log as read_log
    from ppl_its.policies.gittins import Gittins as Gittins
    from ppl_its.policies.greedy import Greedy as Greedy
    from ppl_its.policies.ids import IDS as IDS
    from ppl_its.policies.rule import Outlook as Outlook
    from ppl_its.policies.thompson import Thompson as Thompson
    from ppl_its.policies.top_two import TopTwo as TopTwo
    from ppl_its.policies.ucb import UCB as UCB
    from ppl_its.posterior.diagnostics import Diagnostics as Diagnostics
    from ppl_its.posterior.fitting import fit as fit
    from ppl_its.posterior.result import Posterior as Posterior
    from ppl_its.problem import (
        Bandit as Bandit,
        Demonstrations as Demonstrations,
        Expert as Expert,
        History as History,
        per_arm_features as per_arm_features,
    )
    from ppl_its.report.along import plot_along as plot_along
    from ppl_its.report.calibration import plot_calibration as plot_calibration
    from ppl_its.report.comparison import (
        plot_contours as plot_contours,
        plot_marginals as plot_marginals,
    )
    from ppl_its.report.regret import plot_regret as plot_regret
    from ppl_its.report.writing import write_report as write_report
    from ppl_its.simulation.regret import regret_table as regret_table
    from ppl_its.simulation.replay import Replay as Replay
    from ppl_its.simulation.scenario import Scenario as Scenario
    from ppl_its.simulation.simulation import simulate as simulate
    from ppl_its.simulation.sweeps import sweep as sweep

_MODULES = {
    "errors": ["InferenceWarning", "InputError", "SamplerError"],
    "problem": ["Bandit", "Demonstrations", "Expert", "History", "per_arm_features"],
    "io": ["Log", "example_log", "read_log"],
    "inference.evidence": ["Evidence"],
    "inference.plain": ["likelihood", "numpyro_model"],
    "inference.samplers.contract": ["Sampler"],
    "inference.samplers.nuts": ["NUTS"],
    "inference.samplers.bootstrap": ["Bootstrap"],
    "inference.samplers.elliptical": ["Elliptical"],
    "inference.samplers.grid": ["Grid"],
    "inference.samplers.exact": ["Exact"],
    "inference.samplers.laplace": ["Laplace"],
    "inference.samplers.variational": ["Variational"],
    "policies.rule": ["Outlook"],
    "policies.thompson": ["Thompson"],
    "policies.greedy": ["Greedy"],
    "policies.ucb": ["UCB"],
    "policies.ids": ["IDS"],
    "policies.gittins": ["Gittins"],
    "policies.top_two": ["TopTwo"],
    "posterior.diagnostics": ["Diagnostics"],
    "posterior.fitting": ["fit"],
    "posterior.result": ["Posterior"],
    "agent.agent": ["Agent"],
    "simulation.scenario": ["Scenario"],
    "simulation.replay": ["Replay"],
    "simulation.simulation": ["simulate"],
    "simulation.sweeps": ["sweep"],
    "simulation.regret": ["regret_table"],
    "evaluation.comparison": ["compare"],
    "evaluation.calibration": ["Calibration", "calibrate"],
    "evaluation.conformance": ["check_sampler"],
    "evaluation.bound": ["Bound", "informative_set_bound", "regret_bound"],
    "report.along": ["plot_along"],
    "evaluation.offpolicy": ["evaluate"],
    "report.writing": ["write_report"],
    "report.regret": ["plot_regret"],
    "report.comparison": ["plot_contours", "plot_marginals"],
    "report.calibration": ["plot_calibration"],
}
_HOME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
