"""What the user knows: the bandit, the experts and their logs. Input is checked once, here."""

from ppl_its.problem.bandit import Bandit, per_arm_features
from ppl_its.problem.expert import Expert
from ppl_its.problem.logs import Demonstrations, History
from ppl_its.problem.problem import Demos, Problem
from ppl_its.problem.table import Decisions, Rows, Table

__all__ = [
    "Bandit",
    "Decisions",
    "Demonstrations",
    "Demos",
    "Expert",
    "History",
    "Problem",
    "Rows",
    "Table",
    "per_arm_features",
]
