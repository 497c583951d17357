"""What can go wrong with the draw behind a decision, in `Agent` and `simulate` alike."""

import jax.numpy as jnp
from jax import Array

from ppl_its.samplers.contract import Info

HEALTH = ("divergences", "stuck", "failed_solves")
# Shares of all decisions. A carried chain recovers from a rare divergence by its next slice step.
TOLERATED = {"divergences": 0.05, "stuck": 0.01, "failed_solves": 0.0}


def faults(info: Info, theta: Array, last: Array) -> Array:
    """(3,): 1 for each entry of `HEALTH` that befell a draw. It is stuck if θ is still `last`."""
    diverging, stuck, failed = (
        jnp.asarray(info.get(name, False), bool) for name in ("diverging", "stuck", "failed")
    )
    return jnp.stack([diverging, stuck | jnp.all(theta == last), failed]).astype(int)
