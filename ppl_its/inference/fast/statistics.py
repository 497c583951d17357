"""The density of one task, from sufficient statistics. `evidence.py` adds the frames."""

import math
from dataclasses import field, replace
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array, random
from jaxtyping import Float

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.arm_sums import ArmSums
from ppl_its.inference.fast.choice_counts import Choices
from ppl_its.inference.fast.conditional import Conditional, Point
from ppl_its.inference.fast.gaussian_sums import GaussianRewards
from ppl_its.inference.fast.reward_statistics import RewardRows
from ppl_its.inference.outcomes import Outcomes
from ppl_its.inference.target import Target, fingerprint_of
from ppl_its.model import learning, priors, running
from ppl_its.model.handlers import for_rules, log_chance_of_counts
from ppl_its.model.hyperpriors import people, theta_prior
from ppl_its.model.model import choice, grounds_of
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample, joined
from ppl_its.model.supply import Convert, Note, Supply
from ppl_its.problem.table import Exposure, Options, Table
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import MAX_DENSE, Diagonal, dense
from ppl_its.runtime.linalg import (
    LIGHT,
    SMALL,
    apply,
    apply_transposed,
    covariance_root,
    product,
    solve,
)
from ppl_its.runtime.metering import counted
from ppl_its.runtime.pytrees import pytree

# The most arms for which a dense frame is worth refitting after every reward.
_MOST_TO_REFIT = 32
_ARMWISE_COST = 8  # in products, for each row
_MOST_TO_REDRAW = 512  # entries of θ, since each time factorises a matrix of that size


