"""The frame for a posterior whose competence, noise or prior is inferred.

No fixed whitening fits: 1/λ makes a funnel, and the choices pin down β ϑ and so make a ridge. But
if each expert's choices are replaced by a Gaussian observation of β ϑ, then θ and the errors are
Gaussian given the `Parameters`. This frame standardises them by that Gaussian, at the parameters
in z itself. So it is non-centred where the data are weak, centred where they are strong, and when a
chain moves λ the beliefs and θ move with it. Fixed bases keep each evaluation free of any
factorisation.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl_its.inference.frames import as_point
from ppl_its.inference.mode import Point, find_mode
from ppl_its.inference.rewards import ClickRewards, GaussianRewards
from ppl_its.model.priors import Parameters
from ppl_its.runtime.linalg import (
    apply,
    apply_transposed,
    covariance_root,
    each,
    product,
    pytree,
    solve,
    static,
    transpose,
)


class Observation(NamedTuple):
    """The stand-in for each expert's choices: β `projection` ϑ is seen as `value`, in r entries."""

    basis: Array  # (J, d, r): orthonormal directions of the standardised error
    projection: Array  # (J, r, d)
    value: Array  # (J, r)
    precision: Array  # (J, r)

    def damping(self, beta: Array, error_scale: Array) -> Array:
        """(J, r): the precision of the error along each direction, given θ."""
        return 1 + self.precision * (beta * error_scale)[:, None] ** 2


class Scaling(NamedTuple):
    """What θ needs to follow an inferred prior scale. All is at the anchor and along the basis."""

    gap: Array  # (d,): the anchor less the prior mean, in prior scales
    gram: Array  # (d, d): the rewards' curvature, for a noise sd of 1


