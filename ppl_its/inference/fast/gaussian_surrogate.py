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

from ppl_its.inference.fast.arm_sums import ArmSums
from ppl_its.inference.fast.conditional import Conditional, Point
from ppl_its.inference.fast.noncentred import (
    EarlierFit,
    Freedom,
    Learned,
    Logit,
    Offsets,
    cautious_error_scale,
    find_offset,
    sum_by_group,
)
from ppl_its.inference.fast.scales import (
    Blend,
    axes_of,
    shrunk_columns,
    stretched_rows,
    variances_along,
)
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import find_mode
from ppl_its.model import running
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.linalg import (
    apply,
    apply_transposed,
    covariance_root,
    eigen,
    product,
    row_squares,
    solve,
    transpose,
)

_BROAD = 0.5  # a block's scale while the logits are fitted
_LEAST_RANK = 48
_RIDGE = 1e-6
_CUTS = 6.0  # n choices add at most n² over this to the precision of a standardised error.


class Marginal(NamedTuple):
    """(5) An observation of the logits, with each expert's own error integrated out."""

    beta: Float[Array, "J 1"]
    error_precision: Float[Array, "J r"]
    gain: Float[Array, "J r"]  # It turns a residual into a gradient of the log density.
    error_gain: Float[Array, "J r"]  # And this into the mean of the standardised error.
    value: Float[Array, "J r"]  # less what the expert has learned


class Surrogate(NamedTuple):
    """β `projection` ϑ is observed as `value`, in r independent entries for each expert."""

    basis: Float[Array, "J d r"]  # orthonormal directions of the standardised error
    projection: Float[Array, "J r d"]
    value: Float[Array, "J r"]
    precision: Float[Array, "J r"]  # for each decision of the log
    blend: Blend | None = None  # of `basis`; None without blocks
    learned: Learned | None = None  # None if nobody learns

    def without_errors(self, evidence: Statistics, parameters: Parameters) -> Marginal:
        slope, spread, shift = Logit.at(evidence, parameters, self.learned)
        if evidence.model.has_lapses:  # An expert who mostly lapses shows little of their belief.
            attention = 1 - parameters.lapse[:, None]
            slope, spread, shift = attention * slope, attention * spread, attention * shift
        count = evidence.choices.totals().sum(-1, keepdims=True)
        variance = spread**2 * variances_along(self.blend, parameters)
        # However steep the softmax, a few choices only cut the belief off, and cannot pin it down.
        precision = self.precision * count
        precision /= 1 + precision * (_CUTS * variance / jnp.maximum(count, 1e-3) ** 2)
        error_precision = 1 + precision * variance
        marginal_precision = precision / error_precision
        return Marginal(
            beta=slope,
            error_precision=error_precision,
            gain=slope * marginal_precision,
            error_gain=spread * marginal_precision,
            value=self.value - shift,
        )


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
    shared_curvature: Float[Array, "G d"]  # of the members' choices
    parameters: Parameters  # Only those that belong to no expert mean anything.


