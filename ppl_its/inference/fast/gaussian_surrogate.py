"""A Gaussian surrogate for the choices, and the point at which a hierarchical frame is anchored.

Choices tell about β ϑ, the logits. Each expert's are replaced by one noisy observation of them.
The numbers in the comments are equations of docs/frames.md.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_its.inference.fast.conditional import Conditional, Point
from ppl_its.inference.fast.noncentred import (
    EarlierFit,
    cautious_error_scale,
    find_offset,
    sum_by_group,
    surrogate_beta,
)
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import find_mode
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.arrays import AnyArray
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


class Marginal(NamedTuple):
    """(5) An observation of the logits, with each expert's own error integrated out."""

    beta: Float[Array, "J 1"]
    error_precision: Float[Array, "J r"]
    gain: Float[Array, "J r"]  # It turns a residual into a gradient of the log density.


class Surrogate(NamedTuple):
    """β `projection` ϑ is observed as `value`, in r independent entries for each expert."""

    basis: Float[Array, "J d r"]  # orthonormal directions of the standardised error
    projection: Float[Array, "J r d"]
    value: Float[Array, "J r"]
    precision: Float[Array, "J r"]  # for each decision of the log

    def without_errors(self, evidence: Statistics, parameters: Parameters) -> Marginal:
        beta = surrogate_beta(evidence, parameters)
        count = evidence.choices.totals().sum(-1, keepdims=True)
        variance = (beta * evidence.error_scale(parameters)[:, None]) ** 2
        # However steep the softmax, a few choices only cut the belief off, and cannot pin it down.
        precision = self.precision * count
        precision /= 1 + precision * (_CUTS * variance / jnp.maximum(count, 1e-3) ** 2)
        error_precision = 1 + precision * variance
        return Marginal(beta, error_precision, beta * precision / error_precision)


class Anchor(NamedTuple):
    """The mode under the surrogate, at one value of the parameters."""

    theta: Float[Array, " d"]
    reward_gradient: Float[Array, " d"]  # of the rewards' log-likelihood there
    reward_precision: Float[Array, "d d"]  # its negative Hessian
    choice_precision: Float[Array, "d d"]  # what the choices add to θ's precision
    # For each group, directions along which its choices tell independent things, as orthonormal
    # columns in the prior's standard coordinates; and its shared error along them.
    axes: Float[Array, "G d d"]
    shared_error: Float[Array, "G d"]
    noise_sd: Array


def fit_surrogate(evidence: Statistics) -> Surrogate:
    """(6) It is fitted to the choices alone, so that it holds even if an expert is wrong."""
    model = evidence.model
    parameters = evidence.typical
    scale = cautious_error_scale(evidence, parameters)
    root = dense(model.belief_root)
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
    evidence: Statistics, surrogate: Surrogate, start: EarlierFit | None
) -> tuple[Anchor, Float[Array, " n"], Float[Array, " n"]]:
    """The anchor, and the posterior mean and sd of each standardised parameter, roughly."""
    model = evidence.model
    typical = evidence.typical

    def locate(of_rewards: Parameters, near: Array) -> tuple[Anchor, Array]:
        parameters = typical._replace(noise_sd=of_rewards.noise_sd, own=of_rewards.own)
        anchor = _anchor(evidence, surrogate, parameters, near)
        whitener = dense(model.prior_whitener) / parameters.prior_scale
        data_precision = anchor.reward_precision + anchor.choice_precision
        root = covariance_root(product(whitener.T, whitener) + data_precision)
        return anchor, (root * product(anchor.reward_precision, root)).sum()

    dim = evidence.dim
    groups = model.num_groups
    sizes = [(dim,), (dim,), (dim, dim), (dim, dim), (groups, dim, dim), (groups, dim), ()]
    return find_offset(evidence, start, locate, Anchor._make(map(jnp.zeros, sizes)))


