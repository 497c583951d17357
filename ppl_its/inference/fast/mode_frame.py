"""The frame for known competence: centred on the mode, and whitened there (docs/frames.md)."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ppl_its.inference.fast.conditional import Curvature, Point
from ppl_its.inference.fast.point_frame import PointFrame
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import TOLERANCE, find_mode
from ppl_its.inference.target import Jumps
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import Sample
from ppl_its.runtime.linalg import apply, back_substitute
from ppl_its.runtime.pytrees import pytree


@pytree
class ModeFrame(PointFrame):
    """z holds θ, then each expert's error."""

    mode: Point
    curvature: Curvature
    log_volume: Array
    fingerprint: Array
    is_log_concave: ClassVar[bool] = True
    jumps: ClassVar[Jumps] = ()

    @classmethod
    def fit(
        cls, evidence: Statistics, previous: "ModeFrame | None", *, laplace: bool = False
    ) -> "ModeFrame":
        """With `laplace` the curvature is the Hessian itself, however greedy an expert is."""
        conditional = evidence.conditional()
        start = None if previous is None else previous.mode
        # A chain needs the centre only roughly, and after one more reward that takes one step.
        tolerance = TOLERANCE if laplace or start is None else 0.1
        mode = find_mode(conditional, start, tolerance=tolerance).point
        _, curvature = conditional.expand(mode, None if laplace else evidence.greediness())
        return cls(mode, curvature, curvature.log_determinant(), evidence.fingerprint())

    @property
    def size(self) -> int:
        return self.mode.theta.size + self.mode.error.size

    def point(self, z: Array) -> Point:
        shift = self.curvature.spread(Point.split(z, len(self.mode.theta)))
        return Point(*map(jnp.add, self.mode, shift))

    def constrain(self, z: Array, evidence: Statistics) -> tuple[Point, Parameters, Array]:
        return self.point(z), evidence.fixed, self.log_volume

    def invert(self, sample: Sample, evidence: Statistics, elsewhere: Array) -> Array:
        point, is_given = evidence.point_of(sample)
        theta_root, error_root, coupling = self.curvature
        theta = point.theta - self.mode.theta
        error = point.error - self.mode.error - apply(coupling, theta)
        found = Point(back_substitute(theta_root, theta), back_substitute(error_root, error))
        return jnp.where(is_given.flat(), found.flat(), elsewhere)
