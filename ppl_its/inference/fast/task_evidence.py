"""The fast route's `Target` for several tasks: the model of `model/tasks.py` on counts and sums."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, random
from jax.scipy.stats import norm

from ppl_its.errors import SamplerError
from ppl_its.inference.fast.task_frame import TaskFrame
from ppl_its.inference.fast.task_statistics import Held, Index, TaskRewards
from ppl_its.inference.target import requested
from ppl_its.model import records, running, tasks
from ppl_its.model.handlers import Supply
from ppl_its.model.hyperpriors import draw_parameters
from ppl_its.model.model import people
from ppl_its.model.parameters import SITES, Parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.runtime.linalg import LIGHT, apply, log_determinant, pytree, static
from ppl_its.runtime.metering import counted

# From a site's name, and the mean and the sd of the entries that it moves, its standardised value.
# Both are in the coordinates where those entries are independent a priori.
Standardise = Callable[[str, Array, Array], Array]
_ERRORS = ("shared_error", "error")


class Unfolded(NamedTuple):
    """What follows from the parameters and the standardised sites."""

    standard: Sample
    theta: Array  # (T, d)
    lone: Array | None  # (P, d): β ϑ, for each of the evidence's lone choices
    repeated: Array | None  # and for each of its other beliefs


@pytree
class TaskEvidence:
    """Only the pairs of an expert and a task that occur have a belief, so its cost is linear."""

    model: ModelSpec
    cell_task: Index  # see `tasks.Cells`
    cell_group: Index
    lone: Held | None
    repeated: Held | None
    rewards: TaskRewards | None
    # (d, d) twice: the root of the repeated beliefs' errors and its inverse; (P, d, d) if they vary
    error_roots: tuple[Any, Any]
    level: Any  # (d,): a change of θ that adds 1 to every option's value; 0 if there is none
    learned: TaskFrame | None
    errors_follow_prior: bool = static()  # whether that root is the prior's
    keeps_errors: bool = static()  # in a sample. There are as many as rows, times the arms.
    is_small = False
    extras = ("several tasks",)

    @property
    def dim(self) -> int:
        return self.model.dim

    @property
    def theta_shape(self) -> tuple[int, int]:
        return self.model.num_tasks, self.dim

    @property
    def held(self) -> list[Held]:
        return [x for x in (self.lone, self.repeated) if x is not None]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the sites that are normal given the parameters."""
        model, dim = self.model, self.dim
        shapes = {
            "common": (dim,),
            "task_level": (model.num_tasks * ("level_spread" in model.shared.centres),),
            "lean": (model.num_experts * model.has_habits, dim),
            "theta": self.theta_shape,
            "shared_error": (len(self.cell_group.at), dim),
            "error": (len(self.repeated or ()), dim),
        }
        return {name: shape for name, shape in shapes.items() if shape[0]}

    @property
    def inferred(self) -> tuple[str, ...]:
        left_out = ("theta", *(() if self.keeps_errors else _ERRORS))
        parameters = (name for name in self.model.inferred if name != "shared_error")
        return *parameters, *(name for name in self.shapes if name not in left_out)

    @property
    def has_errors(self) -> bool:
        """Whether a sample has every site."""
        return self.keeps_errors or not self.shapes.keys() & _ERRORS

    @property
    def is_light(self) -> bool:
        rows = self.model.num_tasks + sum(len(x.counts) for x in self.held)
        return rows**2 * self.dim * self.model.width <= LIGHT

    def unfold(self, parameters: Parameters, standardise: Standardise) -> Unfolded:
        """The model from the top down, with each site's value from `standardise`."""
        model, shapes, standard = self.model, self.shapes, dict[str, Array]()
        scales, person = tasks.scales_of(model, parameters), people(model, parameters)

        def step(name: str, mean: Array, sd: Array) -> Array:
            standard[name] = standardise(name, mean, sd)
            return sd * standard[name]

        # Until the beliefs, all is L⁻¹ times a gap from `prior_mean`.
        ones = apply(model.prior_whitener, jnp.ones(self.dim))
        mean = parameters.prior_mean * ones
        mean = mean + step("common", mean, scales.common)
        if "lean" in shapes:
            lean = step("lean", mean, scales.lean[:, None])
        if "task_level" in shapes:
            level = (mean * ones).sum() / (ones**2).sum()
            mean = mean + step("task_level", level, scales.task_level)[:, None] * ones
        gap = mean + step("theta", mean, scales.theta)
        centres, shared = self.cell_task.take(gap), jnp.zeros((0, self.dim))
        if "shared_error" in shapes:
            sd = self.cell_group.take(scales.shared_error)[:, None]
            shared = step("shared_error", centres[: len(sd)], sd)
        shared = jnp.pad(shared, [(0, len(centres) - len(shared)), (0, 0)])
        centres = model.prior_mean + apply(model.prior_root, centres + shared)
        own: list[Any] = [apply(model.prior_root, lean)] if "lean" in shapes else []
        own += [] if model.lean is None else [model.lean]

        def believed(held: Held) -> Array:
            found = held.cell.take(centres)
            if own:
                found += held.expert.take(sum(own[1:], own[0]))
            if any("bias" not in cohort.centres for cohort in model.groups):  # Numbers may differ.
                lacking = held.expert.take(1 - model.loading.sum(0))[:, None]
                found -= lacking * held.cell.take(apply(model.prior_root, shared))
            return found

        lone = repeated = None
        if (held := self.lone) is not None:
            beta, spread = person.beta, person.beta * person.error_scale
            if jnp.ndim(held.variance):
                beta, spread = held.expert.take(beta), held.expert.take(spread)
                slope = beta * records.attenuation(spread, held.variance)
            else:  # One variance serves all rows, so each expert's slope is found once.
                slope = held.expert.take(beta * records.attenuation(spread, held.variance))
            lone = slope[:, None] * believed(held)
        if (held := self.repeated) is not None:
            (root, whitener), centre = self.error_roots, believed(held)
            sd = held.expert.take(person.error_scale)[:, None]
            error = step("error", apply(whitener, centre - model.prior_mean), sd)
            repeated = held.expert.take(person.beta)[:, None] * (centre + apply(root, error))
        return Unfolded(standard, model.prior_mean + apply(model.prior_root, gap), lone, repeated)

    def lapse(self, parameters: Parameters) -> Array | None:
        return parameters.lapse if any(x.lapses for x in self.model.experts) else None

    def log_likelihood_at(self, found: Unfolded, parameters: Parameters) -> Array:
        total, lapse, theta = jnp.zeros(()), self.lapse(parameters), counted(found.theta)
        if self.rewards is not None:
            total += self.rewards.log_likelihood(theta, parameters)
        if self.lone is not None and found.lone is not None:
            total += self.lone.log_likelihood(found.lone, lapse, lone=True)
        if self.repeated is not None and found.repeated is not None:
            total += self.repeated.log_likelihood(found.repeated, lapse, lone=False)
        return total

    def sample(self, found: Unfolded, parameters: Parameters) -> Sample:
        """The model's sites, and β and λ however they came about."""
        values = {name: getattr(parameters, name) for name in SITES}
        values |= parameters.own | parameters.personal | found.standard | {"theta": found.theta}
        derived = ("beta", "lam") * ("signal" in values)
        return {name: values[name] for name in ("theta", *derived, *self.inferred)}

    def at_sample(self, sample: Sample) -> tuple[Unfolded, Parameters, Array]:
        """With the parameters' log prior density."""
        if missing := [name for name in self.shapes if name not in sample]:
            raise SamplerError(f"the sample lacks the model's site {missing[0]!r}")
        parameters, density = running.parameters_of(self.model, sample)
        gap = apply(self.model.prior_whitener, sample["theta"] - self.model.prior_mean)

        def given(name: str, mean: Array, sd: Array) -> Array:
            return (gap - mean) / sd if name == "theta" else sample[name]

        return self.unfold(parameters, given), parameters, density

    def log_density(self, sample: Sample) -> Array:
        found, parameters, density = self.at_sample(sample)
        # θ alone is a site as it is, and not standardised.
        sd = tasks.scales_of(self.model, parameters).theta
        volume = self.dim * jnp.log(sd) + log_determinant(self.model.prior_root)
        density += sum(norm.logpdf(x).sum() for x in found.standard.values())
        return density - self.model.num_tasks * volume + self.log_likelihood_at(found, parameters)

    def log_likelihood(self, sample: Sample) -> Array:
        return self.log_likelihood_at(*self.at_sample(sample)[:2])

    def prior_sample(self, key: Array) -> Sample:
        keys = dict(zip(("", *self.shapes), random.split(key, 1 + len(self.shapes)), strict=True))
        with Supply(key=keys[""]):
            parameters = draw_parameters(self.model)
        found = self.unfold(
            parameters, lambda name, *_: random.normal(keys[name], self.shapes[name])
        )
        return replace(self, keeps_errors=True).sample(found, parameters)

    def frame(self, previous: Any = None, *, coordinates: str | None = None) -> TaskFrame:
        coordinates, previous = requested(coordinates, previous)
        if previous is not None:
            return previous
        return self.learned if coordinates == "whitened" and self.learned else TaskFrame.plain(self)

    def mode_frame(self, previous: Any = None) -> TaskFrame:
        raise SamplerError("a hierarchy over tasks has no useful mode; use sampler='nuts'")

    def fingerprint(self) -> Array:
        return jnp.zeros(2)  # Its data never change.

    def final(self) -> "TaskEvidence":
        return self
