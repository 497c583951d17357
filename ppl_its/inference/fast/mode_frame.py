"""The frame for known competence: centred on the mode, and whitened there (docs/frames.md)."""

from typing import TYPE_CHECKING, ClassVar

import jax.numpy as jnp
from jax import Array

from ppl_its.inference.fast.newton import TOLERANCE, Curvature, Point, find_mode
from ppl_its.inference.target import Jumps
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import pytree

if TYPE_CHECKING:
    from ppl_its.inference.fast.evidence import Evidence


def as_point(z: Array, dim: int) -> Point:
    """Split (J + 1) d numbers into θ's and the errors'."""
    return Point(z[:dim], z[dim:].reshape(len(z) // dim - 1, dim))


@pytree
class FixedFrame:
    """For known `Parameters`: centred on the mode and whitened by the curvature there."""

    mode: Point
    curvature: Curvature
    log_volume: Array
    fingerprint: Array
    is_log_concave: ClassVar[bool] = True

    @classmethod
    def fit(
        cls, evidence: "Evidence", previous: "FixedFrame | None", *, walls: bool = True
    ) -> "FixedFrame":
        """Without `walls` the curvature is the Hessian, and z ~ N(0, I) is Laplace's method."""

        def build(evidence: "Evidence", start: Point | None) -> "FixedFrame":
            conditional = evidence.conditional()
            # A chain needs the centre only roughly, and after one more reward that takes one step.
            tolerance = 0.1 if walls and start is not None else TOLERANCE
            mode = find_mode(conditional, start, tolerance=tolerance).point
            curvature = conditional.expand(mode, evidence.greediness() if walls else None)[1]
            return cls(mode, curvature, curvature.log_determinant(), evidence.fingerprint())

        return fused(build, evidence.is_small)(
            evidence, None if previous is None else previous.mode
        )

    @property
    def size(self) -> int:
        return self.mode.theta.size + self.mode.error.size

    @property
    def jumps(self) -> Jumps:
        return ()

    def point(self, z: Array) -> Point:
        shift = self.curvature.spread(as_point(z, len(self.mode.theta)))
        return Point(*map(jnp.add, self.mode, shift))

    def log_density(self, z: Array, evidence: "Evidence") -> Array:
        return evidence.log_joint(self.point(z), evidence.fixed) + self.log_volume

    def sample(self, z: Array, evidence: "Evidence") -> dict[str, Array]:
        return evidence.sample(self.point(z))
