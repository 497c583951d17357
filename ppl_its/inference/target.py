"""A posterior, as everything else sees it: a density and its frames, its data, and its predictions.

`targets.py` makes one. The methods for prediction run the model itself, whatever the route.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.inference import moments
from ppl_its.inference.rewards import Rewards
from ppl_its.model import priors, running
from ppl_its.model.handlers import log_chances
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample, joined
from ppl_its.model.supply import Observation, Supply
from ppl_its.problem import Decisions, Problem, Rows, Table, limits
from ppl_its.problem.table import Options
from ppl_its.runtime.arrays import AnyArray, namespace
from ppl_its.runtime.metering import note_coordinates

COORDINATES = ("model", "whitened")
# Above this decisiveness, the softmax is nearly an argmax.
_NEARLY_ARGMAX = 30.0

# Pairs of an entry of z and, if its modes are known to lie at 0 and at one other place, that place.
Jumps: TypeAlias = tuple[tuple[int, float | Array | None], ...]
Sites: TypeAlias = Mapping[str, AnyArray]
T_contra = TypeVar("T_contra", contravariant=True)  # the kind of target that a frame is fitted to
S = TypeVar("S", np.ndarray, Array)


class Frame(Protocol[T_contra]):
    """A map from an unconstrained vector z to the model's sites.

    It is a change of variables and nothing else. The density comes from the target that is passed
    with it, so a frame that fits badly costs speed and never accuracy. In a whitened frame z is
    near N(0, I) under the posterior, and stays typical of it as the data change.

    A saved agent's chain is resumed only if its frame's fields have the names that they had.
    """

    @property
    def coordinates(self) -> str:
        """Either "model" or "whitened"."""

    @property
    def size(self) -> int:
        """The length of z."""

    @property
    def fingerprint(self) -> Array:
        """The fingerprint of the target that the frame was fitted to."""

    @property
    def jumps(self) -> Jumps:
        """The entries of z that set a λ, a lapse rate or a bias, which can have two modes."""

    @property
    def is_log_concave(self) -> bool:
        """Whether the density is log-concave, so that the frame is whitened at its one mode."""

    @property
    def is_structured(self) -> bool:
        """Whether it is derived from the model of one task, as an `Evidence`'s frames are."""

    @property
    def is_learned(self) -> bool:
        """Whether a draw of N(0, I) is near one of the posterior, so a chain may start there."""

    def pace(self, evidence: T_contra) -> Float[np.ndarray, " size"] | float:
        """Factors on a chain's inverse mass."""

    def log_density(self, z: Array, evidence: T_contra) -> Array:
        """The joint log density at z, with the Jacobian."""

    def sample(self, z: Array, evidence: T_contra) -> Sample:
        """The model's sites at z."""

    def log_prior(self, z: Array, evidence: T_contra) -> Array:
        """The log prior at z, with the Jacobian. With `log_likelihood` it makes `log_density`."""

    def log_likelihood(self, z: Array, evidence: T_contra) -> Array:
        """The log-likelihood of the choices and the rewards at z."""

    def position(self, sample: Sample, evidence: T_contra, key: Array | None = None) -> Array:
        """A z that gives `sample`. What that leaves open is drawn with `key`, or else is 0."""


