from .agent.agent import Agent as Agent
from .errors import (
    InferenceWarning as InferenceWarning,
    InputError as InputError,
    SamplerError as SamplerError,
)
from .evaluation.bound import (
    Bound as Bound,
    informative_set_bound as informative_set_bound,
    regret_bound as regret_bound,
)
from .evaluation.offpolicy import evaluate as evaluate
from .inference.fast.conditional import Conditional as Conditional, Point as Point
from .inference.fast.crowd_frame import CrowdFrame as CrowdFrame
from .inference.fast.evidence import Evidence as Evidence
from .inference.numpyro_api import likelihood as likelihood, numpyro_model as numpyro_model
from .inference.target import Frame as Frame, Target as Target
from .inference.targets import evidence as evidence
from .io import Log as Log, example_log as example_log, read_log as read_log
from .laboratory.benchmarking import benchmark as benchmark
from .laboratory.calibration import Calibration as Calibration, calibrate as calibrate
from .laboratory.comparison import compare as compare
from .laboratory.conformance import check_sampler as check_sampler
from .laboratory.cross_validation import leave_one_expert_out as leave_one_expert_out
from .laboratory.draws import Draws as Draws
from .laboratory.problems.catalogue import problems as problems
from .laboratory.problems.frozen import FrozenProblem as FrozenProblem
from .policies.gittins import Gittins as Gittins
from .policies.greedy import EpsilonGreedy as EpsilonGreedy, Greedy as Greedy
from .policies.ids import IDS as IDS
from .policies.improvement import Improvement as Improvement
from .policies.rule import Outlook as Outlook
from .policies.thompson import Thompson as Thompson
from .policies.top_two import TopTwo as TopTwo
from .policies.ucb import UCB as UCB
from .posterior.diagnostics import Diagnostics as Diagnostics
from .posterior.fitting import fit as fit
from .posterior.result import Posterior as Posterior, TaskPosterior as TaskPosterior
from .problem import (
    Bandit as Bandit,
    Demonstrations as Demonstrations,
    Expert as Expert,
    History as History,
    per_arm_features as per_arm_features,
)
from .report.benchmark_plots import (
    plot_error_against_cost as plot_error_against_cost,
    plot_regret_against_error as plot_regret_against_error,
)
from .report.comparison_plots import (
    plot_along as plot_along,
    plot_calibration as plot_calibration,
    plot_contours as plot_contours,
    plot_marginals as plot_marginals,
)
from .report.curves import plot_curves as plot_curves
from .report.regret_plot import plot_regret as plot_regret
from .report.writing import write_report as write_report
from .runtime.fusing import fused as fused
from .samplers.bootstrap import Bootstrap as Bootstrap
from .samplers.contract import Sampler as Sampler
from .samplers.elliptical import Elliptical as Elliptical
from .samplers.exact import Exact as Exact
from .samplers.from_blackjax import from_blackjax as from_blackjax
from .samplers.from_numpyro import from_numpyro as from_numpyro
from .samplers.grid import Grid as Grid
from .samplers.laplace import Laplace as Laplace
from .samplers.nuts import NUTS as NUTS
from .samplers.polished import Polished as Polished
from .samplers.variational import Variational as Variational
from .simulation.regret import regret_table as regret_table
from .simulation.replay import Replay as Replay
from .simulation.scenario import Scenario as Scenario
from .simulation.simulation import simulate as simulate
from .simulation.sweeps import sweep as sweep

__version__: str
