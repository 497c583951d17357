"""A Gaussian surrogate for the choices, and the point at which a hierarchical frame is anchored.

Choices tell about β ϑ, the logits. Each expert's are replaced by one noisy observation of them.
The numbers in the comments are equations of docs/frames.md.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.noncentred import (
    cautious_error_scale,
    find_offset,
    sum_by_group,
    surrogate_beta,
)
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import find_mode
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

_CUTS = 6.0  # n choices add at most n² over this to the precision of a standardised error.


class Surrogate(NamedTuple):
    """β `projection` ϑ is observed as `value`, in r independent entries for each expert."""

    basis: Array  # (J, d, r): orthonormal directions of the standardised error
    projection: Array  # (J, r, d)
    value: Array  # (J, r)
    precision: Array  # (J, r), for each decision of the log

    def without_errors(self, evidence: Statistics, parameters: Parameters) -> tuple[Array, ...]:
        """(5) β (J, 1), and the precision of each expert's own error and the gain, both (J, r).

        With that error integrated out, the gain turns a residual in `value` into a gradient of the
        log density along `projection`.
        """
        beta = surrogate_beta(evidence, parameters)
        count = evidence.choices.totals().sum(-1, keepdims=True)
        variance = (beta * evidence.error_scale(parameters)[:, None]) ** 2
        # However steep the softmax, a few choices only cut the belief off, and cannot pin it down.
        precision = self.precision * count
        precision /= 1 + precision * (_CUTS * variance / jnp.maximum(count, 1e-3) ** 2)
        error_precision = 1 + precision * variance
        return beta, error_precision, beta * precision / error_precision


class Anchor(NamedTuple):
    """The mode under the surrogate, at one value of the parameters."""

    theta: Array  # (d,)
    reward_gradient: Array  # (d,): of the rewards' log-likelihood there
    reward_precision: Array  # (d, d): its negative Hessian
    choice_precision: Array  # (d, d): what the choices add to θ's precision
    # For each group, directions along which its choices tell independent things, as orthonormal
    # columns in the prior's standard coordinates; and its shared error along them.
    axes: Array  # (G, d, d)
    shared_error: Array  # (G, d)
    noise_sd: Array


def fit_surrogate(evidence: Statistics) -> Surrogate:
    """(6) It is fitted to the choices alone, so that it holds even if an expert is wrong."""
    model, parameters = evidence.model, evidence.typical
    scale, root = cautious_error_scale(evidence, parameters), dense(model.belief_root)
    no_rewards = jax.tree.map(jnp.zeros_like, evidence.rewards)
    conditional = replace(evidence, rewards=no_rewards).approximate_conditional(parameters)
    conditional = replace(conditional, belief_root=scale[:, None, None] * root, rewards=None)
    mode = find_mode(conditional, tolerance=1e-4).point
    weights = conditional.beta[:, None] * conditional.belief(mode)

    information = evidence.choices.empirical_fisher(weights)
    values, vectors = eigen(product(transpose(root), product(information, root)))
    # Rounding must not turn a direction that the choices cannot see into one that they can.
    values = jnp.where(values > 1e-13 * values[:, -1:], values, 0.0)
    first = evidence.dim - evidence.choices.max_rows
    basis = vectors[..., first:]
    projection = product(transpose(basis), dense(model.belief_whitener))
    precision = values[:, first:] / evidence.choices.totals().sum(-1, keepdims=True).clip(1e-300)
    return Surrogate(basis, projection, apply(projection, weights), precision)


def find_anchor(
    evidence: Statistics, surrogate: Surrogate, start: Array | None, near: Array | None
) -> tuple[Anchor, Array, Array]:
    """The anchor, and the posterior mean and sd of each standardised parameter, roughly."""
    model, typical = evidence.model, evidence.typical

    def locate(of_rewards: Parameters, near: Array) -> tuple[Anchor, Array]:
        parameters = typical._replace(noise_sd=of_rewards.noise_sd, own=of_rewards.own)
        anchor = _anchor(evidence, surrogate, parameters, near)
        whitener = dense(model.prior_whitener) / parameters.prior_scale
        data_precision = anchor.reward_precision + anchor.choice_precision
        root = covariance_root(product(whitener.T, whitener) + data_precision)
        return anchor, (root * product(anchor.reward_precision, root)).sum()

    dim, groups = evidence.dim, model.num_groups
    sizes = [(dim,), (dim,), (dim, dim), (dim, dim), (groups, dim, dim), (groups, dim), ()]
    return find_offset(evidence, start, near, locate, Anchor._make(map(jnp.zeros, sizes)))


def _anchor(
    evidence: Statistics, surrogate: Surrogate, parameters: Parameters, near: Array
) -> Anchor:
    """(7) Each expert's precision and gradient are in θ, at the Gaussian factor's centre."""
    model, base, projection = (
        evidence.model,
        evidence.approximate_conditional(parameters),
        surrogate.projection,
    )
    beta, _, gain = surrogate.without_errors(evidence, parameters)
    precisions = product(transpose(projection * (gain * beta)[..., None]), projection)
    residual = surrogate.value - beta * apply(projection, base.centre.theta)
    gradients = apply_transposed(projection, gain * residual)

    # A group's shared error stands between θ and its members' choices, and weakens them.
    member, root = model.membership, dense(model.prior_root)
    variance, alone = (parameters.bias * parameters.prior_scale)[:, None] ** 2, 1 - member.sum(0)
    curvature, axes = eigen(product(root.T, product(sum_by_group(member, precisions), root)))
    curvature, to_axes = curvature.clip(0), product(transpose(axes), dense(model.prior_whitener))
    group_gradient = apply_transposed(product(root, axes), sum_by_group(member, gradients))
    shared_precision = 1 + variance * curvature

    def choice_precision(variance: Array) -> Array:
        weakened = curvature / (1 + variance * curvature)
        of_groups = product(transpose(to_axes * weakened[..., None]), to_axes)
        return of_groups.sum(0) + (alone[:, None, None] * precisions).sum(0)

    precision = base.precision + choice_precision(variance)
    gradient = apply_transposed(to_axes, group_gradient / shared_precision).sum(0)
    gradient += (alone[:, None] * gradients).sum(0)
    theta = base.centre.theta + solve(covariance_root(precision), gradient)
    if base.rewards is not None:  # They are not Gaussian, and so not in the factor.
        nobody = jnp.zeros((0, evidence.dim))
        posterior = replace(
            base.without_experts(), centre=Point(theta, nobody), precision=precision
        )
        theta = find_mode(posterior, Point(near, nobody), tolerance=1e-2, max_steps=50).point.theta
    group_gradient -= curvature * apply(to_axes, theta - base.centre.theta)
    reward_gradient, reward_precision = evidence.outcomes(parameters).expand(theta)
    return Anchor(
        theta,
        reward_gradient,
        reward_precision,
        # θ's basis must suit the choices where the shared error is small, and they weigh most.
        choice_precision(variance / 10),
        axes,
        variance * group_gradient / shared_precision,
        parameters.noise_sd,
    )
