"""What a sampler is given: the joint log density, and the statistics behind it."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_its.inference import competence
from ppl_its.inference.choices import Choices
from ppl_its.inference.frames import FixedFrame, Frame
from ppl_its.inference.hierarchical import HierarchicalFrame
from ppl_its.inference.mode import Conditional, Point, find_mode
from ppl_its.inference.rewards import ClickRewards, Rewards
from ppl_its.model import priors
from ppl_its.model.priors import Parameters, Unknown
from ppl_its.runtime.linalg import (
    LIGHT,
    SMALL,
    apply,
    covariance_root,
    product,
    pytree,
    solve,
    static,
)

Sample = dict[str, Array]
# The decisiveness from which a softmax is more wall than slope.
_WALL = 30.0


@pytree
class Evidence:
    """The model and its data, as arrays that `jit`, `vmap` and `scan` accept.

    A sampler that needs only a density works in `frame()`. One that needs the model's structure
    works on `conditional()`, or on the statistics themselves. Only the members that
    docs/writing-a-sampler.md lists are public.
    """

    rewards: Rewards
    choices: Choices
    prior_mean: Array  # (d,), without the common mean where that is inferred
    prior_root: Array  # (d, d): the Cholesky factor of prior_cov
    prior_whitener: Array  # (d, d): its inverse
    belief_root: Array  # (J, d, d): the Cholesky factor of each belief_cov
    belief_whitener: Array  # (J, d, d): their inverses
    follows_prior: Array  # (J,): whether the belief's error scales with the prior
    relative_beta: Array  # (J,): whether β's prior is the default one, on its decisiveness
    option_variances: Array  # (J, 3): see `priors.believed_sd`
    fixed: Parameters  # Entries that are unknown hold a placeholder.
    unknowns: tuple[Unknown, ...]
    is_diagonal: bool = static()  # Whether the four matrices above are both large and diagonal.

    @property
    def dim(self) -> int:
        """d, the length of θ."""
        return self.prior_mean.shape[-1]

    @property
    def inferred(self) -> tuple[str, ...]:
        """The sites beside `theta` and `belief` that a sample must have."""
        return tuple(dict.fromkeys(unknown.name for unknown in self.unknowns))

    @property
    def is_light(self) -> bool:
        """Whether its density and gradient are faster `fused`."""
        rows = len(self.rewards.trials) if isinstance(self.rewards, ClickRewards) else 0
        rows += self.choices.counts.size + self.dim * (1 + len(self.belief_root))
        return rows * self.dim <= LIGHT and self.choices.owner is None

    @property
    def is_small(self) -> bool:
        """Whether its factorisations call no LAPACK routine, and so can be `fused` too."""
        return self.dim <= SMALL and self.is_light

    def log_density(self, sample: Sample) -> Array:
        """log p(sample, data), for a dict with `theta`, `belief` and the `inferred` sites.

        An expert's `belief` is not read where λ is 0 or ∞.
        """
        parameters = self.parameters(sample)
        scale = self.error_scale(parameters)
        safe = jnp.where(scale > 0, scale, 1.0)
        theta = sample["theta"]
        belief = jnp.where(scale[:, None] > 0, sample.get("belief", theta), theta)
        error = apply(self.belief_whitener, belief - theta[None, :]) / safe[:, None]
        volume = self.dim * jnp.log(safe) + _log_determinant(self.belief_root)
        unused = 0.5 * self.dim * math.log(2 * math.pi)
        density = self.log_joint(Point(theta, error), parameters)
        density += jnp.where(scale > 0, -volume, unused).sum()
        return density + sum(x.sum() for x in self.log_priors(parameters).values())

    def frame(self, previous: Frame | None = None) -> Frame:
        """Coordinates in which the posterior is close to a standard normal.

        Given the frame of earlier evidence this costs less, and nothing if the data are the same.
        """
        kind: Any = HierarchicalFrame if self.unknowns else FixedFrame
        if previous is None:
            return kind.fit(self, None)
        same = jnp.all(self.fingerprint() == previous.fingerprint)
        return jax.lax.cond(same, lambda: previous, lambda: kind.fit(self, previous))

    def conditional(self, parameters: Parameters | None = None) -> Conditional:
        """The posterior of θ and the beliefs at `parameters`; by default at the fixed ones."""
        parameters = self.fixed if parameters is None else parameters
        whitener = self.prior_whitener / parameters.prior_scale
        precision, mean = product(whitener.T, whitener), self.prior_mean + parameters.prior_mean
        clicks = self.rewards if isinstance(self.rewards, ClickRewards) else None
        slope = jnp.zeros(self.dim)
        if clicks is None:
            slope, gram = self.rewards.expand(mean)
            slope, precision = (
                slope / parameters.noise_sd**2,
                precision + gram / parameters.noise_sd**2,
            )
        root = covariance_root(precision)
        return Conditional(
            Point(mean + solve(root, slope), jnp.zeros(self.belief_root.shape[:2])),
            precision,
            root,
            self.error_scale(parameters)[:, None, None] * self.belief_root,
            self.effective_beta(parameters),
            self.choices,
            clicks,
        )

    def fingerprint(self) -> Array:
        """A few numbers that change with the data, for a sampler that keeps work in its state."""
        fixed = self.fixed._replace(lam=1 / (1 + self.fixed.lam))
        rewards = self.rewards
        sums = (
            (rewards.trials, rewards.clicks)
            if isinstance(rewards, ClickRewards)
            else (rewards.count, rewards.moment, rewards.sum_squares, rewards.origin)
        )
        values = jnp.concatenate([x.ravel() for x in (*sums, *fixed, self.prior_mean)])
        counts = self.choices.counts.sum((0, 1))
        return jnp.stack([(x * jnp.sqrt(2.0 + jnp.arange(len(x)))).sum() for x in (values, counts)])

    def parameters(self, sample: Sample) -> Parameters:
        """The fixed values, with those of `sample` where they are inferred."""
        return self.fixed._replace(**{name: sample[name] for name in self.inferred})

    def sample(self, point: Point, parameters: Parameters | None = None) -> Sample:
        """The model's sites at a point."""
        parameters = self.fixed if parameters is None else parameters
        sites = {name: getattr(parameters, name) for name in self.inferred}
        return {"theta": point.theta, "belief": self._belief(point, parameters), **sites}

    def constrain(self, standard: Array) -> tuple[Parameters, Array]:
        """`Parameters` from one coordinate for each unknown entry, and those coordinates' prior."""
        fields, density, start = self.fixed._asdict(), jnp.zeros(()), 0
        for unknown in self.unknowns:
            values, part = unknown.constrain(standard[start : start + len(unknown.entries)])
            old = fields[unknown.name]
            if len(unknown.entries) < old.size:
                # Not by indexing, whose gradient is a scatter and cannot be fused.
                place = np.arange(old.size)[:, None] == np.array(unknown.entries)[None, :]
                values = jnp.where(place.any(1), jnp.where(place, values[None, :], 0).sum(1), old)
            fields[unknown.name] = values.reshape(old.shape)
            density, start = density + part, start + len(unknown.entries)
        parameters = Parameters(**fields)
        return parameters._replace(beta=parameters.beta / self._beta_unit(parameters)), density

    def log_priors(self, parameters: Parameters) -> Sample:
        """The log prior density of each inferred site, entry by entry; 0 where one is fixed."""
        unit = self._beta_unit(parameters)
        scaled = parameters._replace(beta=parameters.beta * unit)
        result = {name: jnp.zeros(getattr(scaled, name).size) for name in self.inferred}
        for unknown in self.unknowns:
            at = np.array(unknown.entries)
            density = unknown.log_prob(getattr(scaled, unknown.name).reshape(-1)[at])
            density += jnp.log(unit[at]) if unknown.name == "beta" else 0.0
            result[unknown.name] = result[unknown.name].at[at].set(density)
        return {name: x.reshape(getattr(scaled, name).shape) for name, x in result.items()}

    def log_prior_theta(self, theta: Array, parameters: Parameters) -> Array:
        gap = theta - self.prior_mean - parameters.prior_mean
        standard = self._apply(self.prior_whitener, gap) / parameters.prior_scale
        volume = self.dim * jnp.log(parameters.prior_scale) + _log_determinant(self.prior_root)
        return _log_normal(standard) - volume

    def log_joint(self, point: Point, parameters: Parameters) -> Array:
        """log p(θ, errors, data | parameters): Eq. 3.1, with each belief kept beside θ."""
        weights = self.effective_beta(parameters)[:, None] * self._belief(point, parameters)
        return (
            self.log_prior_theta(point.theta, parameters)
            + _log_normal(point.error)
            + self.choices.log_likelihood(weights)
            + self.rewards.log_likelihood(point.theta, parameters.noise_sd)
        )

    def error_scale(self, parameters: Parameters) -> Array:
        """(J,): the factor on `belief_root`, 1/λ. At λ = 0 the belief is unused, and it is 0."""
        known = parameters.lam > 0
        scale = jnp.where(self.follows_prior, parameters.prior_scale, 1.0)
        return jnp.where(known, scale / jnp.where(known, parameters.lam, 1.0), 0.0)

    def effective_beta(self, parameters: Parameters) -> Array:
        """(J,): β, or 0 where λ = 0 and the choices say nothing about θ."""
        return jnp.where(parameters.lam > 0, parameters.beta, 0.0)

    def greediness(self, parameters: Parameters | None = None) -> Array:
        """(J,): from 0 where an expert's softmax is gentle to 1 where it is a wall."""
        parameters = self.fixed if parameters is None else parameters
        scales = parameters.prior_scale, self.error_scale(parameters)
        sd = priors.believed_sd(self.option_variances, *scales)
        return 1 - 1 / (1 + (self.effective_beta(parameters) * sd / _WALL) ** 2)

    def with_estimated_beta(self, mle: Array, entropy: Array, entropy_scale: Array) -> "Evidence":
        """Line 2 of Algorithm 1, for the experts marked in `mle` and `entropy`, each (J,)."""
        parameters = self.typical_parameters()
        without_choices = replace(self.conditional(parameters), beta=0 * self.fixed.beta)
        ridge = find_mode(without_choices).point.theta
        upper = self.largest_estimate()
        beta = jnp.where(
            mle, competence.maximum_likelihood(self.choices, ridge, upper), self.fixed.beta
        )
        beta = jnp.where(entropy, competence.by_entropy(self.choices, entropy_scale, upper), beta)
        return replace(self, fixed=self.fixed._replace(beta=beta))

    def largest_estimate(self) -> Array:
        """(J,): the upper bound on an estimate of β."""
        scale = self.typical_parameters().prior_scale
        return competence.MAX_DECISIVENESS / priors.believed_sd(self.option_variances, scale, 0.0)

    def typical_parameters(self) -> Parameters:
        """The fixed values, and the prior medians of the rest."""
        return self.constrain(jnp.zeros(sum(len(u.entries) for u in self.unknowns)))[0]

    def _beta_unit(self, parameters: Parameters) -> Array:
        scales = parameters.prior_scale, self.error_scale(parameters)
        return jnp.where(self.relative_beta, priors.believed_sd(self.option_variances, *scales), 1)

    def _belief(self, point: Point, parameters: Parameters) -> Array:
        scale = self.error_scale(parameters)[:, None]
        return point.theta[None, :] + scale * self._apply(self.belief_root, point.error)

    def _apply(self, matrix: Array, vector: Array) -> Array:
        if self.is_diagonal:
            return jnp.diagonal(matrix, axis1=-2, axis2=-1) * vector
        return apply(matrix, vector)


def _log_normal(standard: Array) -> Array:
    return -0.5 * ((standard**2).sum() + standard.size * math.log(2 * math.pi))


def _log_determinant(root: Array) -> Array:
    return jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
