"""The frame for independent arms, whose cost is linear in their number.

It is the idea of `hierarchical_frame.py`, with no matrix. An expert's choices are replaced by a
noisy observation of each arm's logit β ϑ. The softmax ignores a level that is added to all the
logits, so each observation includes an unknown level for its expert. Given those levels and the
parameters, the arms are independent Gaussians.

The levels are no part of the model. They are extra entries of z, and the density includes a
normalised Gaussian for them, so that integrating them out leaves the posterior as it is. The
numbers in the comments are equations of docs/frames.md.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.noncentred import (
    NonCentredFrame,
    cautious_error_scale,
    find_offset,
    jumps_of,
    sum_by_group,
    surrogate_beta,
    to_members,
)
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import Concave, find_mode
from ppl_its.inference.target import Jumps
from ppl_its.model.parameters import Parameters
from ppl_its.runtime.linalg import (
    apply,
    covariance_root,
    diagonal,
    product,
    pytree,
    solve,
    static,
)


class LogitSurrogate(NamedTuple):
    """Each expert's logits, less a level, are observed as `value`."""

    value: Array  # (J, K)
    precision: Array  # (J, K), for each decision of the log


class RewardExpansion(NamedTuple):
    """The rewards' log-likelihood to second order, at the mode that they and the prior give."""

    theta: Array  # (K,)
    slope: Array
    curvature: Array
    noise_sd: Array  # at which those were taken


@pytree
class ArmwiseFrame(NonCentredFrame):
    """z holds the parameters, each expert's level, θ, each expert's error, then each group's."""

    logits: LogitSurrogate
    offset: Array
    width: Array
    parabola: RewardExpansion
    fingerprint: Array
    num_groups: int = static()
    jumps: Jumps = static()

    @classmethod
    def fit(cls, evidence: Statistics, previous: "ArmwiseFrame | None") -> "ArmwiseFrame":
        model, zeros = evidence.model, jnp.zeros(evidence.dim)
        if previous is None:
            logits, start, near = _fit_logits(evidence), None, None
        else:
            logits, start, near = previous.logits, previous.offset, previous.parabola.theta

        def locate(parameters: Parameters, near: Array) -> tuple[RewardExpansion, Array]:
            rewards = fit_parabola(evidence, parameters, near)
            over_prior = (
                rewards.curvature * (parameters.prior_scale * model.prior_root.entries) ** 2
            )
            return rewards, (over_prior / (1 + over_prior)).sum()

        blank = RewardExpansion(zeros, zeros, zeros, jnp.zeros(()))
        rewards, offset, width = find_offset(evidence, start, near, locate, blank)
        fingerprint = evidence.fingerprint()
        return cls(logits, offset, width, rewards, fingerprint, model.num_groups, jumps_of(model))

    @property
    def size(self) -> int:
        experts, arms = self.logits.value.shape
        return self.offset.size + experts + arms * (1 + experts + self.num_groups)

    def place(self, z: Array, parameters: Parameters, evidence: Statistics) -> tuple[Point, Array]:
        model, rewards, count = evidence.model, self.parabola, len(self.logits.value)
        noise, member = Point.split(z[count:], model.dim), model.membership
        by_group, by_member = partial(sum_by_group, member), partial(to_members, member)
        prior_sd = parameters.prior_scale * model.prior_root.entries
        error_sd = evidence.error_scale(parameters)[:, None] * model.belief_root.entries
        shared_sd = parameters.bias[:, None] * prior_sd[None, :]
        beta = surrogate_beta(evidence, parameters)
        logit_precision = self.logits.precision * evidence.choices.totals().sum(-1, keepdims=True)
        residual = self.logits.value - beta * (rewards.theta - rewards.theta.mean())[None, :]

        # (14) Integrate out each expert's error, and then each group's.
        error_precision = 1 + logit_precision * (beta * error_sd) ** 2
        marginal_precision = logit_precision / error_precision
        gain = beta * marginal_precision
        shared_precision = 1 + shared_sd**2 * by_group(gain * beta)
        shared_gain = gain * by_member(shared_sd**2 / shared_precision)
        theta_gain = gain / (1 + by_member(shared_precision - 1))

        # (15) θ's precision, and its gradient at the anchor where the levels are 0.
        reward_weight = (rewards.noise_sd / parameters.noise_sd) ** 2
        precision = prior_sd**-2 + reward_weight * rewards.curvature + (theta_gain * beta).sum(0)
        gap = rewards.theta - model.prior_mean - parameters.prior_mean
        gradient = reward_weight * rewards.slope - gap / prior_sd**2
        gradient += (theta_gain * residual).sum(0)

        # (16) Integrating θ out leaves a Gaussian in the levels. One with no choices is N(0, 1).
        no_choices = 1.0 * (logit_precision.sum(-1) == 0)
        uncoupled = marginal_precision.sum(-1) * (1 + 1e-12) + no_choices
        coupling = product(member.T, member) * product(shared_gain, gain.T)
        coupling += product(theta_gain / precision[None, :], theta_gain.T)
        root = covariance_root(jnp.diag(uncoupled) - coupling)
        explained = shared_gain * by_member(by_group(gain * residual))
        explained += theta_gain * (gradient / precision)[None, :]
        level_gradient = (explained - marginal_precision * residual).sum(-1)
        level = solve(root, level_gradient) + apply(root, z[:count])

        # (17) Draw the rest in the opposite order, each given those before.
        step = (gradient + (theta_gain * level[:, None]).sum(0)) / precision
        step += noise.theta * lax.rsqrt(precision)
        residual = residual + level[:, None] - beta * step[None, :]
        shared = shared_sd * by_group(gain * residual) / shared_precision
        shared += noise.error[count:] * lax.rsqrt(shared_precision)
        residual -= beta * by_member(shared_sd * shared)
        own = error_sd * gain * residual + noise.error[:count] * lax.rsqrt(error_precision)
        residual -= beta * error_sd * own

        # (18) The log Jacobian, and the levels' normalised density given the beliefs.
        precisions = jnp.concatenate([precision[None, :], error_precision, shared_precision])
        log_volume = jnp.log(diagonal(root)).sum() - 0.5 * jnp.log(precisions).sum()
        level_precision = logit_precision.sum(-1) + no_choices
        weighted_gap = (logit_precision * residual).sum(-1) + no_choices * level
        deviance = weighted_gap**2 / level_precision - jnp.log(level_precision / (2 * math.pi))
        point = Point(rewards.theta + step, jnp.concatenate([own, shared]))
        return point, log_volume - 0.5 * deviance.sum()


