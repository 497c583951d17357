"""The two ways to keep a grid d-dimensional though the model has θ and a belief for each expert.

Both split the density into tables of the choices' likelihood, which cost much but hold while
rewards arrive, and the rest, which is cheap.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random
from jaxtyping import Float

from ppl_its.inference.fast.conditional import Conditional
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.linalg import apply, covariance_root, product, transpose
from ppl_its.samplers import lattice
from ppl_its.samplers.lattice import Box, Masses

# The first box reaches this many sds of the curvature's Gaussian from the mode.
_HALF_WIDTH = 6.0
# A blur narrower than this many cells cannot be summed over nodes at arbitrary offsets.
_NARROW = 0.7
_TINY = 1e-200
_CELLS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class OverBelief:
    """For at most one expert and Gaussian rewards: one grid, over the belief ϑ.

    p(ϑ | data) ∝ N(ϑ; m, S + E Eᵀ) × the choices' likelihood, and θ given ϑ is Gaussian.
    """

    points: int

    def start(self, evidence: Evidence) -> tuple[Box, tuple[()]]:
        conditional = evidence.conditional()
        mode = conditional.mode(tolerance=1e-3).point
        _, curvature = conditional.expand(mode, evidence.greediness())
        blur = conditional.belief_root
        shared = curvature.theta_root + (blur @ curvature.coupling).sum(0) @ curvature.theta_root
        own = (blur @ curvature.error_root).sum(0)
        origin = mode.theta + apply(blur, mode.error).sum(0)
        basis = jnp.linalg.cholesky(shared @ shared.T + own @ own.T)
        return _around(origin, basis, jnp.ones((1, evidence.dim)), self.points), ()

    def turn(self, covariance: Array) -> Array:
        return jnp.linalg.cholesky(covariance)

    def aligned(self, box: Box, setting: tuple[()]) -> Box:
        return box

    def tabulate(self, box: Box, setting: tuple[()], conditional: Conditional) -> Array:
        beta = conditional.beta[:, None]
        choices = conditional.choices
        return _at_nodes(
            lambda belief: choices.log_likelihood(beta * belief[None, :]),
            box.nodes(0, self.points),
            choices.counts.size,
        )

    def weigh(self, box: Box, tables: Array, conditional: Conditional) -> Array:
        gaussian = _log_gaussian(box, self.points, conditional, self._whitener(conditional))
        return lattice.normalised(tables + gaussian)[None]

    def draw(
        self, key: Array, box: Box, tables: Array, masses: Masses, conditional: Conditional
    ) -> tuple[Array, Array]:
        node_key, noise_key = random.split(key)
        _, node, move = _first_grid_draw(node_key, box, masses)
        belief = box.place(node + move)
        # Matheron's rule: draw θ and ϑ without the choices, then regress θ on the change in ϑ.
        theta_noise, error_noise = random.normal(noise_key, (2, len(belief)))
        root = conditional.root
        whitener = self._whitener(conditional)
        theta = conditional.centre.theta + apply(root, theta_noise)
        change = belief - theta - apply(conditional.belief_root.sum(0), error_noise)
        half = product(whitener, root)
        theta += apply(root, apply(half.T, apply(whitener, change)))
        return theta, jnp.broadcast_to(belief, conditional.centre.error.shape)

    def _whitener(self, conditional: Conditional) -> Array:
        """W with Wᵀ W = (S + E Eᵀ)⁻¹."""
        root = conditional.root
        blur = conditional.belief_root.sum(0)
        return covariance_root(product(root, root.T) + product(blur, blur.T)).T


class Blur(NamedTuple):
    """Each expert's error sd along any axis, and the log-likelihood's slope at the mode.

    Dividing the likelihood by its tangent keeps it from underflowing where an expert and the
    rewards conflict. In return the blur is centred `shift` away from θ, and θ gains the slope.
    """

    sd: Float[Array, " J"]
    slope: Float[Array, "J d"]
    shift: Float[Array, "J d"]


class Tables(NamedTuple):
    blur: Blur
    kernels: Float[Array, "J d n n"]  # along each axis, from θ's node to the belief's
    sharp: Float[Array, "J ..."]  # the likelihood over its tangent, at the belief's nodes
    blurred: Float[Array, "J ..."]  # the same at θ's nodes, with the belief summed out
    log_likelihood: Float[Array, "..."]  # of all the choices, at θ's nodes


@dataclass(frozen=True)
class OverTheta:
    """For several experts, or other rewards: grids over θ and over each belief less its shift.

    The axes are ones along which every belief's error is isotropic, so that summing a belief out
    is a blur along one axis at a time.
    """

    points: int

    def start(self, evidence: Evidence) -> tuple[Box, Blur]:
        conditional = evidence.conditional()
        mode = conditional.mode(tolerance=1e-3).point
        root, whitener, sd = _isotropic(evidence)
        _, curvature = conditional.expand(mode, evidence.greediness())
        theta_root = whitener @ curvature.theta_root
        turn = self.turn(theta_root @ theta_root.T)
        errors = turn.T @ whitener @ conditional.belief_root
        shared = turn.T @ theta_root + errors @ curvature.coupling @ curvature.theta_root
        variances = (shared**2).sum(-1) + ((errors @ curvature.error_root) ** 2).sum(-1)
        variances = jnp.concatenate([((turn.T @ theta_root) ** 2).sum(-1)[None], variances])

        beta = conditional.beta[:, None]
        slope = beta * conditional.choices.expand(beta * conditional.belief(mode))[0]
        shift = apply(conditional.belief_root @ transpose(conditional.belief_root), slope)
        box = _around(mode.theta, root @ turn, jnp.sqrt(variances), self.points)
        blur = Blur(sd, slope, shift)
        return self.aligned(box, blur), blur

    def turn(self, covariance: Array) -> Array:
        return jnp.linalg.eigh(covariance)[1]

    def aligned(self, box: Box, blur: Blur) -> Box:
        """Along an axis where its blur is narrow, a belief takes θ's nodes."""
        same = jnp.concatenate([jnp.ones_like(box.low[:1], bool), _is_narrow(box, blur)])
        return box._replace(
            low=jnp.where(same, box.low[:1], box.low), step=jnp.where(same, box.step[:1], box.step)
        )

    def tabulate(self, box: Box, blur: Blur, conditional: Conditional) -> Tables:
        ticks = box.ticks(self.points)
        beta = conditional.beta[:, None]

        def over_tangent(index: Array) -> Array:
            gap = apply(box.basis, box.low[1:] + box.step[1:] * index[None, :])
            values = conditional.choices.log_likelihoods(
                beta * (box.origin[None, :] + blur.shift + gap)
            )
            return values - (blur.slope * gap).sum(-1)

        indices = jnp.moveaxis(jnp.indices((self.points,) * len(box.origin)), 0, -1)
        values = _at_nodes(over_tangent, indices, conditional.choices.counts.size)
        sharp = jax.vmap(lattice.normalised, -1)(values)
        kernels = _kernels(box, blur, self.points)
        blurred = jax.vmap(_spread)(sharp, kernels)
        tangent = lattice.linear(ticks[0], blur.slope.sum(0) @ box.basis)
        return Tables(blur, kernels, sharp, blurred, jnp.log(blurred).sum(0) + tangent)

    def weigh(self, box: Box, tables: Tables, conditional: Conditional) -> Array:
        whitener = conditional.root.T @ conditional.precision
        values = tables.log_likelihood + _log_gaussian(box, self.points, conditional, whitener)
        if (rewards := conditional.rewards) is not None:
            nodes = box.nodes(0, self.points)
            values += _at_nodes(rewards.log_likelihood, nodes, rewards.num_rows)
        theta = lattice.normalised(values)[None]
        sources = theta / jnp.maximum(tables.blurred, _TINY)
        beliefs = tables.sharp * jax.vmap(_spread)(sources, transpose(tables.kernels))
        return jnp.concatenate([theta, beliefs])

    def draw(
        self, key: Array, box: Box, tables: Tables, masses: Masses, conditional: Conditional
    ) -> tuple[Array, Array]:
        node_key, belief_key, move_key = random.split(key, 3)
        index, node, move = _first_grid_draw(node_key, box, masses)
        count = len(tables.sharp)
        rows = tables.kernels[:, jnp.arange(len(index)), index]
        chosen = jax.vmap(lattice.pick)(random.split(belief_key, count), tables.sharp, rows)
        beliefs = box.low[1:] + box.step[1:] * chosen
        own = jax.vmap(lattice.jitter)(
            random.split(move_key, count), masses.marginals[1:], box.ticks(self.points)[1:], beliefs
        )
        beliefs += jnp.where(_is_narrow(box, tables.blur), move[None, :], own)
        return box.place(node + move), box.place(beliefs) + tables.blur.shift


