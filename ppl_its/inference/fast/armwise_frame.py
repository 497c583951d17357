"""The frame for independent arms, whose cost is linear in their number.

It is the idea of `hierarchical.py`, with no matrix. An expert's choices are stood in for by a noisy
observation of each arm's logit β ϑ. The softmax ignores a level that is added to all the logits, so
each observation includes an unknown level for its expert. Given those levels and the parameters,
the arms are independent Gaussians.

The levels are no part of the model. They are extra entries of z, and the density includes a
normalised Gaussian for them, so that integrating them out leaves the posterior as it is.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl_its.inference.fast.mode_frame import as_point
from ppl_its.inference.fast.newton import Point, find_mode
from ppl_its.inference.fast.noncentred import Unfolding, find_offset, jumps_of, keenness
from ppl_its.inference.target import Jumps
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import apply, covariance_root, product, pytree, solve, static

if TYPE_CHECKING:
    from ppl_its.inference.fast.evidence import Evidence


class Logits(NamedTuple):
    """Each expert's logits, less a level, are seen as `value`."""

    value: Array  # (J, K)
    precision: Array  # (J, K), for each decision of the log


class Parabola(NamedTuple):
    """The rewards' log-likelihood, at the mode that they and the prior give."""

    theta: Array  # (K,)
    slope: Array
    curvature: Array
    noise_sd: Array  # at which those were taken


@pytree
class ArmwiseFrame(Unfolding):
    """z holds the parameters, each expert's level, θ, each expert's error, then each group's."""

    logits: Logits
    offset: Array
    width: Array
    parabola: Parabola
    fingerprint: Array
    num_groups: int = static()
    jumps: Jumps = static()

    @classmethod
    def fit(cls, evidence: "Evidence", previous: "ArmwiseFrame | None") -> "ArmwiseFrame":
        return fused(cls._fit, evidence.is_light)(evidence, previous)

    @classmethod
    def _fit(cls, evidence: "Evidence", previous: "ArmwiseFrame | None") -> "ArmwiseFrame":
        model, zeros = evidence.model, jnp.zeros(evidence.dim)
        if previous is None:
            logits, start, near = observe(evidence), jnp.zeros(len(model.places())), None
        else:
            logits, start, near = previous.logits, previous.offset, previous.parabola.theta

        def locate(parameters: Parameters, near: Array) -> tuple[Parabola, Array]:
            parabola = fit_parabola(evidence, parameters, near)
            data = parabola.curvature * (parameters.prior_scale * model.prior_root.entries) ** 2
            return parabola, (data / (1 + data)).sum()

        blank = Parabola(zeros, zeros, zeros, jnp.zeros(()))
        parabola, offset, width = find_offset(evidence, start, near, locate, blank)
        fingerprint = evidence.fingerprint()
        return cls(logits, offset, width, parabola, fingerprint, model.num_groups, jumps_of(model))

    @property
    def size(self) -> int:
        experts, arms = self.logits.value.shape
        return self.offset.size + experts + arms * (1 + experts + self.num_groups)

    def place(self, z: Array, parameters: Parameters, evidence: "Evidence") -> tuple[Point, Array]:
        model, anchor, count = evidence.model, self.parabola.theta, len(self.logits.value)
        noise = as_point(z[count:], len(anchor))
        own, shared = noise.error[:count], noise.error[count:]
        prior_sd = parameters.prior_scale * model.prior_root.entries
        error_sd = evidence.error_scale(parameters)[:, None] * model.belief_root.entries
        shared_sd = parameters.bias[:, None] * prior_sd[None, :]
        beta, member = keenness(evidence, parameters), 1.0 * (model.loading > 0)
        seen = self.logits.precision * evidence.choices.totals().sum(-1, keepdims=True)
        surprise = self.logits.value - beta * (anchor - anchor.mean())[None, :]

        def total(each: Array) -> Array:
            return (member[:, :, None] * each[None]).sum(1)

        def spread(groups: Array) -> Array:
            return (member[:, :, None] * groups[:, None]).sum(0)

        # Integrate out each expert's error, then each group's, then θ. `damping` and `doubt` are
        # the precisions of those errors, and `pull` turns a surprise into a slope in the belief.
        damping = 1 + seen * (beta * error_sd) ** 2
        blurred = seen / damping
        pull = beta * blurred
        doubt = 1 + shared_sd**2 * total(pull * beta)
        absorbed = pull * spread(shared_sd**2 / doubt)
        reach = pull / (1 + spread(doubt - 1))
        weight = (self.parabola.noise_sd / parameters.noise_sd) ** 2
        precision = prior_sd**-2 + weight * self.parabola.curvature + (reach * beta).sum(0)
        gap = anchor - model.prior_mean - parameters.prior_mean
        slope = weight * self.parabola.slope - gap / prior_sd**2 + (reach * surprise).sum(0)

        # What is left is a Gaussian in the levels. One of an expert with no choices is N(0, 1).
        idle, firm = 1.0 * (seen.sum(-1) == 0), seen.sum(-1)
        coupling = product(member.T, member) * product(absorbed, pull.T)
        coupling += product(reach / precision[None, :], reach.T)
        root = covariance_root(jnp.diag(blurred.sum(-1) * (1 + 1e-12) + idle) - coupling)
        push = absorbed * spread(total(pull * surprise)) + reach * (slope / precision)[None, :]
        level = solve(root, (push - blurred * surprise).sum(-1)) + apply(root, z[:count])

        # Now draw them in the opposite order, each given those before.
        step = (slope + (reach * level[:, None]).sum(0)) / precision
        step += noise.theta * lax.rsqrt(precision)
        left = surprise + level[:, None] - beta * step[None, :]
        shared = shared_sd * total(pull * left) / doubt + shared * lax.rsqrt(doubt)
        left -= beta * spread(shared_sd * shared)
        own = error_sd * pull * left + own * lax.rsqrt(damping)
        miss = (seen * (left - beta * error_sd * own)).sum(-1) + idle * level
        levels = miss**2 / (firm + idle) - jnp.log((firm + idle) / (2 * math.pi))
        squeezed = jnp.concatenate([precision[None, :], damping, doubt])
        log_volume = jnp.log((root * jnp.eye(count)).sum(-1)).sum() - 0.5 * jnp.log(squeezed).sum()
        point = Point(anchor + step, jnp.concatenate([own, shared]))
        return point, log_volume - 0.5 * levels.sum()


