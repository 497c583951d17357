"""The chance of each option under any choice rule."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array


def log_chances(fn: Any, count: int) -> Array:
    """(..., K): the log chance of each of `count` options.

    A Categorical's `log_prob` gathers, which cannot be fused, and has no gradient at a chance of 0.
    """
    if isinstance(fn, dist.CategoricalLogits):
        return jax.nn.log_softmax(fn.logits)
    if isinstance(fn, dist.CategoricalProbs):
        never = fn.probs == 0
        return jnp.where(never, -jnp.inf, jnp.log(jnp.where(never, 1.0, fn.probs)))
    options = jnp.arange(count).reshape(-1, *[1] * len(fn.batch_shape))
    return jnp.moveaxis(fn.log_prob(options), 0, -1)
