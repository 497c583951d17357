"""The warm-up of a Hamiltonian chain: its step size, and a diagonal metric.

Each variance in the metric is sd(z) / sd(gradient), as in nutpie (Seyboldt and others). For a
Gaussian that is exact after a few draws, where sd(z)² alone needs hundreds.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpyro.infer.hmc_util import dual_averaging

_START_STEP, _UPDATE_STEP = dual_averaging()
_METRIC_SHARE = 0.75  # of the warm-up; the rest tunes only the step size
_PRIOR_DRAWS = 3.0  # that say the frame is already whitened
_STIFFEST = 6.0  # the greatest squared frequency that a lighter mass may cause


class Tuning(NamedTuple):
    step_size: Array
    inverse_mass: Float[Array, " size"]
    averaging: tuple[Array, ...]  # the state of NumPyro's dual averaging
    # Of z, its gradient and its last move. Later transitions weigh more.
    means: Float[Array, "3 size"]
    variances: Float[Array, "3 size"]

    @classmethod
    def start(cls, step_size: Array, inverse_mass: Float[Array, " size"]) -> "Tuning":
        zeros = jnp.zeros((3, len(inverse_mass)))
        return cls(step_size, inverse_mass, _START_STEP(jnp.log(2 * step_size)), zeros, zeros)

    def after(
        self,
        done: Array,
        total: Array,
        miss: Array,
        seen: Float[Array, "3 size"],
        *,
        is_block: bool = False,
    ) -> "Tuning":
        """After transition `done`, counted from 1, whose acceptance rate fell short by `miss`.

        `seen` is laid out as `means`. If z `is_block`, it moves while the rest of the chain is
        held, and only its gradient shows how much room that leaves.
        """
        averaging = _UPDATE_STEP(miss, self.averaging)
        latest, average, *_ = averaging
        step_size = jnp.exp(jnp.where(done < total, latest, average).clip(-700, 700))

        share = 3 / (done + 2)
        gap = seen - self.means
        variances = (1 - share) * (self.variances + share * gap**2)
        sd, gradient_sd = jnp.sqrt((done * variances[:2] + _PRIOR_DRAWS) / (done + _PRIOR_DRAWS))
        metric = gradient_sd**-2 if is_block else _metric(sd, gradient_sd)
        inverse_mass = jnp.where(done <= _METRIC_SHARE * total, metric, self.inverse_mass)
        return Tuning(step_size, inverse_mass, averaging, self.means + share * gap, variances)

    def transitions_for(self, correlation: float) -> Array:
        """That bring the slowest entry's autocorrelation down to `correlation`."""
        of_z, _, of_moves = self.variances
        # At an autocorrelation of ρ, a move has 2 (1 − ρ) times the entry's variance.
        slowest = 1 - (of_moves / (2 * of_z + 1e-300)).min()
        return jnp.ceil(math.log(correlation) / jnp.log(slowest.clip(0.1, 0.999))).astype(int)


def _metric(sd: Array, gradient_sd: Array) -> Array:
    # This product is 1 unless the entry is tied to others. Then it creeps along their ridge, so it
    # gets a lighter mass, as far as the step size can bear.
    tie = sd * gradient_sd
    return sd / gradient_sd * jnp.minimum(tie, _STIFFEST / tie).clip(1.0)


def within_modes(inverse_mass: Array, is_split: Bool[np.ndarray, "..."]) -> Array:
    """The tuned variances. Across two distant modes they would be far larger than in either."""
    return jnp.minimum(inverse_mass, jnp.where(is_split, 0.3, jnp.inf))