@pytree
class HierarchicalFrame:
    """z holds the unknown parameters, then θ, then each expert's error."""

    observation: Observation
    offset: Array  # (n,): where z = 0 lies among the standardised unknowns
    width: Array  # (n,)
    anchor: Array  # (d,): a point near θ's posterior mean
    rotation: Array  # (d, d): the eigenvectors of the data's precision, relative to the prior's
    basis: Array  # (d, d): the same as directions of θ, each of prior sd 1
    # All below are taken at the anchor and along the basis.
    prior_gap: Array  # (2, d): the anchor less the prior mean, and the common mean's direction
    reward_terms: Array  # (2, d): the rewards' slope and curvature, for a noise sd of 1
    seen_anchor: Array  # (J, r)
    seen_basis: Array  # (J, r, d)
    scaling: Scaling | None  # None where the prior's scale is fixed
    log_volume: Array
    fingerprint: Array
    trust_coordinates: tuple[int, ...] = static()

    @classmethod
    def fit(cls, evidence: Any, previous: "HierarchicalFrame | None") -> "HierarchicalFrame":
        names = [unknown.name for unknown in evidence.unknowns for _ in unknown.entries]
        seen = _observe(evidence) if previous is None else previous.observation
        offset, width = jnp.zeros(len(names)), jnp.ones(len(names))
        if "noise_sd" in names:
            at = jnp.arange(len(names)) == names.index("noise_sd")
            start = offset if previous is None else previous.offset
            centre, scale = _noise_guess(evidence, start, at)
            offset, width = jnp.where(at, centre, offset), jnp.where(at, scale, width)
        parameters = evidence.constrain(offset)[0]
        anchor, choice_precision = _anchor(evidence, seen, parameters, previous)

        slope, gram = evidence.rewards.expand(anchor)
        data = gram * _reward_weight(evidence, parameters) + choice_precision
        root = evidence.prior_root
        rotation = jnp.linalg.eigh(product(root.T, product(data, root)))[1]
        basis = product(root, rotation)
        gaps = jnp.stack([anchor - evidence.prior_mean, jnp.ones_like(anchor)])
        prior_gap = apply_transposed(rotation, apply(evidence.prior_whitener, gaps))
        bent, scaling = product(gram, basis), None
        if "prior_scale" in names:
            gap = (prior_gap[0] - parameters.prior_mean * prior_gap[1]) / parameters.prior_scale
            scaling = Scaling(gap, product(basis.T, bent))
        return cls(
            observation=seen,
            offset=offset,
            width=width,
            anchor=anchor,
            rotation=rotation,
            basis=basis,
            prior_gap=prior_gap,
            reward_terms=jnp.stack([apply_transposed(basis, slope), (basis * bent).sum(0).clip(0)]),
            seen_anchor=apply(seen.projection, anchor),
            seen_basis=product(seen.projection, basis),
            scaling=scaling,
            log_volume=jnp.log(jnp.diag(root)).sum() + jnp.log(width).sum(),
            fingerprint=evidence.fingerprint(),
            trust_coordinates=tuple(i for i, name in enumerate(names) if name == "lam"),
        )

    @property
    def size(self) -> int:
        return self.offset.size + self.anchor.size * (1 + len(self.seen_anchor))

    def unfold(self, z: Array, evidence: Any) -> tuple[Point, Parameters, Array]:
        """The point and parameters at z, and the parameters' log prior plus the log Jacobian."""
        count, seen = self.offset.size, self.observation
        parameters, log_prior = evidence.constrain(self.offset + self.width * z[:count])
        noise = as_point(z[count:], self.anchor.size)
        beta, scale = evidence.effective_beta(parameters), evidence.error_scale(parameters)
        damping = seen.damping(beta, scale)
        pull = beta[:, None] * seen.precision / damping
        surprise = seen.value - beta[:, None] * self.seen_anchor

        # θ, with the errors integrated out and its precision taken as diagonal in the basis.
        prior, weight = parameters.prior_scale**-2, _reward_weight(evidence, parameters)
        gap = self.prior_gap[0] - parameters.prior_mean * self.prior_gap[1]
        precision = prior + weight * self.reward_terms[1]
        precision += apply_transposed(self.seen_basis**2, pull * beta[:, None]).sum(0)
        shift, reward_slope, left = jnp.zeros_like(gap), self.reward_terms[0], surprise
        if self.scaling is not None:
            # The diagonal errs in proportion to the distance from where it is applied, and under a
            # small scale the anchor is many sds away. So first shrink what the rewards do not hold.
            loose = 1 - weight * self.reward_terms[1] / precision
            shift = loose * (parameters.prior_scale * self.scaling.gap - gap)
            reward_slope -= apply(self.scaling.gram, shift)
            left -= beta[:, None] * apply(self.seen_basis, shift)
        slope = weight * reward_slope + apply_transposed(self.seen_basis, pull * left).sum(0)
        shift += (slope - prior * (gap + shift)) / precision
        # Rotating z keeps its meaning when the eigenvectors swap order or sign with new data.
        shift += apply_transposed(self.rotation, noise.theta) * lax.rsqrt(precision)

        # Each error given θ.
        mean = scale[:, None] * pull * (surprise - beta[:, None] * apply(self.seen_basis, shift))
        squeeze = (lax.rsqrt(damping) - 1) * apply_transposed(seen.basis, noise.error)
        point = Point(
            self.anchor + apply(self.basis, shift), noise.error + apply(seen.basis, mean + squeeze)
        )
        log_volume = self.log_volume - 0.5 * (jnp.log(precision).sum() + jnp.log(damping).sum())
        return point, parameters, log_prior + log_volume

    def log_density(self, z: Array, evidence: Any) -> Array:
        point, parameters, rest = self.unfold(z, evidence)
        return evidence.log_joint(point, parameters) + rest

    def sample(self, z: Array, evidence: Any) -> dict[str, Array]:
        return evidence.sample(*self.unfold(z, evidence)[:2])


def _reward_weight(evidence: Any, parameters: Parameters) -> Array:
    return jnp.ones(()) if isinstance(evidence.rewards, ClickRewards) else parameters.noise_sd**-2


