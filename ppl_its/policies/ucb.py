"""Bayes-UCB (Kaufmann, Cappé and Garivier 2012): play the arm with the highest upper quantile."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from ppl_its.policies.rule import Outlook, Rule
from ppl_its.problem import checks

_HALVINGS = 20


@dataclass(frozen=True, kw_only=True)
class UCB(Rule):
    """Bayes-UCB: plays the arm whose mean reward has the highest upper posterior quantile.

    A quantile beyond the two highest draws is taken from a Gaussian tail with the draws' sd.
    It also takes `num_draws`, the posterior draws behind a decision, and `floor`, the chance of
    playing an arm at random instead.

    Args:
        quantile: a fixed level. By default it is 1 − 1 / (step + 2).
    """

    quantile: float | None = None
    name: ClassVar[str] = "ucb"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantile is not None:
            checks.share(self.quantile, "quantile", strictly=True)

    def __call__(self, key: Array, outlook: Outlook) -> Array:
        values = outlook.values
        mean = outlook.average(values)
        tail = 1 / (outlook.step + 2) if self.quantile is None else 1 - self.quantile
        # The part of that tail which the draws can show.
        seen = jnp.maximum(tail, jnp.minimum(0.5, 2 * (outlook.weights**2).sum()))

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = (low + high) / 2
            is_under = outlook.average(jnp.where(values > middle[None, :], 1.0, 0.0)) > seen
            return jnp.where(is_under, middle, low), jnp.where(is_under, high, middle)

        _, quantile = lax.fori_loop(0, _HALVINGS, halve, (values.min(0), values.max(0)))
        sd = jnp.sqrt(outlook.average((values - mean[None, :]) ** 2))
        return quantile + sd * (ndtri(seen) - ndtri(tail))
