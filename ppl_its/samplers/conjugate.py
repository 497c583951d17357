"""The paper's structure: whether a target has it, and exact draws of θ where that is Gaussian."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, random
from jaxtyping import Float

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import apply, covariance_root, product, solve, transpose
from ppl_its.samplers.contract import Info


def require_conditional(name: str, evidence: Target) -> Evidence:
    """For the sampler `name`, refuse a posterior that is more than its `conditional()`."""
    if evidence.extras or not isinstance(evidence, Evidence):
        beyond = " or ".join(evidence.extras) or "a model without sufficient statistics"
        raise SamplerError(
            f"'{name}' is built on the Gaussian prior and a log-concave likelihood, so it cannot "
            f"serve {beyond}; use 'nuts', 'elliptical' or 'variational'"
        )
    if evidence.inferred:
        raise SamplerError(
            f"'{name}' cannot infer {', '.join(evidence.inferred)}; give numbers instead, "
            "or use 'nuts'"
        )
    return evidence


@dataclass(frozen=True)
class Conjugate:
    """Draws from the Gaussian factor: the sampler of the paper's two baselines.

    It is not public, since it would ignore any choices.
    """

    name: ClassVar[str] = "conjugate"
    approximate: ClassVar[bool] = False

    def check(self, evidence: Target) -> None:
        family = require_conditional(self.name, evidence).model.family
        if not family.is_conjugate:
            raise SamplerError(f"'{self.name}' cannot serve {family}; use 'nuts'")

    def init(self, key: Array, evidence: Evidence) -> tuple[()]:
        return ()

    def draw(
        self, key: Array, state: tuple[()], evidence: Evidence
    ) -> tuple[Sample, tuple[()], Info]:
        return {"theta": fused(_one, evidence.is_small)(key, evidence)}, state, {}

    def draw_many(
        self, key: Array, state: tuple[()], evidence: Evidence, count: int
    ) -> tuple[tuple[()], tuple[Sample, Info]]:
        return state, ({"theta": fused(_many, evidence.is_small)(key, evidence, count)}, {})


def _one(key: Array, evidence: Evidence) -> Float[Array, " d"]:
    factor = evidence.conditional()
    return factor.centre.theta + apply(factor.root, random.normal(key, (evidence.dim,)))


def _many(key: Array, evidence: Evidence, count: int) -> Float[Array, "n d"]:
    """In mirrored pairs of single precision, since the random numbers are most of the cost."""
    factor = evidence.conditional()
    pairs = (count + 1) // 2
    noise = random.normal(key, (pairs, evidence.dim), jnp.float32).astype(float)
    shifts = apply(factor.root[None], noise)
    return factor.centre.theta[None, :] + jnp.concatenate([shifts, -shifts])[:count]


def redraw_theta(key: Array, sample: Sample, target: Target) -> Float[Array, " d"]:
    """A fresh θ given the beliefs, at fixed parameters. The choices bear on θ only through them.

    θ stays as it is where it is not Gaussian given the beliefs, or is one of them.
    """
    evidence = require_conditional("conjugate", target)
    factor = evidence.conditional()
    if factor.rewards is not None:
        return sample["theta"]
    scale = evidence.error_scale(evidence.fixed)
    safe_scale = jnp.where(scale > 0, scale, 1.0)
    whitener = dense(evidence.model.belief_whitener) / safe_scale[:, None, None]
    precisions = product(transpose(whitener), whitener)
    root = covariance_root(factor.precision + precisions.sum(0))
    gradient = apply(precisions, sample["belief"] - factor.centre.theta[None, :]).sum(0)
    noise = apply(root, random.normal(key, gradient.shape))
    fresh = factor.centre.theta + solve(root, gradient) + noise
    return jnp.where((scale > 0).all(), fresh, sample["theta"])
