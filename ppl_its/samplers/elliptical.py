"""Elliptical slice sampling: MCMC for an expert whose softmax is nearly an argmax."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_its.inference.target import Frame, Target
from ppl_its.model.spec import Sample
from ppl_its.problem import checks
from ppl_its.samplers.contract import Info
from ppl_its.samplers.moves import Position, slice_steps


class SliceState(NamedTuple):
    frame: Frame
    z: Position


@dataclass(frozen=True, kw_only=True)
class Elliptical:
    """Elliptical slice sampling of Eq. 3.1, which suits an almost greedy expert.

    It needs no gradient and no step size, but mixes more slowly than NUTS as d grows.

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
        steps = self.num_warmup * self.transitions
        z, _ = slice_steps(key, jnp.zeros(frame.size), frame, evidence, steps)
        return SliceState(frame, z)

    def draw(
        self, key: Array, state: SliceState, evidence: Target
    ) -> tuple[Sample, SliceState, Info]:
        frame = evidence.frame(state.frame)
        z, count = slice_steps(key, state.z, frame, evidence, self.transitions)
        info = {"n_evaluations": count, "stuck": jnp.all(z == state.z)}
        return frame.sample(z, evidence), SliceState(frame, z), info

    def frame_position(self, state: SliceState) -> tuple[Frame, Position]:
        return state
