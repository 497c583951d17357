"""The fast route's `Target`: the model, with its data as sufficient statistics."""

import math
from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppl_its.errors import SamplerError
from ppl_its.inference.fast import any_parts, beta_estimates
from ppl_its.inference.fast.armwise_frame import ArmwiseFrame
from ppl_its.inference.fast.choice_counts import Choices
from ppl_its.inference.fast.hierarchical_frame import HierarchicalFrame
from ppl_its.inference.fast.mode_frame import ModeFrame
from ppl_its.inference.fast.model_coordinates import ModelCoordinates
from ppl_its.inference.fast.newton import Conditional, Point, find_mode
from ppl_its.inference.fast.reward_statistics import GaussianRewards, RewardRows, Rewards
from ppl_its.inference.target import Frame, requested
from ppl_its.model import priors, running
from ppl_its.model.handlers import Convert, Note, Supply
from ppl_its.model.hyperpriors import theta_prior
from ppl_its.model.model import belief_centres
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.runtime.diagonal import MAX_DENSE, Diagonal, dense
from ppl_its.runtime.fusing import fused
from ppl_its.runtime.linalg import (
    LIGHT,
    SMALL,
    apply,
    covariance_root,
    log_determinant,
    product,
    pytree,
    solve,
)
from ppl_its.runtime.metering import note_coordinates

# Above this decisiveness, the softmax is nearly an argmax.
_NEARLY_ARGMAX = 30.0
# The most arms for which a dense frame is worth refitting after every reward.
_MOST_TO_REFIT = 32
_ARMWISE_COST = 8  # in products, for each row


