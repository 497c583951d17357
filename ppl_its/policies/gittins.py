"""An index in the manner of Gittins's, for a finite horizon."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_its.policies.rule import Outlook, Rule
from ppl_its.problem import checks


class _Ascent(NamedTuple):
    indices: Float[Array, " K"]
    is_rising: Array


@dataclass(frozen=True, kw_only=True)
class Gittins(Rule):
    """A Gittins-style index rule, which explores as far as the steps that are left can repay.

    An arm's index is the sure reward v for which one would give the arm up for good. It solves
    v − mean = `patience` × (steps left − 1) × E(value − v)₊. Given too short a horizon, the rule
    does worse than Thompson sampling.

    It also takes `num_draws`, the posterior draws behind a decision, and `floor`, the chance of
    playing an arm at random instead.

    Args:
        patience: 1 gives the exact index if one pull reveals an arm's value and there is no other
            arm to explore. Noise and other arms call for less.
    """

    patience: float = 0.2
    name: ClassVar[str] = "gittins"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self.patience, "patience", minimum=0)

    def __call__(self, key: Array, outlook: Outlook) -> Float[Array, " K"]:
        mean = outlook.average(outlook.values)
        future = self.patience * (outlook.steps_left - 1)

        # Newton's steps rise to the root, and end on it, since the equation is piecewise linear.
        def rise(now: _Ascent) -> _Ascent:
            above = jnp.where(outlook.values > now.indices[None, :], 1.0, 0.0)
            gain = outlook.average(above * outlook.values)
            chance = outlook.average(above)
            index = (mean + future * gain) / (1 + future * chance)
            return _Ascent(jnp.maximum(index, now.indices), (index > now.indices).any())

        first = _Ascent(mean, jnp.array(True))
        return lax.while_loop(lambda now: now.is_rising, rise, first).indices
