"""The warm-up of a Hamiltonian chain: its step size, and a diagonal metric.

Each variance in the metric is sd(z) / sd(gradient), as in nutpie (Seyboldt and others). For a
Gaussian that is exact after a few draws, where sd(z)² alone needs hundreds.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from numpyro.infer.hmc_util import dual_averaging

_START_STEP, _UPDATE_STEP = dual_averaging()
_METRIC_SHARE = 0.75  # of the warm-up; the rest tunes only the step size
_PRIOR_DRAWS = 3.0  # that say the frame is already whitened
_STIFFEST = 6.0  # the greatest squared frequency that a lighter mass may cause


class Tuning(NamedTuple):
    step_size: Array
    inverse_mass: Array
    averaging: Any  # the state of NumPyro's dual averaging
    # Each (3, size): of z, its gradient and its last move. Later transitions weigh more.
    means: Array
    variances: Array

    @classmethod
    def start(cls, step_size: Array, inverse_mass: Array) -> "Tuning":
        zeros = jnp.zeros((3, len(inverse_mass)))
        return cls(step_size, inverse_mass, _START_STEP(jnp.log(2 * step_size)), zeros, zeros)

    def after(
        self, done: Array, total: Array, miss: Array, seen: Array, *, is_block: bool = False
    ) -> "Tuning":
        """After transition `done`, counted from 1, whose acceptance rate fell short by `miss`.

        `seen` is laid out as `means`. If z `is_block`, it moves while the rest of the chain is
        held, and only its gradient shows how much room that leaves.
        """
        averaging = _UPDATE_STEP(miss, self.averaging)
        step_size = jnp.exp(jnp.where(done < total, averaging[0], averaging[1]).clip(-700, 700))
        share, gap = 3 / (done + 2), seen - self.means
        variances = (1 - share) * (self.variances + share * gap**2)
        sd, gradient_sd = jnp.sqrt((done * variances[:2] + _PRIOR_DRAWS) / (done + _PRIOR_DRAWS))
        # This product is 1 unless the entry is tied to others. Then it creeps along their ridge, so
        # it gets a lighter mass, as far as the step size can bear.
        tie = sd * gradient_sd
        metric = sd / gradient_sd * jnp.minimum(tie, _STIFFEST / tie).clip(1.0)
        metric = gradient_sd**-2 if is_block else metric
        inverse_mass = jnp.where(done <= _METRIC_SHARE * total, metric, self.inverse_mass)
        return Tuning(step_size, inverse_mass, averaging, self.means + share * gap, variances)

    def transitions_for(self, correlation: float) -> Array:
        """That bring the slowest entry's autocorrelation down to `correlation`."""
        # At an autocorrelation of ρ, a move has 2 (1 − ρ) times the entry's variance.
        slowest = 1 - (self.variances[2] / (2 * self.variances[0] + 1e-300)).min()
        return jnp.ceil(math.log(correlation) / jnp.log(slowest.clip(0.1, 0.999))).astype(int)


def within_modes(inverse_mass: Array, is_split: Any) -> Array:
    """The tuned variances. Across two distant modes they would be far larger than in either."""
    return jnp.minimum(inverse_mass, jnp.where(is_split, 0.3, jnp.inf))
