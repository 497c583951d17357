"""Searching for the mode of a density."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # It imports `optimize` on first use, which few fits make.
from jax import Array, lax

from ppl_its.runtime.compiling import compiled, float64, to_numpy

# On the squared Newton decrement, which is the squared distance to the solution in posterior sds.
TOLERANCE = 1e-8
MAX_STEPS = 200

P = TypeVar("P")  # a point: any pytree


class Density(Protocol[P]):
    @property
    def centre(self) -> P:
        """Where a search starts."""

    def log_density(self, point: P, /) -> Array: ...

    def newton_step(self, point: P, /) -> tuple[P, P]:
        """The gradient, and the inverse of the negative Hessian times it."""


class Concave(NamedTuple):
    """A `Density` from its three members."""

    centre: Array
    log_density: Callable[[Array], Array]
    newton_step: Callable[[Array], tuple[Array, Array]]


class Solution(NamedTuple, Generic[P]):
    point: P
    converged: Array
    num_steps: Array


class _Search(NamedTuple, Generic[P]):
    point: P
    value: Array
    decrement: Array
    steps: Array


class _Step(NamedTuple):
    length: Array
    reached: Array


def find_mode(
    density: Density[P],
    start: P | None = None,
    *,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> Solution[P]:
    """Maximise by Newton steps, each halved until it gains enough."""

    def newton(search: _Search[P]) -> _Search[P]:
        gradient, step = density.newton_step(search.point)
        products = jax.tree.map(lambda g, dx: (g * dx).sum(), gradient, step)
        decrement = jax.tree.reduce(jnp.add, products)

        def moved(length: Array) -> P:
            return jax.tree.map(lambda x, dx: x + length * dx, search.point, step)

        def gains_too_little(trial: _Step) -> Array:
            rounding = 1e-13 * jnp.abs(search.value)
            enough = trial.reached >= search.value + 0.1 * trial.length * decrement - rounding
            return ~enough & (trial.length > 1e-12) & (decrement > tolerance)

        def halve(trial: _Step) -> _Step:
            return _Step(trial.length / 2, density.log_density(moved(trial.length / 2)))

        # The search starts from a failed step of length 2, so the density is compiled only once.
        failed = _Step(jnp.array(2.0), jnp.array(-jnp.inf))
        length, reached = lax.while_loop(gains_too_little, halve, failed)
        return _Search(moved(jnp.minimum(length, 1.0)), reached, decrement, search.steps + 1)

    def goes_on(search: _Search[P]) -> Array:
        return (search.decrement > tolerance) & (search.steps < max_steps)

    start = density.centre if start is None else start
    first = _Search(start, density.log_density(start), jnp.array(jnp.inf), jnp.array(0))
    last = lax.while_loop(goes_on, newton, first)
    return Solution(last.point, jnp.abs(last.decrement) <= tolerance, last.steps)


Objective = Callable[..., tuple[Array, Array]]


@float64
def climb(objective: Objective, start: np.ndarray, *arguments: object) -> tuple[np.ndarray, bool]:
    """θ at the nearest peak of any density, without a Hessian; and whether that was found.

    `objective(x, *arguments)` gives the log density and θ.
    """
    program = compiled(_loss_and_slope, objective, start, *arguments)

    def descent(x: np.ndarray) -> tuple[float, np.ndarray]:
        (loss, _), slope = to_numpy(program(x, *arguments))
        return loss, slope

    options = {"gtol": 1e-7, "ftol": 1e-15}
    found = scipy.optimize.minimize(descent, start, jac=True, method="L-BFGS-B", options=options)
    (_, theta), _ = to_numpy(program(found.x, *arguments))
    # At a corner, as a Laplace prior has, the slope does not vanish but no step gains any more.
    return theta, bool(np.isfinite(found.fun) and found.status != 1)


def _loss_and_slope(
    objective: Objective, x: Array, *arguments: object
) -> tuple[tuple[Array, Array], Array]:
    def loss(x: Array) -> tuple[Array, Array]:
        density, theta = objective(x, *arguments)
        return -density, theta

    return jax.value_and_grad(loss, has_aux=True)(x)
