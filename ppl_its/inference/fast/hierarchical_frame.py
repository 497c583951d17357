"""The frame for a posterior with inferred parameters, or with parts beyond the paper's.

No fixed whitening fits such a posterior. A small 1/λ squeezes the belief onto θ, which makes a
funnel, and the choices fix the product β ϑ, which makes a ridge. But with `gaussian_surrogate.py`
for the choices, θ and the errors are Gaussian given the parameters. This frame standardises them by
that Gaussian, at the parameters in z itself. So when a chain moves λ, the beliefs and θ move too.

The Gaussian's precision is taken as diagonal in bases that are found once, at the anchor, so that
an evaluation needs no factorisation. The numbers in the comments are equations of docs/frames.md.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_its.inference.fast.arm_sums import ArmSums
from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.gaussian_surrogate import Logits, Surrogate, find_anchor
from ppl_its.inference.fast.noncentred import (
    EarlierFit,
    NonCentredFrame,
    jumps_of,
    sum_by_group,
    to_members,
)
from ppl_its.inference.fast.scales import (
    Blend,
    Scatter,
    axes_of,
    shrunk_columns,
    stretched_rows,
    variances_along,
)
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.target import Jumps
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.linalg import apply, apply_transposed, diagonal, product, transpose
from ppl_its.runtime.pytrees import pytree, static


class PriorScaleTerms(NamedTuple):
    """What θ needs to follow an inferred prior scale. All is at the anchor and along the basis."""

    gap: Float[Array, " d"]  # the anchor less the prior mean, in prior scales
    gram: Float[Array, "d d"]  # the rewards' curvature


class GroupTerms(NamedTuple):
    """For the groups that share an error. Each has axes of its own; see `Anchor`."""

    member: Float[AnyArray, "G J"]  # 1 or 0
    axes: Float[Array, "G d d"]
    turn: Float[Array, "G d d"]  # the rotation from θ's basis to those axes
    seen_axes: Float[Array, "J r d"]  # each expert's projection of the axes of their group
    shared: Float[Array, "G d"]  # the shared error at the anchor, in prior scales
    seen_shared: Float[Array, "J r"]  # each expert's projection of it
    blend: Blend | None = None  # of `axes`; None without blocks

    def project(self, errors: Float[Array, "G d"]) -> Float[Array, "J r"]:
        """Each expert's projection of their group's row of `errors`."""
        return apply(self.seen_axes, to_members(self.member, errors))

    def gather(self, projected: Float[Array, "J r"], power: int = 1) -> Float[Array, "G d"]:
        """The transpose of `project`, for gradients; with power 2, for curvatures."""
        axes = self.seen_axes if power == 1 else self.seen_axes**power
        return sum_by_group(self.member, apply_transposed(axes, projected))


class Common(NamedTuple):
    """What the experts have in common."""

    theta: Float[Array, " d"]
    shared: Float[Array, "G d"]  # the groups' standardised errors
    seen: Float[Array, "J r"]  # each expert's projection of θ plus their group's error
    log_volume: Array


class _Weights(NamedTuple):
    """How much the choices, the rewards and the prior count, at one value of the parameters."""

    beta: Float[Array, "J 1"]
    gain: Float[Array, "J r"]
    value: Float[Array, "J r"]
    reward_gradient: Float[Array, " d"]
    reward_curvature: Float[Array, " d"]
    prior_precision: Array
    reward_weight: Array
    direct_gain: Float[Array, "J r"] | None  # 0 for the members of groups; None if all are


class _SharedFactor(NamedTuple):
    """The groups' errors along their axes, at one value of the parameters."""

    groups: GroupTerms
    sd: Float[Array, "G 1"]
    variances: Float[Array, "G d"] | float  # along the axes, at an `sd` of 1
    curvature: Float[Array, "G d"]  # of the members' choices
    precision: Float[Array, "G d"]


class _Slope(NamedTuple):
    """The log density's gradients at a guess of θ, which is along the basis and from the anchor."""

    guess: Float[Array, " d"]
    gradient: Float[Array, " d"]
    group_gradient: Float[Array, "G d"] | float  # 0 without groups


