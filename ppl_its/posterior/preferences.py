"""What the people in a log without rewards prefer, as against what is best.

The best option has the highest a·θ. People see θ through errors of their own and one that they
share, and no number of choices removes the doubt about those. What they prefer is what their
choices follow, the logits β a·ϑ of Eq. 2.1, and enough choices do settle that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.model.arm_values import Values
from ppl_its.model.rewards import family_of
from ppl_its.posterior import tables
from ppl_its.problem import Problem

# Choices for each entry of θ, from which on other people show a taste of their own.
_ENOUGH = 10


@dataclass(frozen=True)
class Crowd:
    """The experts whose choices count, each once however many choices they made."""

    decisions: dict[int, int]  # by the expert's position
    beliefs: np.ndarray  # (draws, J, d)
    weights: np.ndarray  # (draws, J): β, or −β for costs, times the chance of no lapse
    total: np.ndarray  # (draws, d): the members' weighted beliefs, summed

    @classmethod
    def of(cls, problem: Problem, samples: Mapping[str, np.ndarray]) -> "Crowd | None":
        """From draws (n, ...). None if nobody's choices count, or the draws have no beliefs."""
        beliefs, experts = samples.get("belief", np.zeros(0)), problem.experts
        decisions = {
            j: log.size
            for j, log in enumerate(problem.demos)
            if len(log) and log.expert.lam != 0 and log.expert.beta != 0
        }
        if not decisions or beliefs.shape[1:] != (len(experts), problem.bandit.dim):
            return None

        def parameter(name: str) -> np.ndarray:
            given = [x if isinstance(x := getattr(one, name), float) else 0.0 for one in experts]
            found = samples.get(name, np.zeros(0))
            return found if found.shape == beliefs.shape[:2] else np.tile(given, (len(beliefs), 1))

        weights = problem.bandit.family.sign * parameter("beta") * (1 - parameter("lapse"))
        total = np.sum([weights[:, j, None] * beliefs[:, j] for j in decisions], axis=0)
        return cls(decisions, beliefs, weights, total)

    def values(self, without: int | None = None) -> Values:
        """The members' average logits, as draws that stand in for θ."""
        total, count = self.total, len(self.decisions)
        if without in self.decisions:
            total = total - self.weights[:, without, None] * self.beliefs[:, without]
            count -= 1
        return Values(family_of("gaussian"), total / count, {})

    def can_judge(self, expert: int) -> bool:
        """Whether the others chose often enough. If not, their beliefs only echo this expert's."""
        own = self.decisions.get(expert, 0)
        others = sum(self.decisions.values()) - own
        return others >= max(1, min(own, _ENOUGH * self.total.shape[1]))


def preference_table(
    crowd: Crowd, options: Any, offered: np.ndarray, interval: float
) -> dict[str, np.ndarray]:
    """`prob_preferred`, `rank_low` and `rank_high` for each option that is on offer."""
    draws = crowd.values()
    chances = tables.prob_best(draws, options, offered)[offered]
    # Ranks need all options at once, so very many options get fewer draws.
    draws = draws[tables.spread(len(draws), max(200, tables.CELLS // len(options)))]
    return {"prob_preferred": chances} | ranks(tables.scores(draws, options)[:, offered], interval)


def ranks(values: np.ndarray, interval: float) -> dict[str, np.ndarray]:
    """A central interval for the rank of each column of draws, where the largest is number 1.

    Options that tie span all the places that they share.
    """
    (low, high), table = tables.ends(interval), pd.DataFrame(values)
    first, last = (
        table.rank(axis=1, method=end, ascending=False, na_option="bottom").to_numpy(int)
        for end in ("min", "max")
    )
    return {
        "rank_low": np.quantile(first, low, axis=0, method="lower"),
        "rank_high": np.quantile(last, high, axis=0, method="higher"),
    }
