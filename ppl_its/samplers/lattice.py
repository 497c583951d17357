"""Regular grids of nodes, and the distributions that lie on them."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax, random

# Nodes lighter than this share of the heaviest need not be covered: beyond 4.9 sds of a Gaussian.
_NEGLIGIBLE = math.exp(-12)
# Shares of the width: the room left on each side, and the part of it that counts as the edge.
_MARGIN, _EDGE = 0.06, 0.02


class Box(NamedTuple):
    """G grids with the same axes. Node i of grid g lies at origin + basis (low[g] + i step[g])."""

    origin: Array  # (d,)
    basis: Array  # (d, d)
    low: Array  # (G, d)
    step: Array  # (G, d)

    def ticks(self, points: int) -> Array:
        """(G, d, n): the nodes' coordinates along each axis."""
        return self.low[..., None] + self.step[..., None] * jnp.arange(points)

    def place(self, coordinates: Array) -> Array:
        """Points (..., d) from their coordinates."""
        return self.origin + (self.basis * coordinates[..., None, :]).sum(-1)

    def nodes(self, grid: int, points: int) -> Array:
        """(n, ..., n, d): the points of one grid."""
        return self.place(jnp.stack(jnp.broadcast_arrays(*mesh(self.ticks(points)[grid])), -1))

    def widened(self, points: int) -> "Box":
        """Twice as wide, about the same centres."""
        return self._replace(low=self.low - self.step * (points - 1) / 2, step=2 * self.step)


class Masses(NamedTuple):
    """A distribution on each of G grids."""

    nodes: Array  # (G, n, ..., n)
    marginals: Array  # (G, d, n)


def mesh(ticks: Array) -> list[Array]:
    """Each row of `ticks` (d, n), shaped to broadcast along its own axis of a grid."""
    dim = len(ticks)
    return [ticks[a].reshape([-1 if b == a else 1 for b in range(dim)]) for a in range(dim)]


def linear(ticks: Array, weights: Array) -> Array:
    """weights·x at every node x."""
    return functools.reduce(jnp.add, (w * x for w, x in zip(weights, mesh(ticks), strict=True)))


def normalised(log_masses: Array) -> Array:
    masses = jnp.exp(log_masses - log_masses.max())
    return masses / masses.sum()


def marginals(masses: Array) -> Array:
    """(d, n): the mass along each axis."""
    axes = range(masses.ndim)
    return jnp.stack([masses.sum([b for b in axes if b != a]) for a in axes])


def covariance(masses: Array, ticks: Array) -> Array:
    """(d, d), with each node's mass spread over its cell, so that it is never singular."""
    gaps = mesh(ticks - (marginals(masses) * ticks).sum(-1, keepdims=True))
    between = jnp.array([[(masses * x * y).sum() for x in gaps] for y in gaps])
    return between + jnp.diag((ticks[:, 1] - ticks[:, 0]) ** 2 / 12)


def covering(masses: Array, ticks: Array, turn: Array) -> tuple[Array, Array]:
    """The `low` and `step` that just cover the mass, in the coordinates `turn` x."""
    matters = masses > _NEGLIGIBLE * masses.max()
    ends = jnp.array(
        [
            [jnp.where(matters, linear(ticks, sign * row), -jnp.inf).max() for row in turn]
            for sign in (-1, 1)
        ]
    )
    cell = jnp.abs(turn) @ (ticks[:, 1] - ticks[:, 0])
    margin = _MARGIN * ends.sum(0) + cell / 2
    return -ends[0] - margin, (ends.sum(0) + 2 * margin) / (ticks.shape[1] - 1)


def edge_mass(marginals: Array) -> Array:
    depth = math.ceil(_EDGE * marginals.shape[1])
    return (marginals[:, :depth].sum() + marginals[:, -depth:].sum()).clip(max=1.0)


def unresolved_mass(masses: Array) -> Array:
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


def pick(key: Array, table: Array, factors: Array, first: Array | None = None) -> Array:
    """(d,): a node's indices, drawn in proportion to `table` times `factors` (d, n) on each axis.

    `first` is the product's marginal on the first axis, where that is known.
    """
    levels = random.uniform(key, (table.ndim,))
    indices = []
    for axis in range(len(factors)):
        weights = table
        for later in range(len(factors) - 1, axis, -1):
            weights = jnp.tensordot(weights, factors[later], 1)
        weights = first if axis == 0 and first is not None else weights * factors[axis]
        total, sums = lax.scan(lambda total, x: (total + x,) * 2, jnp.zeros(()), weights)
        indices.append((sums[:-1] <= levels[axis] * total).sum())
        table = table[indices[-1]]
    return jnp.stack(indices)


def jitter(key: Array, along: Array, ticks: Array, node: Array) -> Array:
    """(d,): a move off `node` that fills its cell, and keeps the variances of the marginals."""
    step = ticks[:, 1] - ticks[:, 0]
    mean = (along * ticks).sum(-1)
    variance = (along * (ticks - mean[:, None]) ** 2).sum(-1)
    moved = node + step * (random.uniform(key, node.shape) - 0.5)
    return mean + (moved - mean) * jnp.sqrt(variance / (variance + step**2 / 12)) - node
