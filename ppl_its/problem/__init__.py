"""What the user knows: the bandit, the experts and their logs. Input is checked once, here."""

from ppl_its.problem.bandit import Bandit, per_arm_features
from ppl_its.problem.expert import Expert
from ppl_its.problem.logs import Demonstrations, History
from ppl_its.problem.problem import Demos, Problem, Rows

__all__ = [
    "Bandit",
    "Demonstrations",
    "Demos",
    "Expert",
    "History",
    "Problem",
    "Rows",
    "per_arm_features",
]
