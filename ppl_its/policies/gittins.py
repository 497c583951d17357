"""An index in the manner of Gittins's, for a finite horizon."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from ppl_its.policies.rule import Outlook, Rule
from ppl_its.problem import checks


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

    def __call__(self, key: Array, outlook: Outlook) -> Array:
        mean, future = outlook.average(outlook.values), self.patience * (outlook.steps_left - 1)

        # Newton's steps rise to the root, and end on it, since the equation is piecewise linear.
        def rise(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            above = jnp.where(outlook.values > carry[0][None, :], 1.0, 0.0)
            gain, chance = outlook.average(above * outlook.values), outlook.average(above)
            index = (mean + future * gain) / (1 + future * chance)
            return jnp.maximum(index, carry[0]), (index > carry[0]).any()

        return lax.while_loop(lambda carry: carry[1], rise, (mean, jnp.array(True)))[0]
