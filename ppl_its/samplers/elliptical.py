"""Elliptical slice sampling: MCMC for an expert whose softmax is nearly an argmax."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax, random

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.runtime.fusing import fused
from ppl_its.samplers.contract import Info
from ppl_its.samplers.moves import elliptical_slice, jump_between_modes


class SliceState(NamedTuple):
    frame: Frame
    z: Array


@dataclass(frozen=True, kw_only=True)
class Elliptical:
    """Needs no gradient and no step size, but mixes more slowly than NUTS as d grows.

    Args:
        transitions: slice steps for each draw.
        num_warmup: draws discarded at the start.
    """

    transitions: int = 30
    num_warmup: int = 100
    name: ClassVar[str] = "elliptical"
    approximate: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.integer(self.transitions, "transitions")
        checks.integer(self.num_warmup, "num_warmup", 0)

    def init(self, key: Array, evidence: Target) -> SliceState:
        frame = evidence.frame()
        state = SliceState(frame, jnp.zeros(frame.size))
        return self._advance(key, state, evidence, self.num_warmup * self.transitions)[0]

    def draw(
        self, key: Array, state: SliceState, evidence: Target
    ) -> tuple[Sample, SliceState, Info]:
        start = SliceState(evidence.frame(state.frame), state.z)
        state, count = self._advance(key, start, evidence, self.transitions)
        info = {"n_evaluations": count, "stuck": jnp.all(state.z == start.z)}
        return state.frame.sample(state.z, evidence), state, info

    def frame_position(self, state: SliceState) -> tuple[Frame, Array]:
        return state

    def _advance(
        self, key: Array, state: SliceState, evidence: Target, steps: int
    ) -> tuple[SliceState, Array]:
        log_density = partial(state.frame.log_density, evidence=evidence)

        def step(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            slice_key, jump_key = random.split(random.fold_in(key, i))
            z, count = elliptical_slice(slice_key, carry[0], log_density)
            return jump_between_modes(jump_key, z, log_density, state.frame), carry[1] + count

        z, count = fused(lax.fori_loop, evidence.is_light)(0, steps, step, (state.z, jnp.array(0)))
        return SliceState(state.frame, z), count