class _Concave(NamedTuple):
    """A density for `find_mode`, from its slope and from a function that divides by its bend."""

    centre: Point
    log_density: Callable[[Point], Array]
    expand: Callable[[Point], tuple[Point, "_Bend"]]


class _Bend(NamedTuple):
    solve: Callable[[Point], Point]


def fit_parabola(
    evidence: "Evidence", parameters: Parameters, near: Array | None = None
) -> Parabola:
    """Where the rewards are not Gaussian, the search for the mode starts `near`."""
    model, rewards = evidence.model, evidence.rewards
    mean = model.prior_mean + parameters.prior_mean
    prior, nobody = (parameters.prior_scale * model.prior_root.entries) ** -2, jnp.zeros(0)

    def log_density(x: Point) -> Array:
        squares = (prior * (x.theta - mean) ** 2).sum()
        return rewards.log_likelihood(x.theta, parameters) - 0.5 * squares

    def expand(x: Point) -> tuple[Point, _Bend]:
        slope, curvature = rewards.expand_armwise(x.theta, parameters)
        gradient = Point(slope - prior * (x.theta - mean), nobody)
        return gradient, _Bend(lambda g: Point(g.theta / (prior + curvature), nobody))

    if model.family.is_conjugate:
        gradient, bend = expand(Point(mean, nobody))
        theta = mean + bend.solve(gradient).theta
    else:
        start = Point(mean if near is None else near, nobody)
        found = find_mode(_Concave(start, log_density, expand), tolerance=1e-3, max_steps=50)
        theta = found.point.theta
    slope, curvature = rewards.expand_armwise(theta, parameters)
    return Parabola(theta, slope, curvature, parameters.noise_sd)


def observe(evidence: "Evidence") -> Logits:
    """Fit each expert's logits to their own choices, so that they hold for a wrong one too."""
    model, choices, parameters = evidence.model, evidence.choices.as_softmax(), evidence.typical
    if not model.num_experts:
        return Logits(*[jnp.zeros((0, evidence.dim))] * 2)
    beta, nothing = evidence.effective_beta(parameters)[:, None], jnp.zeros(0)
    error_sd = evidence.doubting_scale(parameters)[:, None] * model.belief_root.entries
    sd = beta * jnp.hypot(parameters.prior_scale * model.prior_root.entries[None, :], error_sd)
    mean, counts = beta * (model.prior_mean - model.prior_mean.mean())[None, :], choices.totals()

    def log_density(x: Point) -> Array:
        return choices.log_likelihood(mean + sd * x.error) - 0.5 * (x.error**2).sum()

    def expand(x: Point) -> tuple[Point, _Bend]:
        expected = choices.expected(mean + sd * x.error)
        bend = 1 + sd**2 * expected

        def divide(gradient: Point) -> Point:  # by a diagonal less one outer product
            along = sd * expected / bend
            rest = (expected / bend).sum(-1, keepdims=True).clip(1e-300)
            share = (along * gradient.error).sum(-1, keepdims=True) / rest
            return Point(nothing, gradient.error / bend + along * share)

        return Point(nothing, sd * (counts - expected) - x.error), _Bend(divide)

    start = Point(nothing, jnp.zeros_like(mean))
    value = mean + sd * find_mode(_Concave(start, log_density, expand), tolerance=1e-4).point.error
    return Logits(value, choices.expected(value) / counts.sum(-1, keepdims=True).clip(1e-300))