class Logits(NamedTuple):
    """(6) They are fitted to the choices alone, so that they hold even if an expert is wrong."""

    weights: Float[Array, "J d"]  # β ϑ
    information: Float[Array, "J d d"]

    @classmethod
    def fit(cls, evidence: Statistics) -> "Logits":
        parameters = evidence.typical
        if evidence.model.blocks is not None:  # The choices may show bends that the rewards do not.
            stretch = 1 - (1 - _BROAD) * evidence.model.blocks.sum(1)
            parameters = parameters._replace(stretch=stretch)
        scale = cautious_error_scale(evidence, parameters)
        root = stretched_rows(dense(evidence.model.belief_root), parameters)
        no_rewards = jax.tree.map(jnp.zeros_like, evidence.rewards)
        conditional = replace(evidence, rewards=no_rewards).approximate_conditional(parameters)
        conditional = replace(conditional, belief_root=scale[:, None, None] * root, rewards=None)
        mode = find_mode(conditional, tolerance=1e-4).point
        weights = conditional.beta[:, None] * conditional.belief(mode)
        return cls(weights, evidence.choices.empirical_fisher(weights))

    def surrogate(self, evidence: Statistics, parameters: Parameters) -> Surrogate:
        """Along the directions that suit the blocks' scales in `parameters`."""
        model = evidence.model
        root = stretched_rows(dense(model.belief_root), parameters)
        values, vectors = eigen(product(transpose(root), product(self.information, root)))
        # Rounding must not turn a direction that the choices cannot see into one that they can.
        values = jnp.where(values > 1e-13 * values[:, -1:], values, 0.0)
        rank = evidence.choices.max_rows
        if model.blocks is not None:  # The choices hardly see the many entries of small blocks.
            rank = min(rank, max(_LEAST_RANK, evidence.dim // 2))
        first = evidence.dim - rank
        basis = vectors[..., first:]
        whitener = shrunk_columns(dense(model.belief_whitener), parameters)
        projection = product(transpose(basis), whitener)
        decisions = evidence.choices.totals().sum(-1, keepdims=True).clip(1e-300)

        def averaged(cue: Float[Array, "B S K"]) -> Float[Array, "J r"]:
            """By regression along each direction, with a ridge where the choices see nothing."""
            directions = product(root, basis)
            _, scatter = evidence.choices.expand(self.weights)
            variances = (directions * product(scatter, directions)).sum(1).clip(0)
            variances += _RIDGE * variances.max(1, keepdims=True, initial=1e-290)
            covariances = evidence.choices.covariances(self.weights, cue)
            return apply_transposed(directions, covariances) / variances

        return Surrogate(
            basis=basis,
            projection=projection,
            value=apply(projection, self.weights),
            precision=values[:, first:] / decisions,
            blend=Blend.of(basis, model, parameters),
            learned=Learned.of(evidence, averaged),
        )


def find_anchor(
    evidence: Statistics, surrogate: Surrogate, start: EarlierFit | None
) -> Offsets[Anchor]:
    """The anchor, and the posterior mean and sd of each standardised parameter, roughly."""
    model = evidence.model
    typical = evidence.typical

    def locate(shared: Parameters, near: Array) -> tuple[Anchor, Freedom]:
        parameters = typical._replace(noise_sd=shared.noise_sd, own=shared.own)
        if model.blocks is not None:
            # β is in the unit of what the expert believes, which the scales have just changed.
            first = jnp.zeros(len(model.places()) - len(model.without_experts().places()))
            standard = running.standardise(model.without_experts(), shared.by_site())
            parameters = running.constrain(model, jnp.concatenate([first, standard]))[0]
        anchor = _anchor(evidence, surrogate, parameters, near)
        whitener = shrunk_columns(dense(model.prior_whitener), parameters) / parameters.prior_scale
        data_precision = anchor.reward_precision + anchor.choice_precision
        root = covariance_root(product(whitener.T, whitener) + data_precision)
        if isinstance(evidence.rewards, ArmSums):
            of_rewards = evidence.rewards.curvatures(root, parameters).sum(1)
        else:
            of_rewards = (root * product(anchor.reward_precision, root)).sum()
        if model.blocks is None:
            return anchor, Freedom(of_rewards, None)
        white_root = product(whitener, root)
        left = row_squares(white_root)
        gap = anchor.theta - model.prior_mean - parameters.prior_mean
        # The same without the choices. The difference is what they make of θ's mean square.
        alone = covariance_root(product(whitener.T, whitener) + anchor.reward_precision)
        gap_alone = solve(alone, anchor.reward_gradient + apply(anchor.reward_precision, gap))
        squares = apply(whitener, gap) ** 2 + left
        squares_alone = apply(whitener, gap_alone) ** 2 + row_squares(product(whitener, alone))
        mistakes, decided = _mistakes(anchor, white_root)
        of_size = (squares - squares_alone + mistakes - decided).sum()
        scales = parameters.stretched(parameters.prior_scale)
        return anchor, Freedom(of_rewards, 1 - left + decided, of_size, mistakes * scales**2)

    dim = evidence.dim
    groups = model.num_groups
    sizes = [(dim,), (dim,), (dim, dim), (dim, dim), (groups, dim, dim), *[(groups, dim)] * 2]
    return find_offset(evidence, start, locate, Anchor._make([*map(jnp.zeros, sizes), typical]))


def _mistakes(anchor: Anchor, root: Float[Array, "d d"]) -> tuple[Array, Array]:
    """By entry and over the groups: the standardised errors' squares, and how far data decide them.

    `root` is that of θ's covariance, in prior sds.
    """
    parameters = anchor.parameters
    sd = (parameters.bias * parameters.prior_scale)[:, None]
    mean = apply(anchor.axes, anchor.shared_error / sd.clip(1e-300))
    share = 1 - 1 / (1 + sd**2 * anchor.shared_curvature)
    decided = apply(anchor.axes**2, share)
    # The choices decide only the error plus θ, so what is in doubt about θ is in doubt here too.
    follows = anchor.axes * (share / parameters.bias[:, None].clip(1e-300))[:, None, :]
    decided -= row_squares(product(follows, product(transpose(anchor.axes), root)))
    return (mean**2).sum(0), decided.clip(0).sum(0)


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
        shared_curvature=choices.curvature,
        parameters=parameters,
    )


def _choice_factor(
    evidence: Statistics, surrogate: Surrogate, parameters: Parameters, centre: Array
) -> _ChoiceFactor:
    model = evidence.model
    marginal = surrogate.without_errors(evidence, parameters)
    projection = surrogate.projection
    weighted = projection * (marginal.gain * marginal.beta)[..., None]
    precisions = product(transpose(weighted), projection)
    residual = marginal.value - marginal.beta * apply(projection, centre)
    gradients = apply_transposed(projection, marginal.gain * residual)

    member = model.membership
    root = stretched_rows(dense(model.prior_root), parameters)
    whitener = shrunk_columns(dense(model.prior_whitener), parameters)
    variance = (parameters.bias * parameters.prior_scale)[:, None] ** 2
    alone = 1 - member.sum(0)
    of_groups = product(root.T, product(sum_by_group(member, precisions), root))
    axes = axes_of(of_groups, model, parameters)
    curvature = (axes * product(of_groups, axes)).sum(-2).clip(0)
    return _ChoiceFactor(
        precisions=precisions,
        gradients=gradients,
        alone=alone,
        variance=variance,
        axes=axes,
        to_axes=product(transpose(axes), whitener),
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
