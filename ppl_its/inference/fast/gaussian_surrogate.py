"""Gaussian stand-ins for the choices, and the point at which a hierarchical frame is anchored.

Choices tell about β ϑ, the logits. Each expert's are replaced by one noisy observation of them.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_its.inference.fast.newton import Point, find_mode
from ppl_its.inference.fast.noncentred import find_offset, keenness
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.linalg import (
    apply,
    apply_transposed,
    covariance_root,
    eigen,
    product,
    solve,
    transpose,
)

if TYPE_CHECKING:
    from ppl_its.inference.fast.evidence import Evidence


class Observation(NamedTuple):
    """β `projection` ϑ is seen as `value`, in r independent entries for each expert."""

    basis: Array  # (J, d, r): orthonormal directions of the standardised error
    projection: Array  # (J, r, d)
    value: Array  # (J, r)
    precision: Array  # (J, r), for each decision of the log

    def weights(self, evidence: "Evidence", parameters: Parameters) -> tuple[Array, Array, Array]:
        """β (J, 1), and two arrays (J, r) for when the expert's own error is integrated out.

        `damping` is that error's precision given θ. `pull` turns a surprise in `value` into a slope
        of the log density along `projection`.
        """
        beta = keenness(evidence, parameters)
        precision = self.precision * evidence.choices.totals().sum(-1, keepdims=True)
        damping = 1 + precision * (beta * evidence.error_scale(parameters)[:, None]) ** 2
        return beta, damping, beta * precision / damping


class Anchor(NamedTuple):
    """The mode under the stand-ins, at one value of the parameters."""

    theta: Array  # (d,)
    slope: Array  # (d,): of the rewards' log-likelihood there
    gram: Array  # (d, d): its curvature
    choice_precision: Array  # (d, d): what the choices add to θ's precision
    # For each group, directions along which its choices tell independent things, as orthonormal
    # columns in the prior's standard coordinates; and its shared error along them.
    axes: Array  # (G, d, d)
    shared: Array  # (G, d)
    noise_sd: Array


def observe(evidence: "Evidence") -> Observation:
    """Fit the stand-ins to the choices alone, so that they hold even if an expert is wrong."""
    model, parameters = evidence.model, evidence.typical
    scale, root = evidence.doubting_scale(parameters), dense(model.belief_root)
    nothing = jax.tree.map(jnp.zeros_like, evidence.rewards)
    conditional = replace(evidence, rewards=nothing).sketch(parameters)
    conditional = replace(conditional, belief_root=scale[:, None, None] * root, rewards=None)
    mode = find_mode(conditional, tolerance=1e-4).point
    weights = conditional.beta[:, None] * conditional.belief(mode)

    first = evidence.dim - evidence.choices.max_rows
    steepness = product(transpose(root), product(evidence.choices.steepness(weights), root))
    values, vectors = eigen(steepness)
    # Rounding must not turn a direction that the choices cannot see into one that they can.
    values = jnp.where(values > 1e-13 * values[:, -1:], values, 0.0)
    basis = vectors[..., first:]
    projection = product(transpose(basis), dense(model.belief_whitener))
    precision = values[:, first:] / evidence.choices.totals().sum(-1, keepdims=True).clip(1e-300)
    return Observation(basis, projection, apply(projection, weights), precision)


def find_anchor(
    evidence: "Evidence", seen: Observation, start: Array, near: Array | None
) -> tuple[Anchor, Array, Array]:
    """The anchor, and the posterior mean and sd of each standardised parameter, roughly."""
    model, typical = evidence.model, evidence.typical

    def locate(shared: Parameters, near: Array) -> tuple[Anchor, Array]:
        parameters = typical._replace(noise_sd=shared.noise_sd, own=shared.own)
        anchor = _anchor(evidence, seen, parameters, near)
        whitener = dense(model.prior_whitener) / parameters.prior_scale
        data = anchor.gram + anchor.choice_precision
        root = covariance_root(product(whitener.T, whitener) + data)
        return anchor, (root * product(anchor.gram, root)).sum()

    dim, groups = evidence.dim, model.num_groups
    sizes = [(dim,), (dim,), (dim, dim), (dim, dim), (groups, dim, dim), (groups, dim), ()]
    return find_offset(evidence, start, near, locate, Anchor._make(map(jnp.zeros, sizes)))


def _anchor(evidence: "Evidence", seen: Observation, parameters: Parameters, near: Array) -> Anchor:
    model, base = evidence.model, evidence.sketch(parameters)
    beta, _, pull = seen.weights(evidence, parameters)
    precisions = product(transpose(seen.projection * (pull * beta)[..., None]), seen.projection)
    surprise = seen.value - beta * apply(seen.projection, base.centre.theta)
    slopes = apply_transposed(seen.projection, pull * surprise)

    # A group's shared error stands between θ and its members' choices, and damps them.
    member = 1.0 * (model.loading > 0)
    root, whitener = dense(model.prior_root), dense(model.prior_whitener)
    variance = (parameters.bias * parameters.prior_scale)[:, None] ** 2
    pooled = (member[:, :, None, None] * precisions[None]).sum(1)
    sharpness, axes = eigen(product(root.T, product(pooled, root)))
    sharpness, along = sharpness.clip(0), product(transpose(axes), whitener)
    group_slopes = apply_transposed(product(root, axes), (member[:, :, None] * slopes[None]).sum(1))
    damping, alone = 1 + variance * sharpness, 1 - member.sum(0)

    def precision_at(variance: Array) -> Array:
        shared = product(
            transpose(along * (sharpness / (1 + variance * sharpness))[..., None]), along
        )
        return shared.sum(0) + (alone[:, None, None] * precisions).sum(0)

    added = precision_at(variance)
    slope = apply_transposed(along, group_slopes / damping).sum(0)
    slope += (alone[:, None] * slopes).sum(0)

    theta = base.centre.theta + solve(covariance_root(base.precision + added), slope)
    if base.rewards is not None:
        nobody = jnp.zeros((0, evidence.dim))
        with_rewards = replace(
            base.without_experts(), centre=Point(theta, nobody), precision=base.precision + added
        )
        start = Point(near, nobody)
        theta = find_mode(with_rewards, start, tolerance=1e-2, max_steps=50).point.theta
    left = group_slopes - sharpness * apply(along, theta - base.centre.theta)
    reward_slope, gram = evidence.outcomes(parameters).expand(theta)
    # θ's basis must suit the choices most where the shared error is small, and they weigh most.
    return Anchor(
        theta,
        reward_slope,
        gram,
        precision_at(variance / 10),
        axes,
        variance * left / damping,
        parameters.noise_sd,
    )
