"""A leapfrog step that is split into shorter ones where the posterior is narrow.

This is the integrator of WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, 2025). A step is halved
until it keeps the energy. It counts only if the way back would be halved as often, so the chain
stays reversible, and only the paths that enter a narrow place pay for short steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float
from numpyro.infer.hmc_util import IntegratorState, euclidean_kinetic_energy

MAX_HALVINGS = 5
_TOLERANCE = 2.0  # of the change in energy over a step

Leapfrog = Callable[[Array, Array, IntegratorState], IntegratorState]


class Potential(NamedTuple):
    """Minus the log density at a point, and its gradient."""

    energy: Array  # NaN if it is not known
    gradient: Float[Array, " size"]

    @classmethod
    def unknown(cls, size: int) -> "Potential":
        return cls(jnp.full((), jnp.nan, float), jnp.zeros(size))


class Trail(NamedTuple):
    """What a path hands from step to step, in the place that NumPyro's tree has for a gradient."""

    potential: Potential
    shrinks: Array  # the steps so far that were split
    extra_gradients: Array  # that those took, beyond one each
    is_one_way: Array  # whether the path ended at a step that could not be retraced

    @classmethod
    def at(cls, potential: Potential) -> "Trail":
        return cls(potential, jnp.zeros((), int), jnp.zeros((), int), jnp.array(False))


class _StepSearch(NamedTuple):
    """A search tries ever shorter steps forwards, and then ever longer ones back from their end."""

    origin: IntegratorState
    halvings: Array  # of the next try
    is_back: Array
    is_one_way: Array
    gradients: Array


def splitting(leapfrog: Leapfrog, max_halvings: Array | None) -> Leapfrog:
    """`leapfrog`, for states that have a `Trail`. A one-way step gets an infinite energy."""

    def step(size: Array, inverse_mass: Array, state: IntegratorState) -> IntegratorState:
        z, momentum, _, trail = state
        start = IntegratorState(z, momentum, *trail.potential)
        if max_halvings is None:
            end = leapfrog(size, inverse_mass, start)
        else:
            found = _searched(leapfrog, size, inverse_mass, start, max_halvings)
            end = found.origin
            trail = trail._replace(
                shrinks=trail.shrinks + (found.gradients > 1),
                extra_gradients=trail.extra_gradients + found.gradients - 1,
                is_one_way=found.is_one_way,
            )
        trail = trail._replace(potential=Potential(end.potential_energy, end.z_grad))
        energy = jnp.where(trail.is_one_way, jnp.inf, end.potential_energy)
        return IntegratorState(end.z, end.r, energy, trail)

    return step


def _searched(
    leapfrog: Leapfrog, size: Array, inverse_mass: Array, start: IntegratorState, most: Array
) -> _StepSearch:
    """One loop serves both ways, since a density takes seconds to compile in each place."""

    def energy(at: IntegratorState) -> Array:
        return at.potential_energy + euclidean_kinetic_energy(inverse_mass, at.r)

    def tried(now: _StepSearch) -> _StepSearch:
        count = 1 << now.halvings
        short = jnp.where(now.is_back, -size, size) / count
        end = lax.fori_loop(0, count, lambda _, x: leapfrog(short, inverse_mass, x), now.origin)
        keeps_energy = jnp.abs(energy(end) - energy(now.origin)) <= _TOLERANCE
        arrives = ~now.is_back & (keeps_energy | (now.halvings >= most))
        is_back = now.is_back | arrives
        return _StepSearch(
            origin=jax.tree.map(lambda x, y: jnp.where(arrives, x, y), end, now.origin),
            halvings=now.halvings + jnp.where(is_back, -1, 1),
            is_back=is_back,
            is_one_way=now.is_back & keeps_energy,
            gradients=now.gradients + count,
        )

    zero, no = jnp.zeros((), int), jnp.array(False)
    first = _StepSearch(start, halvings=zero, is_back=no, is_one_way=no, gradients=zero)
    return lax.while_loop(lambda now: (now.halvings >= 0) & ~now.is_one_way, tried, first)
