"""The Thompson step of Section 3, which `Agent` and `simulate` share for every method.

It has two halves, so that an agent can offer any number of options without compiling again.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_its.inference.evidence import Evidence, Sample
from ppl_its.inference.samplers.contract import Adapter, Info

HEALTH = ("divergences", "stuck", "failed_solves")
# Shares of all decisions. A carried chain recovers from a rare divergence by its next slice step.
TOLERATED = {"divergences": 0.05, "stuck": 0.01, "failed_solves": 0.0}


class Draw(NamedTuple):
    sample: Sample
    state: Any
    health: Array  # (3,): 1 for each entry of `HEALTH` that befell this draw
    info: Info


def draw_theta(sampler: Adapter, key: Array, state: Any, evidence: Evidence, last: Array) -> Draw:
    """A draw from the current posterior. It counts as stuck if θ is still `last`."""
    sample, state, info = sampler.draw(key, state, evidence)
    diverging, stuck, failed = (
        jnp.asarray(info.get(name, False), bool) for name in ("diverging", "stuck", "failed")
    )
    stuck |= jnp.all(sample["theta"] == last)
    return Draw(sample, state, jnp.stack([diverging, stuck, failed]).astype(int), info)


def values(theta: Any, options: Any) -> Any:
    """(K,): a·θ for each option, in NumPy or JAX. Thompson sampling plays the largest."""
    # Unlike a matrix product, this gives equal options exactly equal values.
    return (options * theta[None, :]).sum(-1)
