"""The frame for known competence: centred on the mode, and whitened there (docs/frames.md)."""

from typing import TYPE_CHECKING, ClassVar

import jax.numpy as jnp
from jax import Array

from ppl_its.inference.fast.newton import TOLERANCE, Curvature, Point, find_mode
from ppl_its.inference.target import Jumps
from ppl_its.runtime.linalg import pytree

if TYPE_CHECKING:
    from ppl_its.inference.fast.evidence import Evidence


@pytree
class ModeFrame:
    """z holds θ, then each expert's error."""

    mode: Point
    curvature: Curvature
    log_volume: Array
    fingerprint: Array
    is_log_concave: ClassVar[bool] = True
    jumps: ClassVar[Jumps] = ()

    @classmethod
    def fit(
        cls, evidence: "Evidence", previous: "ModeFrame | None", *, laplace: bool = False
    ) -> "ModeFrame":
        """With `laplace` the curvature is the Hessian itself, however greedy an expert is."""
        conditional, start = evidence.conditional(), previous and previous.mode
        # A chain needs the centre only roughly, and after one more reward that takes one step.
        tolerance = TOLERANCE if laplace or start is None else 0.1
        mode = find_mode(conditional, start, tolerance=tolerance).point
        curvature = conditional.expand(mode, None if laplace else evidence.greediness())[1]
        return cls(mode, curvature, curvature.log_determinant(), evidence.fingerprint())

    @property
    def size(self) -> int:
        return self.mode.theta.size + self.mode.error.size

    def point(self, z: Array) -> Point:
        shift = self.curvature.spread(Point.split(z, len(self.mode.theta)))
        return Point(*map(jnp.add, self.mode, shift))

    def log_density(self, z: Array, evidence: "Evidence") -> Array:
        return evidence.log_joint(self.point(z), evidence.fixed) + self.log_volume

    def sample(self, z: Array, evidence: "Evidence") -> dict[str, Array]:
        return evidence.sample(self.point(z))
