"""What the people in a log without rewards prefer, as against what is best.

The best option has the highest a·θ. People see θ through errors of their own and one that they
share, and no number of choices removes the doubt about those. What they prefer is what their
choices follow, the logits β a·ϑ of Eq. 2.1, and enough choices do settle that.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_its.inference.target import Target
from ppl_its.inference.targets import target_of
from ppl_its.inference.values import Values
from ppl_its.model import running
from ppl_its.model.spec import Sample
from ppl_its.model.supply import Supply
from ppl_its.posterior import tables
from ppl_its.posterior.predictive import mapped
from ppl_its.problem import Bandit, Problem, Table
from ppl_its.problem.table import Options
from ppl_its.runtime.mapping import CELLS, gathered

# Choices for each entry of θ, from which on other people show a taste of their own.
_ENOUGH = 10
_FEWEST_DRAWS = 200


@dataclass(frozen=True)
class Crowd:
    """The experts of one task whose choices count, each once however many choices they made."""

    decisions: dict[int, int]  # by the expert's position
    beliefs: Float[np.ndarray, "n J d"]
    weights: Float[np.ndarray, "n J"]  # β, or −β for costs, times the chance of no lapse
    total: Values  # the members' weighted beliefs, summed

    @classmethod
    def of(cls, problem: Problem, draws: Mapping[str, np.ndarray]) -> "Crowd | None":
        """None if nobody's choices count, or the draws have no belief for each expert.

        Nor do beliefs add up where the logits do not follow them in a straight line.
        """
        if not problem.bandit.is_linear:
            return None
        beliefs = draws.get("belief", np.zeros(0))
        members = np.flatnonzero(_count(problem)).tolist()
        if not members or beliefs.shape[1:] != (len(problem.demos), *problem.theta_shape):
            return None

        def parameter(name: str) -> Float[np.ndarray, "n J"]:
            if np.shape(draws.get(name, ())) == beliefs.shape[:2]:
                return draws[name]
            given = [vars(expert)[name] for expert in problem.experts]
            return np.tile([x if isinstance(x, float) else 0.0 for x in given], (len(beliefs), 1))

        weights = problem.bandit.family.sign * parameter("beta") * (1 - parameter("lapse"))
        total = np.sum([weights[:, j, None] * beliefs[:, j] for j in members], axis=0)
        decisions = {j: problem.demos[j].size for j in members}
        return cls(decisions, beliefs, weights, _as_values(total))

    def values(self, without: int | None = None) -> Values:
        """The members' average logits, as draws that stand in for θ."""
        total = self.total.theta
        count = len(self.decisions)
        if without in self.decisions:
            total = total - self.weights[:, without, None] * self.beliefs[:, without]
            count -= 1
        return Values(self.total.target, {"theta": total / count})

    def can_judge(self, expert: int) -> bool:
        """Whether the others chose often enough. If not, their beliefs only echo this expert's."""
        own = self.decisions.get(expert, 0)
        others = sum(self.decisions.values()) - own
        return others >= max(1, min(own, _ENOUGH * self.beliefs.shape[-1]))


def _count(problem: Problem) -> Bool[np.ndarray, " J"]:
    """Whose choices tell of what they like."""
    counts = [len(x) > 0 and x.expert.lam != 0 and x.expert.beta != 0 for x in problem.demos]
    return np.array(counts, bool)


def _as_values(coefficients: Float[np.ndarray, "n *T d"]) -> Values:
    """Draws by which an option is worth a·coefficients, whatever the kind of reward."""
    plain = target_of(Problem.of(Bandit.independent(coefficients.shape[-1])))
    return Values(plain, {"theta": coefficients})


def likings(problem: Problem, target: Target, draws: Mapping[str, np.ndarray]) -> Values | None:
    """The average logits of those who chose in each task. None if the draws do not tell."""
    if problem.tasks is None:
        crowd = Crowd.of(problem, draws)
        return None if crowd is None else crowd.values()
    # Across tasks the beliefs are too many to keep, so the model works them out again.
    counts = _count(problem)
    adds_up = problem.bandit.is_linear and not target.is_whole
    if not (adds_up and counts.any() and target.predicts_choices(draws)):
        return None
    return _as_values(gathered(mapped(_likings_by_task, None, dict(draws), target, counts)))


def _likings_by_task(
    _: None, sample: Sample, target: Target, counts: Bool[Array, " J"]
) -> Float[Array, "T d"]:
    model = target.model
    sites = running.run(model, Table(), Supply(given=sample, scores=False))
    weights = counts * model.family.sign * sites["beta"] * (1 - sites["lapse"])
    expert, task = model.beliefs.expert, model.beliefs.task
    total = jax.ops.segment_sum(weights[expert, None] * sites["belief"], task, model.num_tasks)
    members = jax.ops.segment_sum(1.0 * counts[expert], task, model.num_tasks)
    return total / members.clip(1)[:, None]


def preference_table(
    draws: Values, options: Options, offered: Bool[np.ndarray, "*T K"], interval: float
) -> dict[str, np.ndarray]:
    """`prob_preferred`, `rank_low` and `rank_high` for each option that is on offer."""
    columns = {"prob_preferred": tables.prob_best(draws, options, offered)}
    # Ranks need all options at once, so very many options get fewer draws.
    draws = draws[tables.spread(len(draws), max(_FEWEST_DRAWS, CELLS // offered.size))]
    columns |= ranks(np.where(offered, draws.scores(options), np.nan), interval)
    return {name: x[offered] for name, x in columns.items()}


def ranks(
    values: Float[np.ndarray, "n ... K"], interval: float
) -> dict[str, Int[np.ndarray, "... K"]]:
    """A central interval for the rank of each option, where the largest is number 1.

    Options that tie span all the places that they share, and NaN comes last.
    """
    low, high = tables.ends(interval)
    table = pd.DataFrame(values.reshape(-1, values.shape[-1]))

    def ranked(ties: str) -> np.ndarray:
        found = table.rank(axis=1, method=ties, ascending=False, na_option="bottom")
        return found.to_numpy(int).reshape(values.shape)

    return {
        "rank_low": np.quantile(ranked("min"), low, axis=0, method="lower"),
        "rank_high": np.quantile(ranked("max"), high, axis=0, method="higher"),
    }