def _observe(evidence: Any) -> Observation:
    """Fit the stand-ins to the choices alone, so that they hold even if an expert is wrong."""
    parameters = evidence.typical_parameters()
    # Doubting every expert keeps one's choices from bending the stand-in for another's.
    scale = evidence.error_scale(parameters._replace(lam=jnp.minimum(parameters.lam, 1.0)))
    scale = jnp.where(evidence.follows_prior, scale, evidence.error_scale(parameters))
    nothing = [jnp.zeros_like(evidence.prior_mean), jnp.zeros_like(evidence.prior_root)]
    empty = GaussianRewards(nothing[0], nothing[1], nothing[0], jnp.zeros(()), jnp.zeros(()))
    conditional = replace(evidence, rewards=empty).conditional(parameters)
    conditional = replace(conditional, belief_root=scale[:, None, None] * evidence.belief_root)
    mode = find_mode(conditional, tolerance=1e-4).point
    weights = conditional.beta[:, None] * conditional.belief(mode)

    root, first = evidence.belief_root, evidence.dim - evidence.choices.max_rows
    steepness = product(transpose(root), product(evidence.choices.steepness(weights), root))
    values, vectors = each(jnp.linalg.eigh, steepness)
    # Rounding must not turn a direction that the choices cannot see into one that they can.
    values = jnp.where(values > 1e-13 * values[:, -1:], values, 0.0)
    basis = vectors[..., first:]
    projection = product(transpose(basis), evidence.belief_whitener)
    return Observation(basis, projection, apply(projection, weights), values[:, first:])


def _anchor(
    evidence: Any, seen: Observation, parameters: Parameters, previous: HierarchicalFrame | None
) -> tuple[Array, Array]:
    """θ's mode under the stand-ins, and the precision (d, d) that they add."""
    beta = evidence.effective_beta(parameters)
    pull = beta[:, None] * seen.precision / seen.damping(beta, evidence.error_scale(parameters))
    weighted = transpose(seen.projection * (pull * beta[:, None])[..., None])
    added = product(weighted, seen.projection).sum(0)
    base = evidence.conditional(parameters)
    surprise = seen.value - beta[:, None] * apply(seen.projection, base.centre.theta)
    root = covariance_root(base.precision + added)
    mean = base.centre.theta + solve(
        root, apply_transposed(seen.projection, pull * surprise).sum(0)
    )
    if base.clicks is None:
        return mean, added
    nobody = jnp.zeros((0, evidence.dim))
    choices = replace(
        base.choices, counts=nobody[:, None], available=None, features=None, owner=None
    )
    with_clicks = replace(
        base,
        centre=Point(mean, nobody),
        precision=base.precision + added,
        belief_root=base.belief_root[:0],
        beta=beta[:0],
        choices=choices,
    )
    start = None if previous is None else Point(previous.anchor, nobody)
    return find_mode(with_clicks, start, tolerance=1e-4).point.theta, added


def _noise_guess(evidence: Any, offset: Array, at: Array) -> tuple[Array, Array]:
    """Roughly the posterior mean and sd of the noise sd's standardised coordinate.

    With a million rewards that posterior is a thousand times narrower than its prior.
    """
    (unknown,) = (u for u in evidence.unknowns if u.name == "noise_sd")

    def refine(carry: tuple) -> tuple:
        old, _, _, count = carry
        parameters = evidence.constrain(jnp.where(at, old, offset))[0]
        fitted = evidence.conditional(parameters)
        used = (fitted.root * product(evidence.rewards.gram, fitted.root)).sum()
        freedom = (evidence.rewards.count - used / parameters.noise_sd**2).clip(1e-9)
        noise_sd = jnp.sqrt(evidence.rewards.residual_squares(fitted.centre.theta) / freedom)
        guess = unknown.standardise(noise_sd[None])[0]
        weight = 2 * freedom * unknown.spread[0] ** 2
        centre = jnp.where(jnp.isfinite(guess), guess * weight / (1 + weight), old)
        width = lax.rsqrt(1 + weight)
        return centre, width, jnp.abs(centre - old) / width, count + 1

    start = ((offset * at).sum(), jnp.ones(()), jnp.array(jnp.inf), 0)
    return lax.while_loop(lambda carry: (carry[2] > 0.5) & (carry[3] < 20), refine, start)[:2]