def errors_are_proportional(evidence: Evidence) -> Array:
    """Whether one set of axes makes the error of every belief that matters isotropic."""
    _, whitener, sd = _isotropic(evidence)
    roots = whitener @ evidence.conditional().belief_root
    gaps = roots @ transpose(roots) - sd[:, None, None] ** 2 * jnp.eye(evidence.dim)[None]
    return jnp.all(jnp.abs(gaps) <= 1e-6 * sd[:, None, None] ** 2)


def _isotropic(evidence: Evidence) -> tuple[Array, Array, Array]:
    """The root of the first belief_cov in use, or the prior's; its inverse; each error's sd."""
    model = evidence.model
    errors = evidence.conditional().belief_root
    first = jnp.append(errors.any((1, 2)), True).argmax()
    root = jnp.concatenate([dense(model.belief_root), dense(model.prior_root)[None]])[first]
    whitener = jnp.linalg.inv(root)
    variances = ((whitener @ errors) ** 2).sum((1, 2)) / evidence.dim
    return root, whitener, jnp.sqrt(variances)


def _is_narrow(box: Box, blur: Blur) -> Array:
    return blur.sd[:, None] < _NARROW * box.step[:1]


def _kernels(box: Box, blur: Blur, points: int) -> Array:
    ticks = box.ticks(points)
    narrow = _is_narrow(box, blur)[..., None, None]
    sd = blur.sd[:, None, None, None]
    gaps = ticks[1:, :, None, :] - ticks[:1, :, :, None]
    wide = jnp.exp(-0.5 * (gaps / jnp.where(narrow, 1.0, sd)) ** 2)
    # A step to either neighbour, just often enough to give the blur's variance.
    chance = 0.5 * (sd / box.step[:1, :, None, None]) ** 2
    neighbours = jnp.eye(points, k=1) + jnp.eye(points, k=-1) - 2 * jnp.eye(points)
    return jnp.where(narrow, jnp.eye(points) + chance * neighbours, wide)