class Target(ABC):
    """The posterior of Eq. 3.1, as every sampler is given it.

    It is a pytree of arrays, which `jit`, `vmap` and `scan` accept. A sample is a dict by site
    name, with `theta` of shape `theta_shape`, the `inferred` sites, and in one task `belief` of
    shape (J, d).
    """

    model: ModelSpec
    rewards: Rewards
    actions: Options | None  # the arms' features, unless every decision brings its own
    is_structured: ClassVar[bool] = False  # whether it is an `Evidence`
    is_whole: ClassVar[bool] = False  # whether it is a user's whole model

    @property
    def has_factors(self) -> bool:
        """Whether its density has terms that are neither a prior nor a likelihood of data."""
        return False

    @property
    def user_model(self) -> Callable[..., None] | None:
        """The function that was given as `model=`, if one was."""
        return None

    # What a sampler needs.

    @property
    def dim(self) -> int:
        """d, the length of a task's θ."""
        return self.model.dim

    @property
    def theta_shape(self) -> tuple[int, ...]:
        """(d,), or with several tasks (T, d)."""
        return self.model.theta_shape

    @property
    @abstractmethod
    def inferred(self) -> tuple[str, ...]:
        """The sites beside `theta` and `belief` that a sample must have."""

    @property
    @abstractmethod
    def extras(self) -> tuple[str, ...]:
        """In words, what takes the model beyond a Gaussian times a log-concave likelihood."""

    @property
    def is_light(self) -> bool:
        """Whether its density and gradient are faster `fused`."""
        return False

    @property
    def is_small(self) -> bool:
        """Whether its factorisations call no LAPACK routine, and so can be `fused` too."""
        return False

    @abstractmethod
    def log_density(self, sample: Sample) -> Array:
        """log p(sample, data). An expert's `belief` is not read where λ is 0 or ∞."""

    @abstractmethod
    def log_likelihood(self, sample: Sample) -> Array:
        """log p(data | sample)."""

    def prior_sample(self, key: Array) -> Sample:
        """A draw of every site from the prior."""
        return self.completed(key, {})

    @abstractmethod
    def frame(
        self, previous: Frame | None = None, *, coordinates: str | None = None
    ) -> Frame[Self]:
        """A `Frame` to sample in.

        Given its own earlier frame this costs less, and nothing if the data are the same.
        `coordinates` are "model" or "whitened": by default those of `previous`, or else the latter.
        """

    @abstractmethod
    def mode_frame(self, previous: Frame | None = None) -> Frame[Self]:
        """Centred on the mode and whitened by the Hessian: z ~ N(0, I) is Laplace's method."""

    @abstractmethod
    def fingerprint(self) -> Array:
        """A few numbers that change with the data, for a sampler that keeps work in its state."""

    @abstractmethod
    def final(self) -> Self:
        """The same, with the promise that no reward will arrive between draws."""

    @property
    def typical(self) -> Parameters:
        """The fixed values, and the prior medians of the rest."""
        return running.constrain(self.model, jnp.zeros(len(self.model.places())))[0]

    def parameters(self, sample: Sites) -> Parameters:
        """The fixed values, with those of `sample` where they are inferred."""
        return running.parameters_of(self.model, sample)[0]

    def greediness(self, parameters: Parameters | None = None) -> Float[Array, " J"]:
        """From 0 where an expert's softmax is gentle to 1 where it is nearly an argmax."""
        model = self.model
        if parameters is None:
            parameters = model.fixed if model.blocks is None else self.typical
        error = priors.error_scale(parameters.lam, model.follows_prior, parameters.prior_scale)
        sd = priors.believed_sd(model.variances_at(parameters), parameters.prior_scale, error)
        decisiveness = jnp.where(parameters.lam > 0, parameters.beta, 0.0) * sd
        return 1 - 1 / (1 + (decisiveness / _NEARLY_ARGMAX) ** 2)

    def padded(self, *, spare_arms: int = 0) -> Self:
        """In a class of size, so that similar problems share a program."""
        return self

    def trimmed(self, samples: Mapping[str, S]) -> dict[str, S]:
        """Draws from `padded()`, with any leading axes, less what the padding added."""
        return dict(samples)

    def sized_for(self, num_draws: int) -> Self:
        """The target from which to keep so many draws. Too many are refused."""
        cells = num_draws * (math.prod(self.theta_shape) + self.dim * self.model.num_experts)
        limits.within(cells, 2 * limits.MAX_CELLS, "numbers in the draws", "take fewer draws")
        return self

    @abstractmethod
    def peak(self, sample: Sites) -> tuple[np.ndarray, bool]:
        """θ at the mode, with the parameters held at `sample`; and whether that was found."""

    # What a learner needs. These run on NumPy's arrays as well as while JAX traces.

    def check_online(self) -> None:
        """Raise if it cannot take new rewards."""
        return None

    def narrowed(self, width: int) -> Self:
        """The same posterior, where no expert was offered an option past the first `width`."""
        return self

    def with_rewards(self, rewards: Rewards) -> Self:
        return replace(self, rewards=rewards)  # type: ignore[type-var]

    def observe(self, rows: Rows, actions: Options | None) -> Self:
        """With more rewards. `actions` serve the rows that have no features."""
        return self.with_rewards(self.rewards.add(rows, actions))

    def discount(self, *, rewards: AnyArray | None = None, choices: AnyArray | None = None) -> Self:
        """With the weight of every reward, or of every choice, times a factor."""
        target = self if choices is None else self._with_choices_discounted(choices)
        return target if rewards is None else target.with_rewards(self.rewards.discounted(rewards))

    @property
    def can_redraw(self) -> bool:
        """Whether `redrawn` makes new values of θ, which then cost far less than a draw."""
        return False

    def redrawn(self, key: Array, sample: Sample, count: int) -> Float[Array, "count d"]:
        """Values of θ that follow the posterior if `sample` does, and keep its other parameters."""
        return jnp.tile(sample["theta"], (count, 1))

    @abstractmethod
    def _with_choices_discounted(self, factor: AnyArray) -> Self: ...

    @property
    @abstractmethod
    def is_linear(self) -> bool:
        """Whether `values` are the built-in family's mean at a·θ."""

    @property
    def value_sites(self) -> tuple[str, ...]:
        """The sites that `values` reads."""
        return ("theta",) if self.is_linear else ("theta", *self.model.reward_sites)

    def values(
        self, samples: Sites, options: Options, *, only_order: bool = False
    ) -> Float[AnyArray, "n ... K"]:
        """Each option's mean outcome at n draws. With `only_order`, any numbers in their order.

        θ is (n, d) or (n, M, d), and the options are (K, d) or (M, K, d). An axis M that both have
        pairs them.
        """
        if not self.is_linear:
            needed = {name: samples[name] for name in self.value_sites}
            return moments.of_rewards(self.model, needed, options).mean
        linear = moments.linear_values(samples["theta"], options)
        # Unlike click rates, a·θ never rounds to a tie.
        return linear if only_order else self.model.family.mean(linear, namespace(linear))

    # Predictions at one draw, in JAX.

    def completed(self, key: Array, sample: Sites) -> Sample:
        """`sample`, with the sites that it lacks and its entries of NaN drawn from the model."""
        supply = Supply(given=sample, revised=sample, key=key, fills_gaps=True, scores=False)
        return self.as_sample(running.run(self.model, self._table(), supply), keeps_all=True)

    def _table(self) -> Table:
        """Data on which the model has every one of its latent sites."""
        return Table()

    def as_sample(self, sites: Sample, *, keeps_all: bool = False) -> Sample:
        """Those of the model's sites that a draw keeps; with `keeps_all`, however large."""
        return {name: sites[name] for name in ("theta", "belief", *self.inferred)}

    def predicts_choices(self, sample: Sites) -> bool:
        """Whether `sample` says what the experts believe."""
        return "belief" in sample

    def observed(self, problem: Problem) -> dict[str, np.ndarray]:
        """The data of each observed site."""
        choices = np.concatenate([np.zeros(0, np.int64), *problem.chosen])
        data = {"choices": choices, "rewards": np.asarray(problem.rows.rewards)}
        return {name: x for name, x in data.items() if len(x)}

    def observations(
        self, sample: Sites, decisions: Decisions | None, pulls: Rows | None
    ) -> dict[str, Observation]:
        """Each observed site's distribution, and its data in these tables."""
        if not self.predicts_choices(sample):
            decisions = None
        # A belief that is NaN, as at λ = 0, is taken at its centre.
        no_errors = {"error": jnp.zeros((self.model.beliefs.num_drawn, self.dim))}
        given = no_errors | dict(sample)
        supply = Supply(given=given, revised=sample, key=random.key(0), scores=False)
        running.run(self.model, Table(self.actions, with_any_choices(decisions), pulls), supply)
        return supply.observations

    def chances(self, sample: Sites, decisions: Decisions) -> Float[Array, "N K"] | None:
        """The log chance of each option. None if the sample or the model does not say."""
        found = self.observations(sample, decisions, None)
        return log_chances(found["choices"].fn, decisions.width) if "choices" in found else None

    def pointwise(self, sample: Sites, decisions: Decisions | None, pulls: Rows | None) -> Sample:
        """Each row's log-likelihood, whatever its weight, by site."""
        found = self.observations(sample, decisions, pulls)
        return {name: _log_prob(site) for name, site in found.items()}

    def replicate(
        self, key: Array, sample: Sites, decisions: Decisions | None, pulls: Rows | None
    ) -> Sample:
        """New data for each row, by site. A reward is of the arm that its row has."""
        replicas = {}
        for number, (name, site) in enumerate(self.observations(sample, decisions, pulls).items()):
            replicas[name] = site.replica(random.fold_in(key, number))
        return replicas

    def prior_terms(self, sample: Sites) -> Sample:
        """`running.prior_terms` of each site: (2,), or a row for each expert or group."""
        model = self.model
        supply = Supply(given=sample, key=random.key(0), note=running.prior_terms, scores=False)
        running.run(model, self._table(), supply)
        terms = {name: x for (cohort, name), x in supply.notes.items() if cohort is None}
        for cohorts in (model.experts, model.groups):
            for name in {name for cohort in cohorts for name in cohort.centres}:
                terms[name] = joined(cohorts, [supply.notes.get((x.key, name)) for x in cohorts])
        return terms


def with_any_choices(decisions: Decisions | None) -> Decisions | None:
    """So that the site counts as observed, where only its distribution is wanted."""
    if decisions is None or decisions.choice is not None:
        return decisions
    return decisions._replace(choice=np.zeros(decisions.num_rows, int))


def _log_prob(site: Observation) -> Array:
    return site.fn.log_prob(jnp.asarray(site.value))


def fingerprint_of(*arrays: AnyArray) -> Float[Array, ""]:
    """A number that changes if any entry does."""
    values = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(arrays)])
    return (values * jnp.sqrt(2.0 + jnp.arange(len(values)))).sum()


def check_coordinates(coordinates: object) -> str:
    if not (isinstance(coordinates, str) and coordinates in COORDINATES):
        raise InputError(f"coordinates must be 'model' or 'whitened', not {coordinates!r}")
    return coordinates


def requested(coordinates: str | None, previous: Frame | None) -> tuple[str, Frame | None]:
    """The coordinates that a call of `Target.frame` asks for, and `previous` if it has the same."""
    before = "whitened" if previous is None else previous.coordinates
    coordinates = before if coordinates is None else check_coordinates(coordinates)
    note_coordinates(coordinates)
    return coordinates, previous if coordinates == before else None
