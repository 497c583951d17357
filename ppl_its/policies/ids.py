"""Variance-based information-directed sampling (Russo and Van Roy 2018; Section 4.2)."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from ppl_its.policies.rule import MixedRule, Outlook
from ppl_its.runtime.linalg import product

# Among more arms than this, each pair has one of those that are the best alone.
_CANDIDATES = 64


@dataclass(frozen=True, kw_only=True)
class IDS(MixedRule):
    """Variance-based information-directed sampling (Section 4.2).

    It plays the mixture of two arms with the least squared regret for each unit of information.
    It also takes `num_draws`, the posterior draws behind a decision, and `floor`, the chance of
    playing an arm at random instead.
    """

    name: ClassVar[str] = "ids"

    def chances(self, key: Array, outlook: Outlook) -> Array:
        regret, gain = regrets_and_gains(outlook)
        arms = ones = jnp.arange(len(regret))
        if len(arms) > _CANDIDATES:
            alone = jnp.where(outlook.offered, _ratio(regret, gain), jnp.inf)
            ones = lax.top_k(-alone, _CANDIDATES)[1].astype(int)
        # The ratio is convex in the share of a pair's first arm, and this is its stationary point.
        more, further = (x[ones][:, None] - x[None, :] for x in (regret, gain))
        share = regret[None, :] / more - 2 * gain[None, :] / further
        share = jnp.where(more * further > 0, share, jnp.where(more < further, 1.0, 0.0)).clip(0, 1)
        ratios = _ratio(regret[None, :] + share * more, gain[None, :] + share * further)
        possible = outlook.offered[ones][:, None] & outlook.offered[None, :]
        at = jnp.where(possible, ratios, jnp.inf).argmin()
        one, other, share = ones[at // len(arms)], at % len(arms), share.ravel()[at]
        return jnp.where(arms == one, share, 0.0) + jnp.where(arms == other, 1 - share, 0.0)


def regrets_and_gains(outlook: Outlook) -> tuple[Array, Array]:
    """(K,) each: an arm's expected regret, and how much its mean varies with the best arm."""
    values, best = outlook.values, outlook.best()
    regret = outlook.average((best * values).sum(1, keepdims=True) - values)
    gaps = outlook.weights[:, None] * (values - outlook.average(values)[None, :])
    chances = outlook.average(best)
    if len(chances) > len(values):  # No more arms than draws are ever the best.
        chances, some = lax.top_k(chances, len(values))
        best = best[:, some]
    return regret, (product(best.T, gaps) ** 2 / chances.clip(1e-300)[:, None]).sum(0)


def information_ratio(outlook: Outlook, chances: Array) -> Array:
    """Of playing each arm with these chances."""
    return _ratio(*((chances * x).sum() for x in regrets_and_gains(outlook)))


def _ratio(regret: Array, gain: Array) -> Array:
    """It is 0 without regret, even where there is nothing left to learn."""
    return regret**2 / gain.clip(1e-150)