@pytree
class Evidence:
    """A `Target` that also has the model's structure, and its data as sufficient statistics.

    A sampler that needs only a density works in `frame()`. One that needs the model's structure
    works on `conditional()`, or on the statistics themselves. See docs/writing-a-sampler.md.
    """

    rewards: Rewards
    choices: Choices
    model: ModelSpec
    # True in a fit, where no reward arrives between draws. A sampler's call to `frame(previous)`
    # then returns `previous`, and the code that would refit the frame is not compiled.
    is_final: bool = field(default=False, metadata={"static": True})

    @property
    def dim(self) -> int:
        """d, the length of θ."""
        return self.model.dim

    @property
    def inferred(self) -> tuple[str, ...]:
        """The sites beside `theta` and `belief` that a sample must have."""
        return self.model.inferred

    @property
    def fixed(self) -> Parameters:
        """The known parameters. Entries that are inferred hold a placeholder."""
        return self.model.fixed

    @property
    def extras(self) -> tuple[str, ...]:
        """In words, the parts that rule out `conditional()`."""
        return self.model.extras

    @property
    def is_light(self) -> bool:
        """Whether its density and gradient are faster `fused`."""
        rows = self.rewards.num_rows + self.choices.counts.size
        rows += self.dim * (1 + self.choices.num_experts + self.model.num_groups)
        cells = rows * (_ARMWISE_COST if self._is_armwise else self.dim)
        return cells <= LIGHT and self.choices.owner is None

    @property
    def is_small(self) -> bool:
        """Whether its factorisations call no LAPACK routine, and so can be `fused` too."""
        return self.dim <= SMALL and self.is_light

    @property
    def is_separable(self) -> bool:
        """Whether the prior and the rewards tell of each arm alone."""
        diagonal = isinstance(self.model.prior_root, Diagonal) and self.model.prior is None
        return diagonal and self.rewards.is_separable and self.choices.features is None

    @property
    def _is_armwise(self) -> bool:
        """Whether the frame has no matrices. A dense one suits greed and varying offers better."""
        if not self.is_separable:
            return False
        if self.dim > (MAX_DENSE if self.is_final else _MOST_TO_REFIT):
            return True
        few = self.model.num_experts <= max(8, self.dim // 2)
        return bool(self.inferred or self.extras) and few and self.choices.counts.shape[1] == 1

    def log_density(self, sample: Sample) -> Array:
        """log p(sample, data), for a dict with `theta`, `belief` and the `inferred` sites.

        An expert's `belief` is not read where λ is 0 or ∞.
        """
        model, (parameters, density) = self.model, running.parameters_of(self.model, sample)
        supply = Supply(given=self._with_errors(sample, parameters))
        sites, scale = running.latent_sites(model, parameters, supply), self.error_scale(parameters)
        # The model's site is a Gaussian belief's standardised error, and not the belief.
        volume = self.dim * jnp.log(jnp.where(scale > 0, scale, 1.0)) + log_determinant(
            model.belief_root
        )
        change = jnp.where(scale > 0, -volume, 0.5 * self.dim * math.log(2 * math.pi))
        density += sum(x.rows(change).sum() for x in model.experts if x.belief is None)
        return density + supply.log_density + self._log_likelihood(sites, parameters)

    def log_likelihood(self, sample: Sample) -> Array:
        """log p(data | sample)."""
        parameters = self.parameters(sample)
        return self._log_likelihood(self._with_errors(sample, parameters), parameters)

    def prior_sample(self, key: Array) -> Sample:
        return running.draw_prior(self.model, key)

    def frame(self, previous: Frame | None = None, *, coordinates: str | None = None) -> Frame:
        """Coordinates in which the posterior is close to a standard normal, or the model's own.

        Given the frame of earlier evidence this costs less, and nothing if the data are the same.
        """
        coordinates, previous = requested(coordinates, previous)
        if previous is not None and self.is_final:
            return previous
        if coordinates == "model":
            return ModelCoordinates.of(self)
        fit: Any = fused(ModeFrame.fit, self.is_small)
        if self._is_armwise:
            fit = fused(ArmwiseFrame.fit, self.is_light)
        elif self.inferred or self.extras:
            fit = HierarchicalFrame.fit
        if previous is None:
            return fit(self, None)
        same = jnp.all(self.fingerprint() == previous.fingerprint)
        return jax.lax.cond(same, lambda: previous, lambda: fit(self, previous))

    def mode_frame(self, previous: ModeFrame | None = None) -> ModeFrame:
        note_coordinates("whitened")
        return fused(ModeFrame.fit, self.is_small)(self, previous, laplace=True)

    def final(self) -> "Evidence":
        return replace(self, is_final=True)

    def conditional(self, parameters: Parameters | None = None) -> Conditional:
        """The posterior of θ and the beliefs at `parameters`; by default at the fixed ones."""
        if self.extras:
            raise SamplerError(
                "conditional() is a Gaussian factor times a log-concave likelihood, so it cannot "
                f"serve {' or '.join(self.extras)}; use frame() or log_density()"
            )
        return self.approximate_conditional(self.fixed if parameters is None else parameters)

    def approximate_conditional(self, parameters: Parameters) -> Conditional:
        """`conditional`, with a Gaussian or a softmax in the place of any other part."""
        model, outcomes = self.model, self.outcomes(parameters)
        whitener = dense(model.prior_whitener) / parameters.prior_scale
        precision, mean = product(whitener.T, whitener), model.prior_mean + parameters.prior_mean
        slope, rest = jnp.zeros(self.dim), outcomes
        if isinstance(self.rewards, GaussianRewards) and not (
            model.prior and model.prior.is_bounded
        ):
            slope, gram = self.rewards.expand(mean, parameters)
            precision, rest = precision + gram, None
        elif isinstance(rest, RewardRows) and (folded := rest.folded):
            slope, precision = folded.in_theta.slope(mean), precision + folded.in_theta.gram
            rest = replace(rest, folded=None)
        root = covariance_root(precision)
        return Conditional(
            Point(mean + solve(root, slope), jnp.zeros((model.num_experts, self.dim))),
            precision,
            root,
            self.error_scale(parameters)[:, None, None] * dense(model.belief_root),
            self.effective_beta(parameters),
            self.choices.as_softmax(),
            rest,
        )

    def outcomes(self, parameters: Parameters) -> Any:
        """The rewards as a likelihood of θ alone."""
        if not self.extras and not isinstance(self.rewards, GaussianRewards):
            return self.rewards
        return any_parts.Outcomes(self.model, self.rewards, parameters)

    def fingerprint(self) -> Array:
        """A few numbers that change with the data, for a sampler that keeps work in its state."""
        beta, lam, *shared = self.fixed[:5]
        numbers = (*self.rewards.marks, beta, 1 / (1 + lam), *shared, self.model.prior_mean)
        values = jnp.concatenate([x.ravel() for x in numbers])
        counts = self.choices.counts.sum((0, 1))
        return jnp.stack([(x * jnp.sqrt(2.0 + jnp.arange(len(x)))).sum() for x in (values, counts)])

    def parameters(self, sample: Sample) -> Parameters:
        """The fixed values, with those of `sample` where they are inferred."""
        return running.parameters_of(self.model, sample)[0]

    def sample(
        self, point: Point, parameters: Parameters | None = None, convert: Convert | None = None
    ) -> Sample:
        """The model's sites at a point."""
        parameters = self.fixed if parameters is None else parameters
        if self.extras:
            return any_parts.at_point(self.model, point, parameters, convert)[0]
        belief = self._belief(point, parameters)
        return running.as_sample(self.model, parameters, theta=point.theta, belief=belief)

    def point_of(self, sample: Sample, invert: Note | None = None) -> tuple[Point, Point]:
        """The inverse of `sample`, and for each entry whether the sample decides it."""
        parameters = self.parameters(sample)
        sites = self._with_errors(sample, parameters)
        point = any_parts.point_of(self.model, sites, parameters, invert)
        rows = (self.error_scale(parameters) > 0) & ("belief" in sample)
        rows = jnp.concatenate([rows, jnp.ones(self.model.num_groups, bool)])
        errors = jnp.broadcast_to(rows[:, None], point.error.shape)
        return point, Point(jnp.ones(self.dim, bool), errors)

    def log_joint(
        self, point: Point, parameters: Parameters, convert: Convert | None = None
    ) -> Array:
        """log p(θ, errors, data | parameters): Eq. 3.1, with each belief kept beside θ."""
        if self.extras:
            sites, density = any_parts.at_point(self.model, point, parameters, convert)
            return density + self._log_likelihood(sites, parameters)
        weights = self.effective_beta(parameters)[:, None] * self._belief(point, parameters)
        return (
            self.log_prior_at(point, parameters)
            + self.choices.log_likelihood(weights)
            + self.rewards.log_likelihood(point.theta, parameters)
        )

    def log_prior_at(
        self, point: Point, parameters: Parameters, convert: Convert | None = None
    ) -> Array:
        """log p(θ, errors | parameters)."""
        if self.extras:
            return any_parts.at_point(self.model, point, parameters, convert)[1]
        errors = -0.5 * ((point.error**2).sum() + point.error.size * math.log(2 * math.pi))
        return theta_prior(self.model, parameters).log_prob(point.theta) + errors

    def error_scale(self, parameters: Parameters) -> Array:
        """(J,): the factor on `belief_root`, 1/λ. At λ = 0 the belief is unused, and it is 0."""
        return priors.error_scale(parameters.lam, self.model.follows_prior, parameters.prior_scale)

    def effective_beta(self, parameters: Parameters) -> Array:
        """(J,): β, or −β for costs; and 0 where λ = 0 and the choices say nothing about θ."""
        return jnp.where(parameters.lam > 0, self.model.family.sign * parameters.beta, 0.0)

    def greediness(self, parameters: Parameters | None = None) -> Array:
        """(J,): from 0 where an expert's softmax is gentle to 1 where it is nearly an argmax."""
        parameters = self.fixed if parameters is None else parameters
        scales = parameters.prior_scale, self.error_scale(parameters)
        sd = priors.believed_sd(self.model.option_variances, *scales)
        return 1 - 1 / (1 + (self.effective_beta(parameters) * sd / _NEARLY_ARGMAX) ** 2)

    def with_estimated_beta(self, mle: Array, entropy: Array, entropy_scale: Array) -> "Evidence":
        """Line 2 of Algorithm 1, for the experts marked in `mle` and `entropy`, each (J,)."""
        parameters = self.typical
        ridge = find_mode(self.approximate_conditional(parameters).without_experts()).point.theta
        ridge = any_parts.Outcomes(self.model, self.rewards, parameters).theta(ridge)
        ridge, upper = self.model.family.sign * ridge, self.largest_estimate()
        beta = jnp.where(
            mle, beta_estimates.maximum_likelihood(self.choices, ridge, upper), self.fixed.beta
        )
        beta = jnp.where(
            entropy, beta_estimates.by_entropy(self.choices, entropy_scale, upper), beta
        )
        return replace(self, model=replace(self.model, fixed=self.fixed._replace(beta=beta)))

    def largest_estimate(self) -> Array:
        """(J,): the upper bound on an estimate of β."""
        scale = self.typical.prior_scale
        sd = priors.believed_sd(self.model.option_variances, scale, 0.0)
        return beta_estimates.MAX_DECISIVENESS / sd

    @property
    def typical(self) -> Parameters:
        """The fixed values, and the prior medians of the rest."""
        return running.constrain(self.model, jnp.zeros(len(self.model.places())))[0]

    def _with_errors(self, sample: Sample, parameters: Parameters) -> Sample:
        """With each expert's standardised `error`, and their centre where `belief` is not read."""
        shared = sample.get("shared_error", jnp.zeros((0, self.dim)))
        centres = belief_centres(self.model, parameters, sample["theta"], shared)
        scale = self.error_scale(parameters)[:, None]
        belief = jnp.where(scale > 0, sample.get("belief", centres), centres)
        error = apply(self.model.belief_whitener, belief - centres) / jnp.where(
            scale > 0, scale, 1.0
        )
        return dict(sample) | {"belief": belief, "error": error}

    def _belief(self, point: Point, parameters: Parameters) -> Array:
        error = apply(self.model.belief_root, point.error)
        return point.theta[None, :] + self.error_scale(parameters)[:, None] * error

    def _log_likelihood(self, sites: Sample, parameters: Parameters) -> Array:
        choices = any_parts.choice_log_likelihoods(
            self.model, parameters, sites["belief"], self.choices
        )
        return choices.sum() + self.rewards.log_likelihood(sites["theta"], parameters)
