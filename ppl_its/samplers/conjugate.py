"""Exact draws where there are only Gaussian rewards: the sampler of the paper's two baselines."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, random

from ppl_its.inference.fast.evidence import Evidence
from ppl_its.model.spec import Sample
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import apply
from ppl_its.samplers.contract import Info


@dataclass(frozen=True)
class Conjugate:
    """Draws from the Gaussian factor. It is not public, since it would ignore any choices."""

    name: ClassVar[str] = "conjugate"
    approximate: ClassVar[bool] = False

    def init(self, key: Array, evidence: Evidence) -> tuple[()]:
        return ()

    def draw(self, key: Array, state: Any, evidence: Evidence) -> tuple[Sample, Any, Info]:
        return {"theta": fused(_one, evidence.is_small)(key, evidence)}, state, {}

    def draw_many(self, key: Array, state: Any, evidence: Evidence, count: int) -> tuple:
        return state, ({"theta": fused(_many, evidence.is_small)(key, evidence, count)}, {})


def _one(key: Array, evidence: Evidence) -> Array:
    factor = evidence.conditional()
    return factor.centre.theta + apply(factor.root, random.normal(key, (evidence.dim,)))


def _many(key: Array, evidence: Evidence, count: int) -> Array:
    """In mirrored pairs of single precision, since the random numbers are most of the cost."""
    factor = evidence.conditional()
    noise = random.normal(key, (-(-count // 2), evidence.dim), jnp.float32).astype(float)
    shifts = apply(factor.root[None], noise)
    return factor.centre.theta[None, :] + jnp.concatenate([shifts, -shifts])[:count]
