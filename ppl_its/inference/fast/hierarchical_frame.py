"""The frame for a posterior with inferred parameters, or with parts beyond the paper's.

No fixed whitening fits such a posterior. A small 1/λ squeezes the belief onto θ, which makes a
funnel, and the choices fix the product β ϑ, which makes a ridge. But with the Gaussian stand-ins of
`standins.py` for the choices, and Gaussians for the other parts, θ and the errors are Gaussian
given the parameters. This frame standardises them by that Gaussian, at the parameters in z itself.
So when a chain moves λ, the beliefs and θ move with it.

The Gaussian's precision is taken as diagonal in bases that are found once, at the anchor, so that
an evaluation needs no factorisation.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl_its.inference.fast.gaussian_surrogate import Observation, find_anchor, observe
from ppl_its.inference.fast.mode_frame import as_point
from ppl_its.inference.fast.newton import Point
from ppl_its.inference.fast.noncentred import Unfolding, jumps_of
from ppl_its.inference.target import Jumps
from ppl_its.model import running
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.diagonal import dense
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import (
    apply,
    apply_transposed,
    eigen,
    product,
    pytree,
    static,
    transpose,
)

if TYPE_CHECKING:
    from ppl_its.inference.fast.evidence import Evidence


class Scaling(NamedTuple):
    """What θ needs to follow an inferred prior scale. All is at the anchor and along the basis."""

    gap: Array  # (d,): the anchor less the prior mean, in prior scales
    gram: Array  # (d, d): the rewards' curvature


class Crowds(NamedTuple):
    """The groups that share an error. Each has axes of its own; see `Anchor`."""

    member: Array  # (G, J): 1 or 0
    axes: Array  # (G, d, d)
    turn: Array  # (G, d, d): from θ's basis to those axes
    seen_axes: Array  # (J, r, d): each expert's projection of the axes of their group
    shared: Array  # (G, d): the shared error at the anchor, in prior scales
    seen_shared: Array  # (J, r): what each expert's stand-in sees of it

    def total(self, each: Array) -> Array:
        """(G, d): the sum of (J, d) over each group's members."""
        return (self.member[:, :, None] * each[None]).sum(1)

    def seen(self, shift: Array) -> Array:
        """(J, r): what each expert's stand-in sees of their group's row of `shift` (G, d)."""
        return apply(self.seen_axes, (self.member[:, :, None] * shift[:, None, :]).sum(0))