@pytree
class HierarchicalFrame(NonCentredFrame):
    """z holds the parameters, then θ, then each expert's error, then each group's."""

    observation: Surrogate
    offset: Float[Array, " n"]
    width: Float[Array, " n"]
    anchor: Float[Array, " d"]  # a point near θ's posterior mean
    noise_sd: Float[Array, "*K"]  # at which the rewards' terms were taken
    rotation: Float[Array, "d d"]  # eigenvectors of the data's precision, relative to the prior's
    basis: Float[Array, "d d"]  # the same as directions of θ, each of prior sd 1
    # All below are taken at the anchor and along the basis.
    prior_gap: Float[Array, "2 d"]  # the anchor less the prior mean; the common mean's direction
    reward_terms: Float[Array, "2 d"]  # the rewards' gradient and curvature
    seen_anchor: Float[Array, "J r"]  # each expert's projection of the anchor
    seen_basis: Float[Array, "J r d"]  # and of the basis
    scaling: PriorScaleTerms | None  # None where the prior's scale is fixed
    crowds: GroupTerms | None
    log_volume: Array
    fingerprint: Array
    jumps: Jumps = static()
    blend: Blend | None = None  # of `rotation`; None without blocks
    # Where each arm's noise is inferred, its part in the rewards' curvature along the basis.
    arm_shares: Float[Array, "K d"] | None = None
    scatter: Scatter | None = None

    @classmethod
    def fit(cls, evidence: Statistics, previous: "HierarchicalFrame | None") -> "HierarchicalFrame":
        model = evidence.model
        if previous is None:
            logits = Logits.fit(evidence)
            surrogate = logits.surrogate(evidence, evidence.typical)
            start = None
        else:
            surrogate = previous.observation
            start = EarlierFit(previous.offset, previous.anchor, previous.scatter)
        anchor, offset, width, scatter = find_anchor(evidence, surrogate, start)
        parameters = anchor.parameters
        if previous is None and model.blocks is not None:
            surrogate = logits.surrogate(evidence, parameters)

        root = stretched_rows(dense(model.prior_root), parameters)
        whitener = shrunk_columns(dense(model.prior_whitener), parameters)
        data_precision = anchor.reward_precision + anchor.choice_precision
        rotation = axes_of(product(root.T, product(data_precision, root)), model, parameters)
        basis = product(root, rotation)
        gaps = jnp.stack([anchor.theta - model.prior_mean, jnp.ones_like(anchor.theta)])
        prior_gap = apply_transposed(rotation, apply(whitener, gaps))
        weighted_basis = product(anchor.reward_precision, basis)
        scaling = None
        if {"prior_scale", "block_scale"} & {*model.inferred} or (
            model.prior and model.prior.sites
        ):
            gap = _gap(prior_gap, parameters) / parameters.prior_scale
            scaling = PriorScaleTerms(gap, product(basis.T, weighted_basis))
        groups = None
        if model.num_groups:
            member = model.membership
            shared = anchor.shared_error / parameters.prior_scale
            axes = product(surrogate.projection, to_members(member, product(root, anchor.axes)))
            turn = product(transpose(anchor.axes), rotation)
            seen_shared = apply(axes, to_members(member, shared))
            blend = Blend.of(anchor.axes, model, parameters)
            groups = GroupTerms(member, anchor.axes, turn, axes, shared, seen_shared, blend)
        arm_shares = None
        if isinstance(evidence.rewards, ArmSums):
            by_arm = evidence.rewards.curvatures(basis, parameters)
            arm_shares = by_arm / by_arm.sum(0).clip(1e-300)
        gradient = apply_transposed(basis, anchor.reward_gradient)
        curvature = (basis * weighted_basis).sum(0).clip(0)
        return cls(
            observation=surrogate,
            offset=offset,
            width=width,
            anchor=anchor.theta,
            noise_sd=parameters.noise_sds,
            rotation=rotation,
            basis=basis,
            prior_gap=prior_gap,
            reward_terms=jnp.stack([gradient, curvature]),
            seen_anchor=apply(surrogate.projection, anchor.theta),
            seen_basis=product(surrogate.projection, basis),
            scaling=scaling,
            crowds=groups,
            log_volume=jnp.log(diagonal(root)).sum(),
            fingerprint=evidence.fingerprint(),
            jumps=jumps_of(model),
            blend=Blend.of(rotation, model, parameters),
            arm_shares=arm_shares,
            scatter=scatter,
        )

    @property
    def size(self) -> int:
        groups = 0 if self.crowds is None else len(self.crowds.member)
        return self.offset.size + self.anchor.size * (1 + len(self.seen_anchor) + groups)

    def place(self, z: Array, parameters: Parameters, evidence: Statistics) -> tuple[Point, Array]:
        count = len(self.seen_anchor)
        noise = Point.split(z, self.anchor.size)
        common = self.place_common(noise.theta, noise.error[count:], parameters, evidence)
        own, volumes = self.place_own(noise.error[:count], common, parameters, evidence)
        point = Point(common.theta, jnp.concatenate([own, common.shared]))
        return point, common.log_volume + volumes.sum()

    def place_common(
        self,
        z: Float[Array, " d"],
        shared: Float[Array, "G d"],
        parameters: Parameters,
        evidence: Statistics,
    ) -> Common:
        """θ and the groups' errors, at their entries of z."""
        weights = self._weights(parameters, evidence)
        precision, factor = self._precision(weights, parameters)
        slope = self._slope(weights, precision, factor, parameters)

        # (10) θ. Rotating z keeps its meaning when new data swap the eigenvectors' order or sign.
        step = slope.gradient / precision
        if self.blend is None:
            step += apply_transposed(self.rotation, z) * lax.rsqrt(precision)
            log_volume = -0.5 * jnp.log(precision).sum()
        else:
            start = _gap(self.prior_gap, parameters) + slope.guess
            mean = (start + step) / parameters.prior_scale
            shrinkage = jnp.sqrt(weights.prior_precision / precision)
            gap, log_volume = self.blend.place(z, self.rotation, mean, shrinkage, parameters)
            step = parameters.prior_scale * apply_transposed(self.rotation, gap) - start
            log_volume += jnp.log(parameters.prior_scale * self.blend.growth(parameters)).sum()

        moved: Array | float = 0.0
        if factor is not None:
            shared, moved, of_groups = _place_shared(shared, factor, slope, step, parameters)
            log_volume += of_groups
        theta = self.anchor + apply(self.basis, slope.guess + step)
        seen = self.seen_anchor + self._seen(weights, slope.guess + step, moved)
        return Common(theta, shared, seen, self.log_volume + log_volume)

    def place_own(
        self, z: Float[Array, "J d"], common: Common, parameters: Parameters, evidence: Statistics
    ) -> tuple[Float[Array, "J d"], Float[Array, " J"]]:
        """(12) The experts' errors at their entries of z, and each one's log Jacobian."""
        surrogate = self.observation
        marginal = surrogate.without_errors(evidence, parameters)
        precision = marginal.error_precision
        sd = lax.rsqrt(precision)
        mean = marginal.error_gain * (marginal.value - marginal.beta * common.seen)
        if (blend := surrogate.blend) is not None:
            mean *= blend.variances(parameters)
            own, volumes = blend.place(z, surrogate.basis, mean, sd, parameters)
            return own / blend.growth(parameters), volumes
        if sd.shape == z.shape:  # The basis is whole, so z is taken along it.
            own = apply(surrogate.basis, mean + sd * z)
        else:
            own = z + apply(surrogate.basis, mean + (sd - 1) * apply_transposed(surrogate.basis, z))
        return own, -0.5 * jnp.log(precision).sum(-1)

    def level_terms(self, parameters: Parameters, evidence: Statistics) -> tuple[Array, Array]:
        weights = self._weights(parameters, evidence)
        curvature = weights.reward_weight * weights.reward_curvature
        slope = weights.reward_weight * weights.reward_gradient
        slope += curvature * _gap(self.prior_gap, parameters)
        level = self.prior_gap[1]
        damped = level / (1 + curvature / weights.prior_precision)
        return (damped * slope).sum(), (damped * level * curvature).sum()

    def _weights(self, parameters: Parameters, evidence: Statistics) -> _Weights:
        marginal = self.observation.without_errors(evidence, parameters)
        beta, gain, value = marginal.beta, marginal.gain, marginal.value
        gradient, curvature = self.reward_terms[0], self.reward_terms[1]
        prior_precision = parameters.prior_scale**-2 / variances_along(self.blend, parameters)
        reward_weight = (self.noise_sd / parameters.noise_sds) ** 2
        if self.arm_shares is not None:
            reward_weight = apply_transposed(self.arm_shares, reward_weight)
        if all(cohort.pooled for cohort in evidence.model.experts):
            direct_gain = None
        elif self.crowds is None:
            direct_gain = gain
        else:
            direct_gain = gain * (1 - self.crowds.member.sum(0))[:, None]
        return _Weights(
            beta, gain, value, gradient, curvature, prior_precision, reward_weight, direct_gain
        )

    def _precision(
        self, weights: _Weights, parameters: Parameters
    ) -> tuple[Array, _SharedFactor | None]:
        """(8) θ's precision. A group's choices act through its shared error, others directly."""
        precision = weights.prior_precision + weights.reward_weight * weights.reward_curvature
        if weights.direct_gain is not None:
            squares = self.seen_basis**2
            precision += apply_transposed(squares, weights.direct_gain * weights.beta).sum(0)
        if (groups := self.crowds) is None:
            return precision, None
        sd = (parameters.bias * parameters.prior_scale)[:, None]
        curvature = groups.gather(weights.gain * weights.beta, power=2)
        variances = variances_along(groups.blend, parameters)
        shared_precision = 1 + sd**2 * variances * curvature
        precision += apply_transposed(groups.turn**2, curvature / shared_precision).sum(0)
        return precision, _SharedFactor(groups, sd, variances, curvature, shared_precision)

    def _slope(
        self,
        weights: _Weights,
        precision: Array,
        factor: _SharedFactor | None,
        parameters: Parameters,
    ) -> _Slope:
        """(9) θ's mean is one Newton step from a guess.

        The step errs in proportion to its length, so the guess shrinks with the prior's scale
        wherever the rewards do not hold θ in place.
        """
        gap = _gap(self.prior_gap, parameters)
        guess = jnp.zeros_like(gap)
        residual = weights.value - weights.beta * self.seen_anchor
        reward_gradient = weights.reward_gradient
        if self.scaling is not None:
            free_share = 1 - weights.reward_weight * weights.reward_curvature / precision
            guess = free_share * (lax.rsqrt(weights.prior_precision) * self.scaling.gap - gap)
            reward_gradient -= apply(self.scaling.gram, guess)
            residual -= weights.beta * self._seen(weights, guess)
        gradient = weights.reward_weight * reward_gradient - weights.prior_precision * (gap + guess)
        if weights.direct_gain is not None:
            gradient += apply_transposed(self.seen_basis, weights.direct_gain * residual).sum(0)
        if factor is None:
            return _Slope(guess, gradient, 0.0)
        groups = factor.groups
        shared_guess = parameters.prior_scale * groups.shared
        residual -= weights.beta * parameters.prior_scale * groups.seen_shared
        group_gradient = groups.gather(weights.gain * residual) + factor.curvature * shared_guess
        gradient += apply_transposed(groups.turn, group_gradient / factor.precision).sum(0)
        return _Slope(guess, gradient, group_gradient)

    def _seen(self, weights: _Weights, shift: Array, errors: Array | float = 0.0) -> Array:
        """Each expert's projection of a shift in θ, and of their group's `errors`."""
        if (groups := self.crowds) is None:
            return apply(self.seen_basis, shift)
        of_groups = groups.project(apply(groups.turn, shift) + errors)
        if weights.direct_gain is None:
            return of_groups
        alone = 1 - groups.member.sum(0)[:, None]
        return of_groups + alone * apply(self.seen_basis, shift)


def _gap(prior_gap: Float[Array, "2 d"], parameters: Parameters) -> Float[Array, " d"]:
    """The anchor less the prior mean, with the common mean that the parameters give."""
    return prior_gap[0] - parameters.prior_mean * prior_gap[1]


def _place_shared(
    z: Array, factor: _SharedFactor, slope: _Slope, step: Array, parameters: Parameters
) -> tuple[Array, Array, Array]:
    """(11) The groups' errors given θ's `step`.

    Returns them standardised, at their size along the axes, and the log Jacobian.
    """
    groups = factor.groups
    gradient = slope.group_gradient - factor.curvature * apply(groups.turn, step)
    along_axes = factor.sd * factor.variances * gradient / factor.precision
    shrinkage = lax.rsqrt(factor.precision)
    if (blend := groups.blend) is None:
        along_axes += apply_transposed(groups.axes, z) * shrinkage
        return apply(groups.axes, along_axes), factor.sd * along_axes, jnp.log(shrinkage).sum()
    errors, volumes = blend.place(z, groups.axes, along_axes, shrinkage, parameters)
    sized = factor.sd * apply_transposed(groups.axes, errors)
    return errors / blend.growth(parameters), sized, volumes.sum()
