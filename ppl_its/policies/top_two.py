"""Top-two Thompson sampling (Russo 2016), which finds the best arm in few pulls."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ppl_its.policies.rule import MixedRule, Outlook, winners
from ppl_its.problem import checks


@dataclass(frozen=True, kw_only=True)
class TopTwo(MixedRule):
    """Top-two Thompson sampling, which finds the best arm in few pulls, at a linear regret.

    It plays either a leader, drawn as by Thompson sampling, or a challenger.
    The challenger is the best arm of a draw in which the leader is not. Where the leader wins every
    draw, it is the arm that is fewest sds behind.

    It also takes `num_draws`, the posterior draws behind a decision, and `floor`, the chance of
    playing an arm at random instead.

    Args:
        leader: the chance of playing the leader.
    """

    leader: float = 0.5
    name: ClassVar[str] = "top_two"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.share(self.leader, "leader")

    def chances(self, key: Array, outlook: Outlook) -> Array:
        best = outlook.average(outlook.best())
        top = jnp.arange(len(best)) == best.argmax()
        others = jnp.where(top, 0.0, best)
        # An arm challenges each other leader in proportion to its own chance of being the best.
        odds = others / (1 - others)
        challenger = best * (odds.sum() - odds)

        gaps = outlook.values - outlook.values[:, best.argmax()][:, None]
        mean = outlook.average(gaps)
        behind = mean / jnp.sqrt(outlook.average((gaps - mean[None, :]) ** 2)).clip(1e-150)
        rivals = outlook.offered & ~top
        closest = jnp.where(rivals.any(), winners(behind, rivals), best)
        challenger += best.max() * jnp.where(others.sum() > 0, others / others.sum(), closest)
        return self.leader * best + (1 - self.leader) * challenger