@pytree
class HierarchicalFrame(Unfolding):
    """z holds the parameters, then θ, then each expert's error, then each group's."""

    observation: Observation
    offset: Array
    width: Array
    anchor: Array  # (d,): a point near θ's posterior mean
    noise_sd: Array  # at which the rewards' terms were taken
    rotation: Array  # (d, d): the eigenvectors of the data's precision, relative to the prior's
    basis: Array  # (d, d): the same as directions of θ, each of prior sd 1
    # All below are taken at the anchor and along the basis.
    prior_gap: Array  # (2, d): the anchor less the prior mean, and the common mean's direction
    reward_terms: Array  # (2, d): the rewards' slope and curvature
    seen_anchor: Array  # (J, r)
    seen_basis: Array  # (J, r, d)
    scaling: Scaling | None  # None where the prior's scale is fixed
    crowds: Crowds | None
    log_volume: Array
    fingerprint: Array
    jumps: Jumps = static()

    @classmethod
    def fit(cls, evidence: "Evidence", previous: "HierarchicalFrame | None") -> "HierarchicalFrame":
        return fused(cls._fit, evidence.is_small and previous is not None)(evidence, previous)

    @classmethod
    def _fit(
        cls, evidence: "Evidence", previous: "HierarchicalFrame | None"
    ) -> "HierarchicalFrame":
        model, root = evidence.model, dense(evidence.model.prior_root)
        if previous is None:
            seen, start, near = observe(evidence), jnp.zeros(len(model.places())), None
        else:
            seen, start, near = previous.observation, previous.offset, previous.anchor
        anchor, offset, width = find_anchor(evidence, seen, start, near)
        parameters = running.constrain(model, offset)[0]

        data = anchor.gram + anchor.choice_precision
        rotation = eigen(product(root.T, product(data, root)))[1]
        basis = product(root, rotation)
        gaps = jnp.stack([anchor.theta - model.prior_mean, jnp.ones_like(anchor.theta)])
        prior_gap = apply_transposed(rotation, apply(model.prior_whitener, gaps))
        bent, scaling, crowds = product(anchor.gram, basis), None, None
        if "prior_scale" in model.inferred or (model.prior and model.prior.sites):
            gap = (prior_gap[0] - parameters.prior_mean * prior_gap[1]) / parameters.prior_scale
            scaling = Scaling(gap, product(basis.T, bent))
        if model.num_groups:
            member = 1.0 * (model.loading > 0)
            own_axes = (member[:, :, None, None] * product(root, anchor.axes)[:, None]).sum(0)
            crowds = Crowds(
                member,
                anchor.axes,
                product(transpose(anchor.axes), rotation),
                product(seen.projection, own_axes),
                anchor.shared / parameters.prior_scale,
                seen.value,
            )
            crowds = crowds._replace(seen_shared=crowds.seen(crowds.shared))
        slope = apply_transposed(basis, anchor.slope)
        return cls(
            observation=seen,
            offset=offset,
            width=width,
            anchor=anchor.theta,
            noise_sd=anchor.noise_sd,
            rotation=rotation,
            basis=basis,
            prior_gap=prior_gap,
            reward_terms=jnp.stack([slope, (basis * bent).sum(0).clip(0)]),
            seen_anchor=apply(seen.projection, anchor.theta),
            seen_basis=product(seen.projection, basis),
            scaling=scaling,
            crowds=crowds,
            log_volume=jnp.log((root * jnp.eye(len(root))).sum(-1)).sum(),
            fingerprint=evidence.fingerprint(),
            jumps=jumps_of(model),
        )

    @property
    def size(self) -> int:
        groups = 0 if self.crowds is None else len(self.crowds.member)
        return self.offset.size + self.anchor.size * (1 + len(self.seen_anchor) + groups)

    def place(self, z: Array, parameters: Parameters, evidence: "Evidence") -> tuple[Point, Array]:
        """θ is drawn first, then the groups' errors given θ, then the experts' given both."""
        noise, seen, crowds = as_point(z, self.anchor.size), self.observation, self.crowds
        beta, damping, pull = seen.weights(evidence, parameters)
        surprise = seen.value - beta * self.seen_anchor

        # θ's precision along the basis: the prior's, the rewards', and that of the choices.
        prior, weight = parameters.prior_scale**-2, (self.noise_sd / parameters.noise_sd) ** 2
        # A group's choices reach θ through its shared error. Any other expert's reach it directly.
        direct = pull if crowds is None else pull * (1 - crowds.member.sum(0))[:, None]
        any_direct = not all(cohort.pooled for cohort in evidence.model.experts)
        precision = prior + weight * self.reward_terms[1]
        if any_direct:
            precision += apply_transposed(self.seen_basis**2, direct * beta).sum(0)
        if crowds is not None:
            size = (parameters.bias * parameters.prior_scale)[:, None]
            sharpness = crowds.total(apply_transposed(crowds.seen_axes**2, pull * beta))
            doubt = 1 + size**2 * sharpness  # the precision of the shared error, given θ
            precision += apply_transposed(crowds.turn**2, sharpness / doubt).sum(0)

        # θ's mean is one Newton step from a first guess. The step errs in proportion to its length,
        # so the guess shrinks with the prior's scale wherever the rewards do not hold θ in place.
        gap = self.prior_gap[0] - parameters.prior_mean * self.prior_gap[1]
        guess, reward_slope, left = jnp.zeros_like(gap), self.reward_terms[0], surprise
        if self.scaling is not None:
            loose = 1 - weight * self.reward_terms[1] / precision
            guess = loose * (parameters.prior_scale * self.scaling.gap - gap)
            reward_slope -= apply(self.scaling.gram, guess)
            left -= beta * apply(self.seen_basis, guess)
        slope = weight * reward_slope - prior * (gap + guess)
        if any_direct:
            slope += apply_transposed(self.seen_basis, direct * left).sum(0)
        if crowds is not None:
            likely = parameters.prior_scale * crowds.shared
            left -= beta * parameters.prior_scale * crowds.seen_shared
            push = (
                crowds.total(apply_transposed(crowds.seen_axes, pull * left)) + sharpness * likely
            )
            slope += apply_transposed(crowds.turn, push / doubt).sum(0)
        # Rotating z keeps its meaning when the eigenvectors swap order or sign with new data.
        step = slope / precision + apply_transposed(self.rotation, noise.theta) * lax.rsqrt(
            precision
        )
        left = surprise - beta * apply(self.seen_basis, guess + step)
        log_volume = self.log_volume - 0.5 * (jnp.log(precision).sum() + jnp.log(damping).sum())

        own, shared = noise.error[: len(left)], noise.error[len(left) :]
        if crowds is not None:
            along = size * (push - sharpness * apply(crowds.turn, step)) / doubt
            along += apply_transposed(crowds.axes, shared) * lax.rsqrt(doubt)
            shared, left = apply(crowds.axes, along), left - beta * crowds.seen(size * along)
            log_volume -= 0.5 * jnp.log(doubt).sum()

        mean = evidence.error_scale(parameters)[:, None] * pull * left
        squeeze = (lax.rsqrt(damping) - 1) * apply_transposed(seen.basis, own)
        errors = jnp.concatenate([own + apply(seen.basis, mean + squeeze), shared])
        return Point(self.anchor + apply(self.basis, guess + step), errors), log_volume