class _ChoiceFactor(NamedTuple):
    """What the choices say of θ, at the centre of the prior and of any Gaussian rewards.

    A group's shared error stands between θ and its members' choices, and weakens them.
    """

    precisions: Float[Array, "J d d"]
    gradients: Float[Array, "J d"]
    alone: Float[AnyArray, " J"]  # 1 for an expert in no group
    variance: Float[Array, "G 1"]  # of the shared errors
    # The groups' terms are along their axes; see `Anchor`.
    axes: Float[Array, "G d d"]
    to_axes: Float[Array, "G d d"]  # from θ
    curvature: Float[Array, "G d"]
    group_gradient: Float[Array, "G d"]
    shared_precision: Float[Array, "G d"]

    def precision(self, variance: Float[Array, "G 1"]) -> Float[Array, "d d"]:
        """(7) If the shared errors had this `variance`."""
        weakened = self.curvature / (1 + variance * self.curvature)
        of_groups = product(transpose(self.to_axes * weakened[..., None]), self.to_axes)
        return of_groups.sum(0) + (self.alone[:, None, None] * self.precisions).sum(0)

    def gradient(self) -> Float[Array, " d"]:
        of_groups = apply_transposed(self.to_axes, self.group_gradient / self.shared_precision)
        return of_groups.sum(0) + (self.alone[:, None] * self.gradients).sum(0)


def _anchor(
    evidence: Statistics, surrogate: Surrogate, parameters: Parameters, near: Array
) -> Anchor:
    base = evidence.approximate_conditional(parameters)
    centre = base.centre.theta
    choices = _choice_factor(evidence, surrogate, parameters, centre)
    theta = _mode(base, choices, near)
    group_gradient = choices.group_gradient - choices.curvature * apply(
        choices.to_axes, theta - centre
    )
    reward_gradient, reward_precision = evidence.outcomes(parameters).expand(theta)
    return Anchor(
        theta=theta,
        reward_gradient=reward_gradient,
        reward_precision=reward_precision,
        # θ's basis must suit the choices where the shared error is small, and they weigh most.
        choice_precision=choices.precision(choices.variance / 10),
        axes=choices.axes,
        shared_error=choices.variance * group_gradient / choices.shared_precision,
        noise_sd=parameters.noise_sd,
    )


def _choice_factor(
    evidence: Statistics, surrogate: Surrogate, parameters: Parameters, centre: Array
) -> _ChoiceFactor:
    model = evidence.model
    marginal = surrogate.without_errors(evidence, parameters)
    projection = surrogate.projection
    weighted = projection * (marginal.gain * marginal.beta)[..., None]
    precisions = product(transpose(weighted), projection)
    residual = surrogate.value - marginal.beta * apply(projection, centre)
    gradients = apply_transposed(projection, marginal.gain * residual)

    member = model.membership
    root = dense(model.prior_root)
    variance = (parameters.bias * parameters.prior_scale)[:, None] ** 2
    alone = 1 - member.sum(0)
    curvature, axes = eigen(product(root.T, product(sum_by_group(member, precisions), root)))
    curvature = curvature.clip(0)
    return _ChoiceFactor(
        precisions=precisions,
        gradients=gradients,
        alone=alone,
        variance=variance,
        axes=axes,
        to_axes=product(transpose(axes), dense(model.prior_whitener)),
        curvature=curvature,
        group_gradient=apply_transposed(product(root, axes), sum_by_group(member, gradients)),
        shared_precision=1 + variance * curvature,
    )


def _mode(base: Conditional, choices: _ChoiceFactor, near: Array) -> Float[Array, " d"]:
    """θ's mode under the prior, the rewards and the `choices`."""
    precision = base.precision + choices.precision(choices.variance)
    gradient = choices.gradient()
    theta = base.centre.theta + solve(covariance_root(precision), gradient)
    if base.rewards is None:  # They are Gaussian, and so in `base`'s own factor.
        return theta
    nobody = jnp.zeros((0, len(theta)))
    posterior = replace(base.without_experts(), centre=Point(theta, nobody), precision=precision)
    return find_mode(posterior, Point(near, nobody), tolerance=1e-2, max_steps=50).point.theta