def fit_parabola(
    evidence: Statistics, parameters: Parameters, near: Array | None = None
) -> RewardExpansion:
    """Where the rewards are not Gaussian, the search for the mode starts `near`."""
    model, rewards = evidence.model, evidence.rewards
    mean = model.prior_mean + parameters.prior_mean
    prior_precision = (parameters.prior_scale * model.prior_root.entries) ** -2

    def log_density(theta: Array) -> Array:
        squares = (prior_precision * (theta - mean) ** 2).sum()
        return rewards.log_likelihood(theta, parameters) - 0.5 * squares

    def newton_step(theta: Array) -> tuple[Array, Array]:
        slope, curvature = rewards.expand_armwise(theta, parameters)
        gradient = slope - prior_precision * (theta - mean)
        return gradient, gradient / (prior_precision + curvature)

    if model.family.is_conjugate:
        theta = mean + newton_step(mean)[1]
    else:
        posterior = Concave(mean, log_density, newton_step)
        theta = find_mode(posterior, near, tolerance=1e-3, max_steps=50).point
    return RewardExpansion(theta, *rewards.expand_armwise(theta, parameters), parameters.noise_sd)


def _fit_logits(evidence: Statistics) -> LogitSurrogate:
    """(13) Fit each expert's logits to their own choices, so that they hold for a wrong one too."""
    model, choices, parameters = evidence.model, evidence.choices.as_softmax(), evidence.typical
    if not model.num_experts:
        return LogitSurrogate(*[jnp.zeros((0, evidence.dim))] * 2)
    beta = evidence.effective_beta(parameters)[:, None]
    error_sd = cautious_error_scale(evidence, parameters)[:, None] * model.belief_root.entries
    sd = beta * jnp.hypot(parameters.prior_scale * model.prior_root.entries[None, :], error_sd)
    mean, counts = beta * (model.prior_mean - model.prior_mean.mean())[None, :], choices.totals()

    def log_density(standard: Array) -> Array:
        return choices.log_likelihood(mean + sd * standard) - 0.5 * (standard**2).sum()

    def newton_step(standard: Array) -> tuple[Array, Array]:
        expected = choices.expected(mean + sd * standard)
        gradient = sd * (counts - expected) - standard
        # The Hessian is a diagonal less one outer product: Sherman and Morrison's formula.
        entries = 1 + sd**2 * expected
        direction = sd * expected / entries
        denominator = (expected / entries).sum(-1, keepdims=True).clip(1e-300)
        length = (direction * gradient).sum(-1, keepdims=True) / denominator
        return gradient, gradient / entries + direction * length

    posterior = Concave(jnp.zeros_like(mean), log_density, newton_step)
    value = mean + sd * find_mode(posterior, tolerance=1e-4).point
    shares = choices.expected(value) / counts.sum(-1, keepdims=True).clip(1e-300)
    return LogitSurrogate(value, shares)
