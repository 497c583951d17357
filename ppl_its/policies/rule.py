"""What a decision rule is given, and what the built-in ones share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, random
from jaxtyping import Bool, Float

from ppl_its.problem import checks

NUM_DRAWS = 128


class Outlook(NamedTuple):
    """The posterior at one decision, as a rule sees it.

    Attributes:
        values: (draws, K): each arm's mean reward, or minus its mean cost.
        weights: (draws,), summing to 1.
        offered: (K,) booleans.
        step: the decisions made so far.
        steps_left: those still to make, this one included.
        trials: (K,): how often each arm has been tried, with the trials whose outcome is pending.
        top: how many arms are wanted. Only a rule with `is_search` is told this and `trials`.
    """

    values: Float[Array, "n K"]
    weights: Float[Array, " n"]
    offered: Bool[Array, " K"]
    step: Array
    steps_left: Array
    trials: Float[Array, " K"] | None = None
    top: int | Array = 1

    def average(self, draws: Float[Array, "n K"]) -> Float[Array, " K"]:
        """The posterior mean of any quantity."""
        return (self.weights[:, None] * draws).sum(0)

    def best(self) -> Float[Array, "n K"]:
        """1 for the best arm on offer in each draw."""
        return winners(self.values, self.offered)


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    """Called with a key and an `Outlook`, it gives one score an arm. The best on offer is played.

    Args:
        num_draws: in the outlook.
        floor: the chance of playing an arm at random instead, so that no propensity is 0.
    """

    num_draws: int = NUM_DRAWS
    floor: float = 0.0
    name: ClassVar[str]
    is_deterministic: ClassVar[bool] = True
    is_search: ClassVar[bool] = False  # whether it goes by what has been tried; see `Outlook`

    def __post_init__(self) -> None:
        check_settings(self.num_draws, self.floor)

    @abstractmethod
    def __call__(self, key: Array, outlook: Outlook) -> Float[Array, " K"]: ...

    def chances(self, key: Array, outlook: Outlook) -> Float[Array, " K"]:
        """Of playing each arm."""
        return winners(self(key, outlook), outlook.offered)


@dataclass(frozen=True, kw_only=True)
class MixedRule(Rule):
    """One that draws its arm by its own `chances`, and ranks the others by their means."""

    is_deterministic: ClassVar[bool] = False

    def __call__(self, key: Array, outlook: Outlook) -> Float[Array, " K"]:
        arm = pick(random.uniform(key), self.chances(key, outlook))
        means = outlook.average(outlook.values)
        return jnp.where(jnp.arange(len(means)) == arm, jnp.inf, means)

    @abstractmethod
    def chances(self, key: Array, outlook: Outlook) -> Float[Array, " K"]: ...


def check_settings(num_draws: object, floor: object) -> None:
    checks.integer(num_draws, "a rule's num_draws")
    checks.share(floor, "floor")


def winners(scores: Float[Array, "... K"], offered: Bool[Array, " K"]) -> Float[Array, "... K"]:
    """1 for the highest score on offer, shared equally in a tie."""
    offered = jnp.broadcast_to(offered, scores.shape)
    scores = jnp.where(offered, scores, -jnp.inf)
    top = (offered & (scores == scores.max(-1, keepdims=True))).astype(float)
    return top / top.sum(-1, keepdims=True)


def pick(uniform: Array, chances: Array) -> Array:
    """An index with these relative chances, from one uniform number."""
    sums = chances.cumsum()
    return (sums > uniform * sums[-1]).argmax()
