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
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_its.inference.fast.conditional import Point
from ppl_its.inference.fast.noncentred import (
    EarlierFit,
    Freedom,
    Learned,
    Logit,
    NonCentredFrame,
    cautious_error_scale,
    find_offset,
    jumps_of,
    sum_by_group,
    to_members,
)
from ppl_its.inference.fast.scales import Scatter
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import Concave, find_mode
from ppl_its.inference.target import Jumps
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.linalg import apply, covariance_root, diagonal, product, solve
from ppl_its.runtime.pytrees import pytree, static


class LogitSurrogate(NamedTuple):
    """Each expert's logits, less a level, are observed as `value`."""

    value: Float[Array, "J K"]
    shares: Float[Array, "J K"]  # of their choices, under those logits
    at_random: Float[Array, "J K"]  # the shares of one who always lapses
    learned: Learned | None = None  # None if nobody learns

    def observed(self, evidence: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """(13) The logits of the choices that were no lapses, and their precision."""
        count = evidence.choices.totals().sum(-1, keepdims=True)
        if not evidence.model.has_lapses:
            return self.value, count * self.shares
        lapse = parameters.lapse[:, None]
        shares = self.shares.clip(1e-30)
        # What lapses leave of an arm's share is known only to within its sampling error.
        sharpness = jnp.sqrt(1 + count * shares)
        left = jax.nn.squareplus(sharpness * (1 - lapse * self.at_random / shares).clip(-1e3))
        left /= jax.nn.squareplus(sharpness)
        weight = (1 - lapse) * left / (shares * left).sum(-1, keepdims=True)
        return self.value + jnp.log(left), count * self.shares * weight**2


class RewardExpansion(NamedTuple):
    """The rewards' log-likelihood to second order, at the mode that they and the prior give."""

    theta: Float[Array, " K"]
    slope: Float[Array, " K"]
    curvature: Float[Array, " K"]
    noise_sd: Float[Array, "*K"]  # at which those were taken


class _Observed(NamedTuple):
    """(13) The choices as noisy observations of the logits, at one value of the parameters."""

    member: Float[AnyArray, "G J"]  # 1 or 0
    prior_sd: Float[Array, " K"]
    spread: Float[Array, "J K"]  # the sd of an expert's error, in logits
    shared_sd: Float[Array, "G K"]
    beta: Float[Array, "J 1"]
    logit_precision: Float[Array, "J K"]
    residual: Float[Array, "J K"]  # at the anchor, where the errors and the levels are 0

    def by_group(self, experts: Float[Array, "J K"]) -> Float[Array, "G K"]:
        return sum_by_group(self.member, experts)

    def by_member(self, groups: Float[Array, "G K"]) -> Float[Array, "J K"]:
        return to_members(self.member, groups)


class _Gains(NamedTuple):
    """(14) What is left of the observations once the errors are integrated out."""

    error_precision: Float[Array, "J K"]
    marginal_precision: Float[Array, "J K"]
    gain: Float[Array, "J K"]
    shared_precision: Float[Array, "G K"]
    shared_gain: Float[Array, "J K"]
    theta_gain: Float[Array, "J K"]


class _ThetaFactor(NamedTuple):
    """(15) θ's log density about the anchor, where the levels are 0."""

    precision: Float[Array, " K"]
    gradient: Float[Array, " K"]


class _Levels(NamedTuple):
    """(16) The levels' Gaussian."""

    mean: Float[Array, " J"]
    root: Float[Array, "J J"]
    no_choices: Float[Array, " J"]  # 1 for an expert whose level is therefore N(0, 1)


class _Drawn(NamedTuple):
    """(17) The sites, given the levels."""

    step: Float[Array, " K"]  # θ less the anchor
    own: Float[Array, "J K"]
    shared: Float[Array, "G K"]
    residual: Float[Array, "J K"]  # of (13), at all of those


@pytree
class ArmwiseFrame(NonCentredFrame):
    """z holds the parameters, each expert's level, θ, each expert's error, then each group's."""

    logits: LogitSurrogate
    offset: Float[Array, " n"]
    width: Float[Array, " n"]
    parabola: RewardExpansion
    fingerprint: Array
    num_groups: int = static()
    jumps: Jumps = static()
    scatter: Scatter | None = None

    @classmethod
    def fit(cls, evidence: Statistics, previous: "ArmwiseFrame | None") -> "ArmwiseFrame":
        model = evidence.model
        zeros = jnp.zeros(evidence.dim)
        logits = _fit_logits(evidence) if previous is None else previous.logits
        start = None
        if previous is not None:
            start = EarlierFit(previous.offset, previous.parabola.theta, previous.scatter)

        def locate(parameters: Parameters, near: Array) -> tuple[RewardExpansion, Freedom]:
            rewards = fit_parabola(evidence, parameters, near)
            over_prior = rewards.curvature * _prior_sds(model, parameters) ** 2
            decided = over_prior / (1 + over_prior)
            of_rewards = decided.sum() if model.missed_squares is None else decided
            return rewards, Freedom(of_rewards, None if model.blocks is None else decided)

        noise = jnp.zeros(() if model.missed_squares is None else evidence.dim)
        blank = RewardExpansion(zeros, zeros, zeros, noise)
        rewards, offset, width, scatter = find_offset(evidence, start, locate, blank)
        return cls(
            logits=logits,
            offset=offset,
            width=width,
            parabola=rewards,
            fingerprint=evidence.fingerprint(),
            num_groups=model.num_groups,
            jumps=jumps_of(model),
            scatter=scatter,
        )

    @property
    def size(self) -> int:
        experts, arms = self.logits.value.shape
        return self.offset.size + experts + arms * (1 + experts + self.num_groups)

    def place(self, z: Array, parameters: Parameters, evidence: Statistics) -> tuple[Point, Array]:
        count = len(self.logits.value)
        noise = Point.split(z[count:], evidence.dim)
        observed = self._observed(parameters, evidence)
        gains = _gains(observed)
        theta = self._theta_factor(observed, gains, parameters, evidence)
        levels = _levels(observed, gains, theta)
        level = levels.mean + apply(levels.root, z[:count])
        drawn = _draw(observed, gains, theta, level, noise)

        # (18) The log Jacobian, and the levels' normalised density given the beliefs.
        rows = [theta.precision[None, :], gains.error_precision, gains.shared_precision]
        precisions = jnp.concatenate(rows)
        log_volume = jnp.log(diagonal(levels.root)).sum() - 0.5 * jnp.log(precisions).sum()
        deviance = _level_deviance(observed, levels, level, drawn.residual)
        point = Point(self.parabola.theta + drawn.step, jnp.concatenate([drawn.own, drawn.shared]))
        return point, log_volume - 0.5 * deviance.sum()

    def level_terms(self, parameters: Parameters, evidence: Statistics) -> tuple[Array, Array]:
        rewards = self.parabola
        weight = (rewards.noise_sd / parameters.noise_sds) ** 2
        weight /= 1 + weight * rewards.curvature * _prior_sds(evidence.model, parameters) ** 2
        gap = rewards.theta - evidence.model.prior_mean - parameters.prior_mean
        gradients = weight * (rewards.slope + rewards.curvature * gap)
        return gradients.sum(), (weight * rewards.curvature).sum()

    def _observed(self, parameters: Parameters, evidence: Statistics) -> _Observed:
        model = evidence.model
        anchor = self.parabola.theta
        member = model.membership
        prior_sd = _prior_sds(model, parameters)
        beta, spread, shift = Logit.at(evidence, parameters, self.logits.learned)
        spread = parameters.stretched(spread * model.belief_root.diagonal())
        shared_sd = parameters.bias[:, None] * prior_sd[None, :]
        value, logit_precision = self.logits.observed(evidence, parameters)
        residual = value - shift - beta * (anchor - anchor.mean())[None, :]
        return _Observed(member, prior_sd, spread, shared_sd, beta, logit_precision, residual)

    def _theta_factor(
        self, observed: _Observed, gains: _Gains, parameters: Parameters, evidence: Statistics
    ) -> _ThetaFactor:
        """(15) Add up what the prior, the rewards and the choices say."""
        rewards = self.parabola
        reward_weight = (rewards.noise_sd / parameters.noise_sds) ** 2
        precision = observed.prior_sd**-2 + reward_weight * rewards.curvature
        precision += (gains.theta_gain * observed.beta).sum(0)
        gap = rewards.theta - evidence.model.prior_mean - parameters.prior_mean
        gradient = reward_weight * rewards.slope - gap / observed.prior_sd**2
        gradient += (gains.theta_gain * observed.residual).sum(0)
        return _ThetaFactor(precision, gradient)


def _prior_sds(model: ModelSpec, parameters: Parameters) -> Float[Array, " K"]:
    return parameters.stretched(parameters.prior_scale * model.prior_root.diagonal())


def _gains(observed: _Observed) -> _Gains:
    """(14) Integrate out each expert's error, and then each group's."""
    beta = observed.beta
    error_precision = 1 + observed.logit_precision * observed.spread**2
    marginal_precision = observed.logit_precision / error_precision
    gain = beta * marginal_precision
    shared_precision = 1 + observed.shared_sd**2 * observed.by_group(gain * beta)
    shared_gain = gain * observed.by_member(observed.shared_sd**2 / shared_precision)
    theta_gain = gain / (1 + observed.by_member(shared_precision - 1))
    return _Gains(
        error_precision, marginal_precision, gain, shared_precision, shared_gain, theta_gain
    )


def _levels(observed: _Observed, gains: _Gains, theta: _ThetaFactor) -> _Levels:
    """(16) Integrate out θ too."""
    no_choices = 1.0 * (observed.logit_precision.sum(-1) == 0)
    uncoupled = gains.marginal_precision.sum(-1) * (1 + 1e-12) + no_choices
    same_group = product(observed.member.T, observed.member)
    coupling = same_group * product(gains.shared_gain, gains.gain.T)
    coupling += product(gains.theta_gain / theta.precision[None, :], gains.theta_gain.T)
    root = covariance_root(jnp.diag(uncoupled) - coupling)
    group_gradient = observed.by_group(gains.gain * observed.residual)
    explained = gains.shared_gain * observed.by_member(group_gradient)
    explained += gains.theta_gain * (theta.gradient / theta.precision)[None, :]
    level_gradient = (explained - gains.marginal_precision * observed.residual).sum(-1)
    return _Levels(solve(root, level_gradient), root, no_choices)


def _draw(
    observed: _Observed, gains: _Gains, theta: _ThetaFactor, level: Array, noise: Point
) -> _Drawn:
    """(17) Draw the sites in the opposite order, each given those before."""
    beta = observed.beta
    count = len(level)
    step = (theta.gradient + (gains.theta_gain * level[:, None]).sum(0)) / theta.precision
    step += noise.theta * lax.rsqrt(theta.precision)
    residual = observed.residual + level[:, None] - beta * step[None, :]

    shared = observed.shared_sd * observed.by_group(gains.gain * residual) / gains.shared_precision
    shared += noise.error[count:] * lax.rsqrt(gains.shared_precision)
    residual -= beta * observed.by_member(observed.shared_sd * shared)

    own = observed.spread * gains.marginal_precision * residual
    own += noise.error[:count] * lax.rsqrt(gains.error_precision)
    residual -= observed.spread * own
    return _Drawn(step, own, shared, residual)


def _level_deviance(observed: _Observed, levels: _Levels, level: Array, residual: Array) -> Array:
    """(18) Minus twice the log of each level's normalised density, given the beliefs."""
    level_precision = observed.logit_precision.sum(-1) + levels.no_choices
    weighted_gap = (observed.logit_precision * residual).sum(-1) + levels.no_choices * level
    return weighted_gap**2 / level_precision - jnp.log(level_precision / (2 * math.pi))


def fit_parabola(
    evidence: Statistics, parameters: Parameters, near: Array | None = None
) -> RewardExpansion:
    """Where the rewards are not Gaussian, the search for the mode starts `near`."""
    model = evidence.model
    rewards = evidence.rewards
    mean = model.prior_mean + parameters.prior_mean
    prior_precision = _prior_sds(model, parameters) ** -2

    def log_density(theta: Array) -> Array:
        squares = (prior_precision * (theta - mean) ** 2).sum()
        return rewards.log_likelihood(theta, parameters) - 0.5 * squares

    def newton_step(theta: Array) -> tuple[Array, Array]:
        slope, curvature = rewards.expand_armwise(theta, parameters)
        gradient = slope - prior_precision * (theta - mean)
        return gradient, gradient / (prior_precision + curvature)

    if model.family.is_conjugate:
        _, step = newton_step(mean)
        theta = mean + step
    else:
        posterior = Concave(mean, log_density, newton_step)
        theta = find_mode(posterior, near, tolerance=1e-3, max_steps=50).point
    return RewardExpansion(theta, *rewards.expand_armwise(theta, parameters), parameters.noise_sds)


def _fit_logits(evidence: Statistics) -> LogitSurrogate:
    """(13) Fit each expert's logits to their own choices, so that they hold for a wrong one too."""
    model = evidence.model
    choices = evidence.choices.as_softmax()
    parameters = evidence.typical
    if not model.num_experts:
        nobody = jnp.zeros((0, evidence.dim))
        return LogitSurrogate(nobody, nobody, nobody)
    beta = evidence.effective_beta(parameters)[:, None]
    error_sd = cautious_error_scale(evidence, parameters)[:, None] * model.belief_root.diagonal()
    sd = beta * jnp.hypot(parameters.prior_scale * model.prior_root.diagonal()[None, :], error_sd)
    mean = beta * (model.prior_mean - model.prior_mean.mean())[None, :]
    counts = choices.totals()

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
    count = counts.sum(-1, keepdims=True).clip(1e-300)
    shares, at_random = (choices.expected(x) / count for x in (value, 0 * value))

    def averaged(cue: Float[Array, "B S K"]) -> Float[Array, "J K"]:
        return choices.covariances(value, cue) / choices.expected(value).clip(1e-300)

    return LogitSurrogate(value, shares, at_random, Learned.of(evidence, averaged))
