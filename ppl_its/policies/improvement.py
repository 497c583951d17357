"""Expected improvement, which seeks the best of many arms in few trials.

Rewards are noisy, so the mark to beat is not the highest of them. In each posterior draw it is the
highest value of the arms that have been tried, whether or not their outcomes have come.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_its.policies.rule import Outlook, Rule

# An arm with n trials has its gain divided by 1 + this × n, since one more reveals ever less.
_WEAR = 4.0


class _Batch(NamedTuple):
    places: Float[Array, " K"]  # `top` for its first arm, down to 1 for its last; else 0
    trials: Float[Array, " K"]  # its own among them


@dataclass(frozen=True, kw_only=True)
class Improvement(Rule):
    """Expected improvement: tries the arm that should most raise the best value of those tried.

    It seeks the best arm, whatever the trials pay. A batch is filled one arm at a time, and each
    counts as tried for the next. So do decisions that still wait for their outcome.

    Args:
        num_draws: the posterior draws behind a decision. Among many arms, more choose better.
        floor: the chance of playing an arm at random instead, so that no propensity is 0.
    """

    num_draws: int = 256
    name: ClassVar[str] = "improvement"
    is_search: ClassVar[bool] = True

    def __call__(self, key: Array, outlook: Outlook) -> Float[Array, " K"]:
        arms = jnp.arange(len(outlook.offered))

        def add_one(done: Array, batch: _Batch) -> _Batch:
            is_free = outlook.offered & (batch.places == 0)
            scores = jnp.where(is_free, gains(outlook, batch.trials), -jnp.inf)
            is_next = arms == (is_free & (scores == scores.max())).argmax()
            places = jnp.where(is_next, outlook.top - done, batch.places)
            return _Batch(places, batch.trials + is_next)

        none = jnp.zeros(len(arms))
        empty = _Batch(none, none if outlook.trials is None else none + outlook.trials)
        return lax.fori_loop(0, outlook.top, add_one, empty).places


def gains(outlook: Outlook, trials: Float[Array, " K"]) -> Float[Array, " K"]:
    """What one more trial of each arm should gain. Where no draw shows any, a number below 0."""
    leads = outlook.values - _marks(outlook, trials)
    above = outlook.average(jnp.maximum(leads, 0.0))
    below = outlook.average(jnp.maximum(-leads, 0.0))
    # An arm that has been tried can be chosen already, so its gain is in learning that we misjudge
    # it: that it is better if it seems worse, or worse if it seems better.
    gain = jnp.where(trials > 0, jnp.minimum(above, below), above) / (1 + _WEAR * trials)

    # Arms without a gain are ranked by how many sds they lie from their mark.
    lead = above - below
    sd = jnp.sqrt(outlook.average((leads - lead[None, :]) ** 2))
    distance = jnp.where(sd > 0, jnp.abs(lead) / sd, jnp.inf)
    return jnp.where(gain > 0, gain, -distance * jnp.sqrt(1 + trials))


def _marks(outlook: Outlook, trials: Float[Array, " K"]) -> Float[Array, "n K"]:
    """In each draw, the highest value of the other arms that have been tried.

    Where there is none it is the lowest value of all, so that the highest mean is tried first.
    """
    values = outlook.values
    is_tried = (trials > 0)[None, :]
    lowest = jnp.where(is_tried | outlook.offered[None, :], values, jnp.inf).min()
    tried = jnp.where(is_tried, values, lowest)
    is_first = jnp.arange(len(trials))[None, :] == tried.argmax(1)[:, None]
    first = tried.max(1, keepdims=True)
    second = jnp.where(is_first, lowest, tried).max(1, keepdims=True)
    return jnp.where(is_first, second, first)
