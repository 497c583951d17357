"""Regular grids of nodes, and the distributions that lie on them."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax, random
from jaxtyping import Float, Int

# Nodes lighter than this share of the heaviest need not be covered: beyond 4.9 sds of a Gaussian.
_NEGLIGIBLE = math.exp(-12)
# Shares of the width: the room left on each side, and the part of it that counts as the edge.
_MARGIN = 0.06
_EDGE = 0.02


class Box(NamedTuple):
    """G grids with the same axes. Node i of grid g lies at origin + basis (low[g] + i step[g])."""

    origin: Float[Array, " d"]
    basis: Float[Array, "d d"]
    low: Float[Array, "G d"]
    step: Float[Array, "G d"]

    def ticks(self, points: int) -> Float[Array, "G d n"]:
        """The nodes' coordinates along each axis."""
        return self.low[..., None] + self.step[..., None] * jnp.arange(points)

    def place(self, coordinates: Float[Array, "... d"]) -> Float[Array, "... d"]:
        """Points from their coordinates."""
        return self.origin + (self.basis * coordinates[..., None, :]).sum(-1)

    def nodes(self, grid: int, points: int) -> Float[Array, "... d"]:
        """The points of one grid."""
        axes = jnp.broadcast_arrays(*mesh(self.ticks(points)[grid]))
        return self.place(jnp.stack(axes, -1))

    def widened(self, points: int) -> "Box":
        """Twice as wide, about the same centres."""
        return self._replace(low=self.low - self.step * (points - 1) / 2, step=2 * self.step)


class Masses(NamedTuple):
    """A distribution on each of G grids."""

    nodes: Float[Array, "G ..."]  # with n nodes along each of d axes
    marginals: Float[Array, "G d n"]


def mesh(ticks: Float[Array, "d n"]) -> list[Array]:
    """Each row of `ticks`, shaped to broadcast along its own axis of a grid."""
    dim = len(ticks)
    return [ticks[a].reshape([-1 if b == a else 1 for b in range(dim)]) for a in range(dim)]


def linear(ticks: Float[Array, "d n"], weights: Array) -> Array:
    """weights·x at every node x."""
    return functools.reduce(jnp.add, (w * x for w, x in zip(weights, mesh(ticks), strict=True)))


def normalised(log_masses: Float[Array, "..."]) -> Array:
    masses = jnp.exp(log_masses - log_masses.max())
    return masses / masses.sum()


def marginals(masses: Float[Array, "..."]) -> Float[Array, "d n"]:
    """The mass along each axis."""
    axes = range(masses.ndim)
    return jnp.stack([masses.sum([b for b in axes if b != a]) for a in axes])


def covariance(masses: Float[Array, "..."], ticks: Float[Array, "d n"]) -> Float[Array, "d d"]:
    """With each node's mass spread over its cell, so that it is never singular."""
    gaps = mesh(ticks - (marginals(masses) * ticks).sum(-1, keepdims=True))
    between = jnp.array([[(masses * x * y).sum() for x in gaps] for y in gaps])
    return between + jnp.diag((ticks[:, 1] - ticks[:, 0]) ** 2 / 12)


def covering(
    masses: Float[Array, "..."], ticks: Float[Array, "d n"], turn: Array
) -> tuple[Array, Array]:
    """The `low` and `step` that just cover the mass, in the coordinates `turn` x."""
    matters = masses > _NEGLIGIBLE * masses.max()

    def reach(sign: int) -> Array:
        along = (jnp.where(matters, linear(ticks, sign * row), -jnp.inf) for row in turn)
        return jnp.array([x.max() for x in along])

    low = -reach(-1)
    width = reach(1) - low
    cell = jnp.abs(turn) @ (ticks[:, 1] - ticks[:, 0])
    margin = _MARGIN * width + cell / 2
    return low - margin, (width + 2 * margin) / (ticks.shape[1] - 1)


def edge_mass(marginals: Array) -> Array:
    depth = math.ceil(_EDGE * marginals.shape[1])
    return (marginals[:, :depth].sum() + marginals[:, -depth:].sum()).clip(max=1.0)


def unresolved_mass(masses: Float[Array, "..."]) -> Array:
    """Roughly the mass that the nodes put in the wrong cell.

    A fourth difference keeps what changes from one node to the next, and little of what is smooth.
    """
    totals = []
    for axis in range(masses.ndim):
        a, b, c, d, e = (
            lax.slice_in_dim(masses, i, len(masses) - 4 + i, axis=axis) for i in range(5)
        )
        totals.append(jnp.abs(a + e - 4 * (b + d) + 6 * c).sum())
    return jnp.stack(totals).max() / 16


def pick(
    key: Array, table: Array, factors: Float[Array, "d n"], first: Array | None = None
) -> Int[Array, " d"]:
    """A node's indices, drawn in proportion to `table` times the `factors` of each axis.

    `first` is the product's marginal on the first axis, where that is known.
    """
    levels = random.uniform(key, (table.ndim,))
    indices = []
    for axis in range(len(factors)):
        weights = table
        for later in range(len(factors) - 1, axis, -1):
            weights = jnp.tensordot(weights, factors[later], 1)
        weights = first if axis == 0 and first is not None else weights * factors[axis]
        total, sums = lax.scan(lambda total, x: (total + x, total + x), jnp.zeros(()), weights)
        indices.append((sums[:-1] <= levels[axis] * total).sum())
        table = table[indices[-1]]
    return jnp.stack(indices)


def jitter(key: Array, along: Array, ticks: Float[Array, "d n"], node: Array) -> Float[Array, " d"]:
    """A move off `node` that fills its cell, and keeps the variances of the marginals."""
    step = ticks[:, 1] - ticks[:, 0]
    mean = (along * ticks).sum(-1)
    variance = (along * (ticks - mean[:, None]) ** 2).sum(-1)
    moved = node + step * (random.uniform(key, node.shape) - 0.5)
    return mean + (moved - mean) * jnp.sqrt(variance / (variance + step**2 / 12)) - node
