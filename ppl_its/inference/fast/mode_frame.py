"""Coordinates in which a posterior is close to a standard normal.

A frame is a change of variables and nothing else. The density always comes from the evidence that
is passed with it, so a frame that fits badly costs speed and never accuracy.
"""

from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from ppl_its.inference.fast.newton import TOLERANCE, Curvature, Point, find_mode
from ppl_its.runtime.compiling import fused
from ppl_its.runtime.linalg import pytree

# Pairs of an entry of z and, if its modes are known to lie at 0 and at one other place, that place.
Jumps = tuple[tuple[int, float | Array | None], ...]


class Frame(Protocol):
    """A map from an unconstrained vector z to the model's sites.

    As the data change, the same z stays a typical point of the posterior, so a chain can carry it.
    """

    @property
    def size(self) -> int:
        """The length of z."""

    @property
    def fingerprint(self) -> Array:
        """Of the evidence that the frame was fitted to."""

    @property
    def jumps(self) -> Jumps:
        """The entries of z that set a λ, a lapse rate or a bias, which can have two modes."""

    def log_density(self, z: Array, evidence: Any) -> Array:
        """The joint log density at z, with the Jacobian of the map."""

    def sample(self, z: Array, evidence: Any) -> dict[str, Array]:
        """The model's sites at z."""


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

    @classmethod
    def fit(
        cls, evidence: Any, previous: "FixedFrame | None", *, walls: bool = True
    ) -> "FixedFrame":
        """Without `walls` the curvature is the Hessian, and z ~ N(0, I) is Laplace's method."""

        def build(evidence: Any, start: Point | None) -> "FixedFrame":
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

    def log_density(self, z: Array, evidence: Any) -> Array:
        return evidence.log_joint(self.point(z), evidence.fixed) + self.log_volume

    def sample(self, z: Array, evidence: Any) -> dict[str, Array]:
        return evidence.sample(self.point(z))
