"""Laplace's method (Remark 5.3): the Gaussian with the posterior's mode and Hessian."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.runtime.fusing import fused
from ppl_its.samplers.conjugate import require_conditional
from ppl_its.samplers.contract import Info, Stats
from ppl_its.samplers.pareto import JudgedByRatios, log_standard_normal

# How far the centre may lie from the mode, in posterior sds.
_TOLERANCE = 0.02
# After new rewards, a general frame takes only a few steps towards the mode in each search.
_MOST_SEARCHES = 20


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
        if evidence.is_structured:
            require_conditional(self.name, evidence)

    def init(self, key: Array, evidence: Target) -> LaplaceState:
        return _at(evidence.mode_frame(), evidence)

    def draw(
        self, key: Array, state: LaplaceState, evidence: Target
    ) -> tuple[Sample, LaplaceState, Info]:
        previous = state.frame
        changed = jnp.any(evidence.fingerprint() != previous.fingerprint)
        state = lax.cond(changed, lambda: _at(_moved(previous, evidence), evidence), lambda: state)
        sample, log_ratio = fused(_draw, evidence.is_light)(key, state.frame, evidence)
        info = {"log_ratio": log_ratio, "failed": ~state.converged}
        if not state.frame.is_structured:
            info["no_peak"] = ~_is_peak(state.frame)
            sample["theta"] = jnp.where(info["no_peak"], jnp.nan, sample["theta"])
        return sample, state, info

    def diagnose(self, stats: Stats) -> list[str]:
        if np.any(stats.get("no_peak", False)):
            return [
                "It needs a smooth peak, and found none in this model's density; use 'nuts' or "
                "'variational'."
            ]
        return super().diagnose(stats)


def _moved(previous: Frame, evidence: Target) -> Frame:
    """To the mode of the evidence as it is now."""
    if previous.is_structured:
        return evidence.mode_frame(previous)

    def goes_on(search: tuple[Frame, Array]) -> Array:
        frame, count = search
        return (count == 0) | (~_is_peak(frame) & (count < _MOST_SEARCHES))

    def again(search: tuple[Frame, Array]) -> tuple[Frame, Array]:
        frame, count = search
        return evidence.mode_frame(frame), count + 1

    frame, _ = lax.while_loop(goes_on, again, (previous, jnp.array(0)))
    return frame


def _is_peak(frame: Frame) -> Array:
    """Only the mode frame of a general target can miss, and so only that says."""
    return frame.is_peak  # type: ignore[attr-defined]


def _at(frame: Frame, evidence: Target) -> LaplaceState:
    return LaplaceState(frame, fused(_is_centred, evidence.is_light)(frame, evidence))


def _is_centred(frame: Frame, evidence: Target) -> Array:
    # Where the Hessian is the identity, the gradient is the Newton step.
    step = jax.grad(frame.log_density)(jnp.zeros(frame.size), evidence)
    return (step**2).sum() < _TOLERANCE**2


def _draw(key: Array, frame: Frame, evidence: Target) -> tuple[Sample, Array]:
    z = random.normal(key, (frame.size,))
    return frame.sample(z, evidence), frame.log_density(z, evidence) - log_standard_normal(z)
