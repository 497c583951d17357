"""The frame for a posterior with inferred parameters, or with parts beyond the paper's.

No fixed whitening fits such a posterior. A small 1/λ squeezes the belief onto θ, which makes a
funnel, and the choices fix the product β ϑ, which makes a ridge. But with `gaussian_surrogate.py`
for the choices, θ and the errors are Gaussian given the parameters. This frame standardises them by
that Gaussian, at the parameters in z itself. So when a chain moves λ, the beliefs and θ move too.

The Gaussian's precision is taken as diagonal in bases that are found once, at the anchor, so that
an evaluation needs no factorisation. The numbers in the comments are equations of docs/frames.md.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.gaussian_surrogate import Surrogate, find_anchor, fit_surrogate
from ppl_its.inference.fast.noncentred import NonCentredFrame, jumps_of, sum_by_group, to_members
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.target import Jumps
from ppl_its.model import running
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.linalg import (
    apply,
    apply_transposed,
    diagonal,
    eigen,
    product,
    pytree,
    static,
    transpose,
)


class PriorScaleTerms(NamedTuple):
    """What θ needs to follow an inferred prior scale. All is at the anchor and along the basis."""

    gap: Array  # (d,): the anchor less the prior mean, in prior scales
    gram: Array  # (d, d): the rewards' curvature


class GroupTerms(NamedTuple):
    """For the groups that share an error. Each has axes of its own; see `Anchor`."""

    member: Array  # (G, J): 1 or 0
    axes: Array  # (G, d, d)
    turn: Array  # (G, d, d): the rotation from θ's basis to those axes
    seen_axes: Array  # (J, r, d): each expert's projection of the axes of their group
    shared: Array  # (G, d): the shared error at the anchor, in prior scales
    seen_shared: Array  # (J, r): each expert's projection of it

    def project(self, errors: Array) -> Array:
        """(J, r): each expert's projection of their group's row of `errors` (G, d)."""
        return apply(self.seen_axes, to_members(self.member, errors))

    def gather(self, projected: Array, power: int = 1) -> Array:
        """(G, d): the transpose of `project`, for gradients; with power 2, for curvatures."""
        axes = self.seen_axes if power == 1 else self.seen_axes**power
        return sum_by_group(self.member, apply_transposed(axes, projected))


class Common(NamedTuple):
    """What the experts have in common."""

    theta: Array  # (d,)
    shared: Array  # (G, d): the groups' standardised errors
    seen: Array  # (J, r): each expert's projection of θ plus their group's error
    log_volume: Array


@pytree
class HierarchicalFrame(NonCentredFrame):
    """z holds the parameters, then θ, then each expert's error, then each group's."""

    observation: Surrogate
    offset: Array
    width: Array
    anchor: Array  # (d,): a point near θ's posterior mean
    noise_sd: Array  # at which the rewards' terms were taken
    rotation: Array  # (d, d): the eigenvectors of the data's precision, relative to the prior's
    basis: Array  # (d, d): the same as directions of θ, each of prior sd 1
    # All below are taken at the anchor and along the basis.
    prior_gap: Array  # (2, d): the anchor less the prior mean, and the common mean's direction
    reward_terms: Array  # (2, d): the rewards' gradient and curvature
    seen_anchor: Array  # (J, r): each expert's projection of the anchor
    seen_basis: Array  # (J, r, d): and of the basis
    scaling: PriorScaleTerms | None  # None where the prior's scale is fixed
    crowds: GroupTerms | None
    log_volume: Array
    fingerprint: Array
    jumps: Jumps = static()

    @classmethod
    def fit(cls, evidence: Statistics, previous: "HierarchicalFrame | None") -> "HierarchicalFrame":
        model, root = evidence.model, dense(evidence.model.prior_root)
        if previous is None:
            surrogate, start, near = fit_surrogate(evidence), None, None
        else:
            surrogate, start, near = previous.observation, previous.offset, previous.anchor
        anchor, offset, width = find_anchor(evidence, surrogate, start, near)
        parameters = running.constrain(model, offset)[0]

        data_precision = anchor.reward_precision + anchor.choice_precision
        rotation = eigen(product(root.T, product(data_precision, root)))[1]
        basis = product(root, rotation)
        gaps = jnp.stack([anchor.theta - model.prior_mean, jnp.ones_like(anchor.theta)])
        prior_gap = apply_transposed(rotation, apply(model.prior_whitener, gaps))
        weighted_basis, scaling, groups = product(anchor.reward_precision, basis), None, None
        if "prior_scale" in model.inferred or (model.prior and model.prior.sites):
            gap = (prior_gap[0] - parameters.prior_mean * prior_gap[1]) / parameters.prior_scale
            scaling = PriorScaleTerms(gap, product(basis.T, weighted_basis))
        if model.num_groups:
            member, shared = model.membership, anchor.shared_error / parameters.prior_scale
            axes = product(surrogate.projection, to_members(member, product(root, anchor.axes)))
            turn = product(transpose(anchor.axes), rotation)
            seen_shared = apply(axes, to_members(member, shared))
            groups = GroupTerms(member, anchor.axes, turn, axes, shared, seen_shared)
        gradient = apply_transposed(basis, anchor.reward_gradient)
        return cls(
            observation=surrogate,
            offset=offset,
            width=width,
            anchor=anchor.theta,
            noise_sd=anchor.noise_sd,
            rotation=rotation,
            basis=basis,
            prior_gap=prior_gap,
            reward_terms=jnp.stack([gradient, (basis * weighted_basis).sum(0).clip(0)]),
            seen_anchor=apply(surrogate.projection, anchor.theta),
            seen_basis=product(surrogate.projection, basis),
            scaling=scaling,
            crowds=groups,
            log_volume=jnp.log(diagonal(root)).sum(),
            fingerprint=evidence.fingerprint(),
            jumps=jumps_of(model),
        )

    @property
    def size(self) -> int:
        groups = 0 if self.crowds is None else len(self.crowds.member)
        return self.offset.size + self.anchor.size * (1 + len(self.seen_anchor) + groups)

    def place(self, z: Array, parameters: Parameters, evidence: Statistics) -> tuple[Point, Array]:
        noise, count = Point.split(z, self.anchor.size), len(self.seen_anchor)
        common = self.place_common(noise.theta, noise.error[count:], parameters, evidence)
        own, volumes = self.place_own(noise.error[:count], common, parameters, evidence)
        point = Point(common.theta, jnp.concatenate([own, common.shared]))
        return point, common.log_volume + volumes.sum()

    def place_common(
        self, z: Array, shared: Array, parameters: Parameters, evidence: Statistics
    ) -> Common:
        """θ and the groups' errors, at their entries of z: (d,) and (G, d)."""
        surrogate, groups = self.observation, self.crowds
        beta, _, gain = surrogate.without_errors(evidence, parameters)
        reward_gradient, reward_curvature = self.reward_terms[0], self.reward_terms[1]
        prior_precision = parameters.prior_scale**-2
        reward_weight = (self.noise_sd / parameters.noise_sd) ** 2

        any_direct = not all(cohort.pooled for cohort in evidence.model.experts)

        def seen(shift: Array, errors: Any = 0.0) -> Array:
            """(J, r): each expert's projection of a shift in θ, and of their group's `errors`."""
            if groups is None:
                return apply(self.seen_basis, shift)
            of_groups = groups.project(apply(groups.turn, shift) + errors)
            alone = 1 - groups.member.sum(0)[:, None]
            return of_groups + alone * apply(self.seen_basis, shift) if any_direct else of_groups

        # (8) θ's precision. A group's choices act through its shared error, and others directly.
        direct_gain = gain if groups is None else gain * (1 - groups.member.sum(0))[:, None]
        precision = prior_precision + reward_weight * reward_curvature
        if any_direct:
            precision += apply_transposed(self.seen_basis**2, direct_gain * beta).sum(0)
        if groups is not None:
            shared_sd = (parameters.bias * parameters.prior_scale)[:, None]
            group_curvature = groups.gather(gain * beta, power=2)
            shared_precision = 1 + shared_sd**2 * group_curvature
            precision += apply_transposed(groups.turn**2, group_curvature / shared_precision).sum(0)

        # (9) θ's mean is one Newton step from a guess. The step errs in proportion to its length,
        # so the guess shrinks with the prior's scale wherever the rewards do not hold θ in place.
        gap = self.prior_gap[0] - parameters.prior_mean * self.prior_gap[1]
        guess, residual = jnp.zeros_like(gap), surrogate.value - beta * self.seen_anchor
        if self.scaling is not None:
            free_share = 1 - reward_weight * reward_curvature / precision
            guess = free_share * (parameters.prior_scale * self.scaling.gap - gap)
            reward_gradient -= apply(self.scaling.gram, guess)
            residual -= beta * seen(guess)
        gradient = reward_weight * reward_gradient - prior_precision * (gap + guess)
        if any_direct:
            gradient += apply_transposed(self.seen_basis, direct_gain * residual).sum(0)
        if groups is not None:
            shared_guess = parameters.prior_scale * groups.shared
            residual -= beta * parameters.prior_scale * groups.seen_shared
            group_gradient = groups.gather(gain * residual) + group_curvature * shared_guess
            gradient += apply_transposed(groups.turn, group_gradient / shared_precision).sum(0)

        # (10) θ. Rotating z keeps its meaning when new data swap the eigenvectors' order or sign.
        step = gradient / precision
        step += apply_transposed(self.rotation, z) * lax.rsqrt(precision)
        log_volume = self.log_volume - 0.5 * jnp.log(precision).sum()

        # (11) The groups' errors, given θ.
        moved: Any = 0.0
        if groups is not None:
            group_gradient -= group_curvature * apply(groups.turn, step)
            along_axes = shared_sd * group_gradient / shared_precision
            along_axes += apply_transposed(groups.axes, shared) * lax.rsqrt(shared_precision)
            shared, moved = apply(groups.axes, along_axes), shared_sd * along_axes
            log_volume -= 0.5 * jnp.log(shared_precision).sum()
        theta = self.anchor + apply(self.basis, guess + step)
        return Common(theta, shared, self.seen_anchor + seen(guess + step, moved), log_volume)

    def place_own(
        self, z: Array, common: Common, parameters: Parameters, evidence: Statistics
    ) -> tuple[Array, Array]:
        """(12) The experts' errors at their entries of z, (J, d), and each one's log Jacobian."""
        surrogate = self.observation
        beta, precision, gain = surrogate.without_errors(evidence, parameters)
        residual, sd = surrogate.value - beta * common.seen, lax.rsqrt(precision)
        mean = evidence.error_scale(parameters)[:, None] * gain * residual
        if sd.shape == z.shape:  # The basis is whole, so z is taken along it.
            own = apply(surrogate.basis, mean + sd * z)
        else:
            own = z + apply(surrogate.basis, mean + (sd - 1) * apply_transposed(surrogate.basis, z))
        return own, -0.5 * jnp.log(precision).sum(-1)