def _spread(table: Array, kernels: Array) -> Array:
    """Apply one matrix along each axis."""
    for kernel in kernels:
        table = jnp.tensordot(table, kernel, (0, 1))
    return table


def _around(origin: Array, basis: Array, sds: Array, points: int) -> Box:
    return Box(origin, basis, -_HALF_WIDTH * sds, 2 * _HALF_WIDTH * sds / (points - 1))


def _at_nodes(function: Callable[[Array], Array], nodes: Array, cells: int) -> Array:
    """`function` of each of `nodes` (n, ..., n, d), in batches that bound the memory."""
    *shape, dim = nodes.shape
    sizes = (len(nodes) ** power for power in range(dim + 1))
    batch = max(size for size in sizes if size == 1 or size * cells <= _CELLS_AT_ONCE)
    values = lax.map(jax.vmap(function), nodes.reshape(math.prod(shape) // batch, batch, dim))
    return values.reshape(*shape, *values.shape[2:])


def _log_gaussian(box: Box, points: int, conditional: Conditional, whitener: Array) -> Array:
    """At the first grid's nodes, up to a constant, about the Gaussian factor's mean."""
    ticks = box.ticks(points)[0]
    offsets = apply(whitener, box.origin - conditional.centre.theta)
    rows = zip(offsets, product(whitener, box.basis), strict=True)
    return -0.5 * jnp.asarray(sum((at + lattice.linear(ticks, row)) ** 2 for at, row in rows))


def _first_grid_draw(key: Array, box: Box, masses: Masses) -> tuple[Array, Array, Array]:
    """A node's indices, its coordinates, and a move within its cell."""
    ticks = box.ticks(masses.marginals.shape[-1])[0]
    pick_key, move_key = random.split(key)
    index = lattice.pick(pick_key, masses.nodes[0], jnp.ones_like(ticks), masses.marginals[0, 0])
    node = box.low[0] + box.step[0] * index
    return index, node, lattice.jitter(move_key, masses.marginals[0], ticks, node)
