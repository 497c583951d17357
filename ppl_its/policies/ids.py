"""Variance-based information-directed sampling (Russo and Van Roy 2018; Section 4.2)."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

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

    def chances(self, key: Array, outlook: Outlook) -> Float[Array, " K"]:
        regret, gain = regrets_and_gains(outlook)
        arms = jnp.arange(len(regret))
        firsts = arms
        if len(arms) > _CANDIDATES:
            alone = jnp.where(outlook.offered, _ratio(regret, gain), jnp.inf)
            _, best_alone = lax.top_k(-alone, _CANDIDATES)
            firsts = best_alone.astype(int)

        # Each has a row for a pair's first arm, and a column for its second.
        more_regret = regret[firsts][:, None] - regret[None, :]
        more_gain = gain[firsts][:, None] - gain[None, :]
        # The ratio is convex in the first arm's share, and this is its stationary point.
        stationary = regret[None, :] / more_regret - 2 * gain[None, :] / more_gain
        all_or_none = jnp.where(more_regret < more_gain, 1.0, 0.0)
        shares = jnp.where(more_regret * more_gain > 0, stationary, all_or_none).clip(0, 1)
        ratios = _ratio(regret[None, :] + shares * more_regret, gain[None, :] + shares * more_gain)

        possible = outlook.offered[firsts][:, None] & outlook.offered[None, :]
        at = jnp.where(possible, ratios, jnp.inf).argmin()
        row, second = divmod(at, len(arms))
        share = shares.ravel()[at]
        return jnp.where(arms == firsts[row], share, 0.0) + jnp.where(
            arms == second, 1 - share, 0.0
        )


def regrets_and_gains(outlook: Outlook) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """Each arm's expected regret, and how much its mean varies with the best arm."""
    values = outlook.values
    best = outlook.best()
    regret = outlook.average((best * values).sum(1, keepdims=True) - values)
    gaps = outlook.weights[:, None] * (values - outlook.average(values)[None, :])
    chances = outlook.average(best)
    if len(chances) > len(values):  # No more arms than draws are ever the best.
        chances, some = lax.top_k(chances, len(values))
        best = best[:, some]
    return regret, (product(best.T, gaps) ** 2 / chances.clip(1e-300)[:, None]).sum(0)


def information_ratio(outlook: Outlook, chances: Array) -> Array:
    """Of playing each arm with these chances."""
    regret, gain = regrets_and_gains(outlook)
    return _ratio((chances * regret).sum(), (chances * gain).sum())


def _ratio(regret: Array, gain: Array) -> Array:
    """It is 0 without regret, even where there is nothing left to learn."""
    return regret**2 / gain.clip(1e-150)
