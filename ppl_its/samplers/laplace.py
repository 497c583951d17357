"""Laplace's method (Remark 5.3): the Gaussian with the posterior's mode and Hessian."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.fusing import fused
from ppl_its.samplers.conjugate import require_conditional
from ppl_its.samplers.contract import Info
from ppl_its.samplers.pareto import JudgedByRatios, log_standard_normal

# How far the centre may lie from the mode, in posterior sds.
_TOLERANCE = 0.02


class LaplaceState(NamedTuple):
    frame: Frame
    converged: Array


@dataclass(frozen=True, kw_only=True)
class Laplace(JudgedByRatios):
    """Laplace's method: a Gaussian at the mode of Lemma 5.1, with the curvature there.

    Its draws are fast and independent, but poor where the choices cut the posterior off on one
    side.
    """

    name: ClassVar[str] = "laplace"
    approximate: ClassVar[bool] = True
    independent: ClassVar[bool] = True

    def check(self, evidence: Target) -> None:
        if isinstance(evidence, Evidence):
            require_conditional(self.name, evidence)
        elif not getattr(evidence.mode_frame(), "is_peak", True):
            raise SamplerError(
                "'laplace' needs a smooth peak, and found none in this model's density; "
                "use 'nuts' or 'variational'"
            )

    def init(self, key: Array, evidence: Target) -> LaplaceState:
        return _fit(evidence, None)

    def draw(
        self, key: Array, state: LaplaceState, evidence: Target
    ) -> tuple[Sample, LaplaceState, Info]:
        changed = jnp.any(evidence.fingerprint() != state.frame.fingerprint)
        state = lax.cond(changed, lambda: _fit(evidence, state.frame), lambda: state)
        sample, log_ratio = fused(_draw, evidence.is_light)(key, state.frame, evidence)
        return sample, state, {"log_ratio": log_ratio, "failed": ~state.converged}


def _fit(evidence: Target, previous: Any) -> LaplaceState:
    frame = evidence.mode_frame(previous)
    return LaplaceState(frame, fused(_is_centred, evidence.is_light)(frame, evidence))


def _is_centred(frame: Frame, evidence: Target) -> Array:
    # Where the Hessian is the identity, the gradient is the Newton step.
    step = jax.grad(frame.log_density)(jnp.zeros(frame.size), evidence)
    return (step**2).sum() < _TOLERANCE**2


def _draw(key: Array, frame: Frame, evidence: Target) -> tuple[Sample, Array]:
    z = random.normal(key, (frame.size,))
    return frame.sample(z, evidence), frame.log_density(z, evidence) - log_standard_normal(z)
