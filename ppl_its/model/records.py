"""An expert's competence in the terms that a record over many tasks shows (docs/tasks.md).

One choice in a task shows only how far it follows θ: the expert's *signal*. Whether the rest is
carelessness or a firmly held error shows only in choices that repeat. So a record ties β to λ along
a curved ridge, and the default priors are put on the signal and on the *surplus*, where it is flat.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from ppl_its.model.priors import believed_sd
from ppl_its.runtime.loops import namespace

# The softmax is the argmax of the logits plus Gumbel noise of this variance.
GUMBEL_VARIANCE = math.pi**2 / 6


def attenuation(logit_error: Any, variance: Any = 1.0) -> Any:
    """The factor on a lone choice's logits that stands for its error, of sd `logit_error`.

    The error adds to the softmax's own noise, and the sum is taken as Gumbel noise again.
    """
    return 1 / namespace(logit_error).sqrt(1 + logit_error**2 * variance / GUMBEL_VARIANCE)


def competence(signal: Array, surplus: Array, seen: Array, variances: Any) -> tuple[Array, Array]:
    """β and the error's scale, where the decisiveness is √(signal² + surplus²).

    The signal is the sd of a lone choice's logits. `seen` and `variances` are as in `believed_sd`.
    """
    logit_error = surplus * attenuation(signal)
    beta = signal / attenuation(logit_error) / believed_sd(variances, seen, 0.0)
    return beta, logit_error / jnp.abs(beta) / _sd(variances[2])


def habit_of_a_logit(beta: Array, error_scale: Array, prior_scale: Array, variances: Any) -> Array:
    """The habit, in prior sds, that moves a lone choice's logits by about 1."""
    slope = jnp.abs(beta) * attenuation(beta * error_scale, variances[2])
    return 1 / (jnp.where(slope > 0, slope, 1 / prior_scale) * prior_scale * _sd(variances[1]))


def _sd(variance: Any) -> Array:
    return jnp.sqrt(jnp.where(variance > 0, variance, 1.0))