@pytree
class Statistics(Target):
    rewards: GaussianRewards | ArmSums | RewardRows
    choices: Choices
    model: ModelSpec
    actions: Options | None = None  # None once it is padded, and serves only samplers
    # True in a fit, where no reward arrives between draws. A sampler's call to `frame(previous)`
    # then returns `previous`, and the code that would refit the frame is not compiled.
    is_final: bool = field(default=False, metadata={"static": True})
    is_structured: ClassVar[bool] = True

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
    def is_linear(self) -> bool:
        return self.model.family.part is None

    @property
    def is_light(self) -> bool:
        """Whether its density and gradient are faster `fused`."""
        rows = self.rewards.num_rows + self.choices.counts.size
        rows += self.dim * (1 + self.choices.num_experts + self.model.num_groups)
        cells = rows * (_ARMWISE_COST if self.is_armwise else self.dim)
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
    def is_armwise(self) -> bool:
        """Whether the frame has no matrices. A dense one suits greed and varying offers better."""
        if not self.is_separable:
            return False
        if self.dim > (MAX_DENSE if self.is_final else _MOST_TO_REFIT):
            return True
        few = self.model.num_experts <= max(8, self.dim // 2)
        has_one_offer = self.choices.counts.shape[1] == 1 or self.choices.has_one_offer
        return bool(self.inferred or self.extras) and few and has_one_offer

    def final(self) -> Self:
        return replace(self, is_final=True)

    def fingerprint(self) -> Array:
        """A few numbers that change with the data, for a sampler that keeps work in its state."""
        fixed = self.fixed
        competence = (fixed.beta, 1 / (1 + fixed.lam))
        shared = (fixed.noise_sd, fixed.prior_mean, fixed.prior_scale, self.model.prior_mean)
        numbers = fingerprint_of(*self.rewards.marks, *competence, *shared)
        return jnp.stack([numbers, fingerprint_of(self.choices.counts.sum((0, 1)))])

    def _with_choices_discounted(self, factor: AnyArray) -> Self:
        return replace(self, choices=replace(self.choices, counts=factor * self.choices.counts))

    # The density at the model's own sites.

    def log_density(self, sample: Sample) -> Array:
        """log p(sample, data), for a dict with `theta`, `belief` and the `inferred` sites.

        An expert's `belief` is not read where λ is 0 or ∞.
        """
        parameters, log_prior = running.parameters_of(self.model, sample)
        supply = running.supply_of_beliefs(self.model, parameters, sample)
        sites = running.run(self.model, Table(), supply, parameters)
        return log_prior + supply.log_density + self._log_likelihood(sites, parameters)

    def log_likelihood(self, sample: Sample) -> Array:
        """log p(data | sample)."""
        parameters = self.parameters(sample)
        supply = running.supply_of_beliefs(self.model, parameters, sample)
        sites = running.run(self.model, Table(), supply, parameters)
        return self._log_likelihood(sites, parameters)

    def choice_log_likelihoods(self, parameters: Parameters, sites: Sample) -> Float[Array, " B"]:
        """By block, by the model's own rule. Choices at λ = 0 bear on nothing, and are left out."""
        model, choices = self.model, self.choices
        if not model.experts:
            return jnp.zeros(0)
        experts = people(model, parameters)
        logits = choices.logits(counted(experts.beta[:, None] * sites["belief"]))
        logits = jnp.broadcast_to(logits, choices.counts.shape)
        if choices.experience is not None:
            logits = self._learned(parameters, sites, choices.experience, logits)
        owner = choices.per_block(jnp.arange(model.num_experts))
        chooser = choices.per_block(experts)
        rule = for_rules(model.experts, choice, owner, chooser, logits, choices.available)
        counts = choices.counts * (chooser.lam > 0)[:, None, None]
        return log_chance_of_counts(rule, counts, one_each=choices.features_change).sum(1)

    def _learned(
        self, parameters: Parameters, sites: Sample, seen: Exposure, first: Array
    ) -> Array:
        """The model's `learned`, by block."""
        model, choices = self.model, self.choices
        values = None
        if seen.unlogged is not None:
            shared = sites.get("shared_error", jnp.zeros((0, self.dim)))
            grounds = grounds_of(model, parameters, model.beliefs, sites["theta"][None], shared)
            values = choices.logits(grounds)
        owner, offered = choices.owner, choices.available
        return learning.logits(model, parameters, seen, owner, None, first, values, offered)

    def _log_likelihood(self, sites: Sample, parameters: Parameters) -> Array:
        choices = self.choice_log_likelihoods(parameters, sites)
        return choices.sum() + self.rewards.log_likelihood(sites["theta"], parameters)

    # The density at a `Point`, whose errors are the experts' and then the groups'.

    def sample(
        self, point: Point, parameters: Parameters | None = None, convert: Convert | None = None
    ) -> Sample:
        """The model's sites at a point."""
        if parameters is None:
            parameters = self.fixed
        if self.extras:
            return self.as_sample(self._run_at(point, parameters, convert)[0])
        fields = {"theta": point.theta, "belief": self._belief(point, parameters)}
        return self.as_sample(parameters.by_site() | fields)

    def point_of(self, sample: Sample, invert: Note | None = None) -> tuple[Point, Point]:
        """The inverse of `sample`, and for each entry whether the sample decides it."""
        model, parameters = self.model, self.parameters(sample)
        supply = running.supply_of_beliefs(model, parameters, sample)
        supply.note = invert or running.to_coordinates
        nobody = jnp.zeros((0, self.dim))
        errors = running.run(model, Table(), supply, parameters).get("error", nobody)
        if cohorts := model.beliefs.cohorts:
            own = [supply.notes.get((x.key, "belief"), x.rows(errors)) for x in cohorts]
            errors = joined(cohorts, own)
        shared = supply.notes.get((None, "shared_error"), nobody)
        point = Point(supply.notes[None, "theta"], jnp.concatenate([errors, shared]))

        rows = (self.error_scale(parameters) > 0) & ("belief" in sample)
        rows = jnp.concatenate([rows, jnp.ones(model.num_groups, bool)])
        is_given = jnp.broadcast_to(rows[:, None], point.error.shape)
        return point, Point(jnp.ones(self.dim, bool), is_given)

    def log_joint(
        self, point: Point, parameters: Parameters, convert: Convert | None = None
    ) -> Array:
        """log p(θ, errors, data | parameters): Eq. 3.1, with each belief kept beside θ."""
        if self.extras:
            sites, log_prior = self._run_at(point, parameters, convert)
            return log_prior + self._log_likelihood(sites, parameters)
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
            return self._run_at(point, parameters, convert)[1]
        errors = -0.5 * ((point.error**2).sum() + point.error.size * math.log(2 * math.pi))
        return theta_prior(self.model, parameters).log_prob(point.theta) + errors

    def _run_at(
        self, point: Point, parameters: Parameters, convert: Convert | None
    ) -> tuple[Sample, Array]:
        """The model's sites, and the point's log prior density given the parameters."""
        model = self.model
        own, shared = point.error[: model.num_experts], point.error[model.num_experts :]
        free = {"theta": point.theta, "error": own, "belief": own, "shared_error": shared}
        unused = 0.0
        if not (is_gaussian := model.has_gaussian_belief).all():
            # A row that is a part's coordinates is no error too, so a 0 stands in for that.
            free["error"] = own * is_gaussian[:, None]
            unused = -0.5 * self.dim * (~is_gaussian).sum() * math.log(2 * math.pi)
        supply = Supply(free=free, convert=convert or running.from_coordinates)
        sites = running.run(model, Table(), supply, parameters)
        return sites, supply.log_density - unused

    def _belief(self, point: Point, parameters: Parameters) -> Float[Array, "J d"]:
        error = apply(self.model.belief_root, point.error)
        return point.theta[None, :] + self.error_scale(parameters)[:, None] * error

    # The paper's structure.

    def error_scale(self, parameters: Parameters) -> Float[Array, " J"]:
        """The factor on `belief_root`, 1/λ. At λ = 0 the belief is unused, and it is 0."""
        return priors.error_scale(parameters.lam, self.model.follows_prior, parameters.prior_scale)

    def effective_beta(self, parameters: Parameters) -> Float[Array, " J"]:
        """β, or −β for costs; and 0 where λ = 0 and the choices say nothing about θ."""
        return jnp.where(parameters.lam > 0, self.model.family.sign * parameters.beta, 0.0)

    def outcomes(self, parameters: Parameters) -> Outcomes | RewardRows:
        """The rewards as a likelihood of θ alone."""
        if not self.extras and isinstance(self.rewards, RewardRows):
            return self.rewards
        return Outcomes(self.model, self.rewards, parameters)

    @property
    def can_redraw(self) -> bool:
        model = self.model
        is_gaussian = model.family.is_conjugate and model.prior is None
        all_share_errors = all(cohort.pooled for cohort in model.experts)
        all_share_errors &= "conformity" not in model.fixed.personal
        is_affordable = self.dim <= _MOST_TO_REDRAW and not self.is_armwise
        return is_gaussian and all_share_errors and is_affordable

    def redrawn(self, key: Array, sample: Sample, count: int) -> Float[Array, "count d"]:
        """The choices bear only on θ plus each group's error. Given those sums, θ is Gaussian."""
        if not self.can_redraw:
            return super().redrawn(key, sample, count)
        model, theta, parameters = self.model, sample["theta"], self.parameters(sample)
        sds = parameters.stretched(parameters.prior_scale * jnp.ones(self.dim))
        root = sds[:, None] * dense(model.prior_root)
        slope, gram = self.rewards.expand(theta, parameters)

        # In the prior's sds, a step of θ moves each group's standardised error back by step / bias.
        gap = (theta - model.prior_mean - parameters.prior_mean) / sds
        gradient = apply_transposed(root, slope) - apply(model.prior_whitener, gap)
        if model.num_groups:
            gradient += (sample["shared_error"] / parameters.bias[:, None]).sum(0)
        precision = (1 + (parameters.bias**-2).sum()) * jnp.eye(self.dim)
        spread = covariance_root(precision + product(root.T, product(gram, root)))
        noise = random.normal(key, (count, self.dim))
        steps = solve(spread, gradient) + product(noise, spread.T)
        return theta + product(steps, root.T)

    def conditional(self, parameters: Parameters | None = None) -> Conditional:
        """The posterior of θ and the beliefs at `parameters`; by default at the fixed ones."""
        if self.extras:
            raise SamplerError(
                "conditional() is a Gaussian factor times a log-concave likelihood, so it cannot "
                f"serve {' or '.join(self.extras)}; use frame() or log_density()"
            )
        if parameters is None and self.inferred:
            raise SamplerError(
                f"conditional() and mode_frame() cannot infer {', '.join(self.inferred)}; give "
                "conditional() the parameters, or use frame() or log_density()"
            )
        return self.approximate_conditional(self.fixed if parameters is None else parameters)

    def approximate_conditional(self, parameters: Parameters) -> Conditional:
        """`conditional`, with a Gaussian or a softmax in the place of any other part."""
        model = self.model
        whitener = dense(model.prior_whitener) / parameters.stretched(parameters.prior_scale)
        precision = product(whitener.T, whitener)
        mean = model.prior_mean + parameters.prior_mean
        slope = jnp.zeros(self.dim)
        rest: Outcomes | RewardRows | None = self.outcomes(parameters)
        is_bounded = model.prior is not None and model.prior.is_bounded
        if model.family.is_conjugate and not is_bounded:
            slope, gram = self.rewards.expand(mean, parameters)
            precision += gram
            rest = None
        elif isinstance(rest, RewardRows) and (folded := rest.folded):
            slope = folded.in_theta.slope(mean)
            precision += folded.in_theta.gram
            rest = replace(rest, folded=None)
        root = covariance_root(precision)
        errors = parameters.stretched(self.error_scale(parameters)[:, None])
        return Conditional(
            centre=Point(mean + solve(root, slope), jnp.zeros((model.num_experts, self.dim))),
            precision=precision,
            root=root,
            belief_root=errors[..., None] * dense(model.belief_root),
            beta=self.effective_beta(parameters),
            choices=self.choices.as_softmax(),
            rewards=rest,
        )
