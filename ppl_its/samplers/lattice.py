"""Regular grids of nodes, and the distributions that lie on them."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, random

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


def edge_mass(masses: Array) -> Array:
    along, depth = marginals(masses), math.ceil(_EDGE * len(masses))
    return (along[:, :depth].sum() + along[:, -depth:].sum()).clip(max=1.0)


def unresolved_mass(masses: Array) -> Array:
    """Roughly the mass that the nodes put in the wrong cell.

    A fourth difference keeps what changes from one node to the next, and little of what is smooth.
    """
    return jnp.stack([jnp.abs(jnp.diff(masses, 4, a)).sum() for a in range(masses.ndim)]).max() / 16


def pick(key: Array, table: Array, factors: Array) -> Array:
    """(d,): a node's indices, drawn in proportion to `table` times `factors` (d, n) on each axis."""
    levels, points = random.uniform(key, (table.ndim,)), len(table)
    indices = []
    for axis in range(len(factors)):
        weights = table
        for later in factors[:axis:-1]:
            weights = weights @ later
        total = jnp.tri(points) @ (weights * factors[axis])
        indices.append((total <= levels[axis] * total[-1]).sum().clip(max=points - 1))
        table = table[indices[-1]]
    return jnp.stack(indices)


def jitter(key: Array, masses: Array, ticks: Array, node: Array) -> Array:
    """(d,): a move off `node` that fills its cell and keeps the grid's means and variances."""
    step, along = ticks[:, 1] - ticks[:, 0], marginals(masses)
    mean = (along * ticks).sum(-1)
    variance = (along * (ticks - mean[:, None]) ** 2).sum(-1)
    moved = node + step * (random.uniform(key, node.shape) - 0.5)
    return mean + (moved - mean) * jnp.sqrt(variance / (variance + step**2 / 12)) - node
