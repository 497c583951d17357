"""Informed Thompson sampling (Hao et al. 2023): learn from an expert's rewards and choices.

Every public name is listed here. Each is imported on first use, so that `ppl-its --help` does not
wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl_its._version import __version__ as __version__

if TYPE_CHECKING:
    from ppl_its.errors import (
        InferenceWarning as InferenceWarning,
        InputError as InputError,
        SamplerError as SamplerError,
    )
    from ppl_its.io import Log as Log, example_log as example_log, read_log as read_log
    from ppl_its.model.evidence import Evidence as Evidence
    from ppl_its.model.plain import likelihood as likelihood, numpyro_model as numpyro_model
    from ppl_its.online.agent import Agent as Agent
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
    from ppl_its.report.calibration import plot_calibration as plot_calibration
    from ppl_its.report.comparison import (
        plot_contours as plot_contours,
        plot_marginals as plot_marginals,
    )
    from ppl_its.report.regret import plot_regret as plot_regret
    from ppl_its.samplers.bootstrap import Bootstrap as Bootstrap
    from ppl_its.samplers.contract import Sampler as Sampler
    from ppl_its.samplers.elliptical import Elliptical as Elliptical
    from ppl_its.samplers.exact import Exact as Exact
    from ppl_its.samplers.grid import Grid as Grid
    from ppl_its.samplers.laplace import Laplace as Laplace
    from ppl_its.samplers.nuts import NUTS as NUTS
    from ppl_its.samplers.variational import Variational as Variational
    from ppl_its.studies.bound import (
        Bound as Bound,
        informative_set_bound as informative_set_bound,
        regret_bound as regret_bound,
    )
    from ppl_its.studies.calibration import Calibration as Calibration, calibrate as calibrate
    from ppl_its.studies.comparison import compare as compare
    from ppl_its.studies.conformance import check_sampler as check_sampler
    from ppl_its.studies.regret import regret_table as regret_table
    from ppl_its.studies.replay import Replay as Replay
    from ppl_its.studies.scenario import Scenario as Scenario
    from ppl_its.studies.simulation import simulate as simulate
    from ppl_its.studies.sweeps import sweep as sweep

_MODULES = {
    "errors": ["InferenceWarning", "InputError", "SamplerError"],
    "problem": ["Bandit", "Demonstrations", "Expert", "History", "per_arm_features"],
    "io": ["Log", "example_log", "read_log"],
    "model.evidence": ["Evidence"],
    "model.plain": ["likelihood", "numpyro_model"],
    "samplers.contract": ["Sampler"],
    "samplers.nuts": ["NUTS"],
    "samplers.bootstrap": ["Bootstrap"],
    "samplers.elliptical": ["Elliptical"],
    "samplers.grid": ["Grid"],
    "samplers.exact": ["Exact"],
    "samplers.laplace": ["Laplace"],
    "samplers.variational": ["Variational"],
    "posterior.diagnostics": ["Diagnostics"],
    "posterior.fitting": ["fit"],
    "posterior.result": ["Posterior"],
    "online.agent": ["Agent"],
    "studies.scenario": ["Scenario"],
    "studies.replay": ["Replay"],
    "studies.simulation": ["simulate"],
    "studies.sweeps": ["sweep"],
    "studies.regret": ["regret_table"],
    "studies.comparison": ["compare"],
    "studies.calibration": ["Calibration", "calibrate"],
    "studies.conformance": ["check_sampler"],
    "studies.bound": ["Bound", "informative_set_bound", "regret_bound"],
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
