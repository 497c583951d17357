"""The posterior at fixed parameters, and Newton's step on its loss (Lemma 5.1).

With `Parameters` fixed the loss is convex. It is written in θ and each belief's standardised error
e, where ϑ = θ + E e, so that λ = ∞ is simply E = 0. Experts meet only through θ, so a step costs
J + 1 factorisations of size d, and not one of size (J + 1) d. docs/frames.md has the algebra.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_its.inference.fast.choice_counts import Choices
from ppl_its.inference.newton import MAX_STEPS, TOLERANCE, Solution, find_mode
from ppl_its.runtime.linalg import (
    apply,
    apply_transposed,
    covariance_root,
    diagonal,
    product,
    solve,
    transpose,
)
from ppl_its.runtime.pytrees import pytree


class Point(NamedTuple):
    """A value of θ and of the experts' errors, at which a `Conditional` is evaluated.

    Attributes:
        theta: (d,).
        error: (J, d): the standardised error of each expert's belief.
    """

    theta: Float[Array, " d"]
    error: Float[Array, "J d"]

    @classmethod
    def split(cls, z: Array, dim: int) -> "Point":
        """From (J + 1) d numbers."""
        return cls(z[:dim], z[dim:].reshape(len(z) // dim - 1, dim))

    def flat(self) -> Array:
        return jnp.concatenate([self.theta, self.error.ravel()])


class Curvature(NamedTuple):
    """A Gaussian over a `Point`, as θ's marginal and each error's conditional given θ."""

    theta_root: Float[Array, "d d"]
    error_root: Float[Array, "J d d"]
    coupling: Float[Array, "J d d"]  # how each error's conditional mean moves with θ

    def spread(self, noise: Point) -> Point:
        """A draw about zero, from standard normal `noise`."""
        theta = apply(self.theta_root, noise.theta)
        return Point(theta, apply(self.coupling, theta) + apply(self.error_root, noise.error))

    def solve(self, gradient: Point) -> Point:
        """The covariance times `gradient`."""
        reduced = gradient.theta + apply_transposed(self.coupling, gradient.error).sum(0)
        theta = solve(self.theta_root, reduced)
        return Point(theta, apply(self.coupling, theta) + solve(self.error_root, gradient.error))

    def log_determinant(self) -> Array:
        """Of `spread`."""
        roots = jnp.concatenate([self.theta_root[None], self.error_root])
        return jnp.log(diagonal(roots)).sum()


@pytree
class Conditional:
    """The posterior at fixed parameters: a Gaussian factor times a log-concave likelihood.

    The factor holds the prior and any Gaussian rewards: θ ~ N(centre.theta, precision⁻¹), and
    e ~ N(centre.error, I). The likelihood holds the choices and any other rewards.

    Attributes:
        centre: the factor's mean, as a `Point`.
        precision: (d, d): its precision for θ.
        root: (d, d), such that root rootᵀ = precision⁻¹.
        belief_root: (J, d, d): the E in each belief ϑ = θ + E e.
        beta: (J,): each expert's β.
    """

    centre: Point
    precision: Float[Array, "d d"]
    root: Float[Array, "d d"]
    belief_root: Float[Array, "J d d"]
    beta: Float[Array, " J"]
    choices: Choices
    rewards: Any  # None, or with a `log_likelihood` of θ and its `expand`

    def mode(
        self,
        start: Point | None = None,
        *,
        tolerance: float = TOLERANCE,
        max_steps: int = MAX_STEPS,
    ) -> Solution[Point]:
        """The minimiser of Lemma 5.1's loss."""
        return find_mode(self, start, tolerance=tolerance, max_steps=max_steps)

    def belief(self, point: Point) -> Array:
        """(J, d): each expert's belief ϑ."""
        return point.theta[None, :] + apply(self.belief_root, point.error)

    def without_experts(self) -> "Conditional":
        nobody = self.centre.error[:0]
        choices = replace(
            self.choices,
            counts=nobody[:, None],
            available=None,
            features=None,
            factors=None,
            owner=None,
        )
        return replace(
            self,
            centre=Point(self.centre.theta, nobody),
            belief_root=self.belief_root[:0],
            beta=self.beta[:0],
            choices=choices,
        )

    def log_likelihood(self, point: Point) -> Array:
        """Of the choices (Eq. 2.1), and of any rewards that are not in the Gaussian factor."""
        value = self.choices.log_likelihood(self.beta[:, None] * self.belief(point))
        return value if self.rewards is None else value + self.rewards.log_likelihood(point.theta)

    def log_density(self, point: Point) -> Array:
        """Up to a constant: minus half the loss of Lemma 5.1."""
        theta, error = jax.tree.map(jnp.subtract, point, self.centre)
        squares = (theta * apply(self.precision, theta)).sum() + (error**2).sum()
        return self.log_likelihood(point) - 0.5 * squares

    def expand(self, point: Point, greediness: Array | None = None) -> tuple[Point, Curvature]:
        """The gradient and the inverse Hessian.

        `greediness` (J,) is the share of each expert's Hessian to replace by `empirical_fisher`.
        """
        weights = self.beta[:, None] * self.belief(point)
        slope, hessian = self.choices.expand(weights)
        if greediness is not None:
            fisher = self.choices.empirical_fisher(weights)
            hessian += greediness[:, None, None] * (fisher - hessian)
        slope = self.beta[:, None] * slope
        hessian = self.beta[:, None, None] ** 2 * hessian
        theta = slope.sum(0) - apply(self.precision, point.theta - self.centre.theta)
        error = apply_transposed(self.belief_root, slope) - (point.error - self.centre.error)

        # Eliminating the errors leaves their Schur complement as θ's precision.
        cross = product(transpose(self.belief_root), hessian)
        error_root = covariance_root(jnp.eye(len(theta)) + product(cross, self.belief_root))
        half = product(transpose(error_root), cross)
        precision = self.precision + (hessian - product(transpose(half), half)).sum(0)
        if self.rewards is not None:
            reward_slope, reward_hessian = self.rewards.expand(point.theta)
            theta += reward_slope
            precision += reward_hessian
        curvature = Curvature(covariance_root(precision), error_root, -product(error_root, half))
        return Point(theta, error), curvature

    def newton_step(self, point: Point) -> tuple[Point, Point]:
        """The gradient, and the inverse Hessian times it."""
        gradient, curvature = self.expand(point)
        return gradient, curvature.solve(gradient)
