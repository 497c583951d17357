"""The package's model on its flat tables, whatever `model/model.py` says."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jaxtyping import Float

from ppl_its.errors import SamplerError
from ppl_its.inference.general import Densities, GeneralTarget, TwoModes
from ppl_its.inference.newton import climb
from ppl_its.inference.rewards import Pulls, Rewards
from ppl_its.inference.target import Frame, Sites, with_any_choices
from ppl_its.model import priors, running, shapes
from ppl_its.model.handlers import Message, log_chance_of_counts
from ppl_its.model.hyperpriors import theta_prior
from ppl_its.model.parameters import Parameters
from ppl_its.model.spec import ModelSpec, Sample
from ppl_its.model.supply import Supply
from ppl_its.problem import Decisions, Table, limits
from ppl_its.problem.table import Answers, Options, Silences
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.compiling import float64, result_shapes
from ppl_its.runtime.linalg import LIGHT
from ppl_its.runtime.metering import counted
from ppl_its.runtime.pytrees import pytree, static

# Across tasks there are as many of these as rows, times the arms. So many numbers of them are kept.
_ERRORS = ("shared_error", "error")
_MOST_ERRORS = 10_000_000


class Latent(NamedTuple):
    """A site that is no parameter."""

    cohort: Hashable  # its `key`, or None
    name: str
    shape: tuple[int, ...]


@float64
def latent_sites(spec: ModelSpec, table: Table) -> tuple[Latent, ...]:
    """Found by running the model on shapes alone."""
    found = result_shapes(_latent_values, None, spec, table)
    return tuple(Latent(x.cohort, x.name, x.value.shape) for x in found)


@pytree
class _Found:
    value: Array
    cohort: Hashable = static()
    name: str = static()


def _latent_values(_: None, spec: ModelSpec, table: Table) -> list[_Found]:
    parameters = running.constrain(spec, jnp.zeros(len(spec.places())))[0]
    supply = Supply(key=random.key(0), note=lambda site: site["value"], scores=False)
    running.run(spec, table, supply, parameters)
    return [_Found(value, cohort, name) for (cohort, name), value in supply.notes.items()]


@pytree
class TableTarget(GeneralTarget):
    """`free` holds the standardised parameters, and then each of the `latent` sites."""

    model: ModelSpec
    rewards: Rewards
    actions: Options | None
    decisions: Decisions
    # Where alike decisions share a row, how often each option was chosen there.
    counts: Float[AnyArray, "N K"] | None
    answers: Answers | None
    silences: Silences | None
    choice_weight: AnyArray
    settled: Frame | None
    latent: tuple[Latent, ...] = static()
    sums_apply: bool = static()
    # In place of the general frame, if the model has a better one.
    learn_frame: Callable[["TableTarget"], Frame] | None = static()
    keeps_errors: bool = static()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the latent sites outside any cohort."""
        return {site.name: site.shape for site in self.latent if site.cohort is None}

    @property
    def inferred(self) -> tuple[str, ...]:
        return self._sites_of_a_draw(keeps_errors=self.keeps_errors)

    def _sites_of_a_draw(self, *, keeps_errors: bool) -> tuple[str, ...]:
        left_out = {"theta"}
        if not self.model.num_tasks:  # There, a draw has each belief in place of its error.
            left_out.add("error")
        elif not keeps_errors:
            left_out.update(_ERRORS)
        others = (name for name in self.shapes if name not in left_out)
        return *self.model.parameter_sites, *others

    @property
    def extras(self) -> tuple[str, ...]:
        return self.model.extras or ("a model that is run row by row",)

    @property
    def is_light(self) -> bool:
        rows = self.model.num_tasks + self.decisions.num_rows
        return self.learn_frame is not None and rows**2 * self.dim * self.model.width <= LIGHT

    @property
    def is_linear(self) -> bool:
        return self.sums_apply and self.model.family.part is None and self.model.is_linear

    @property
    def value_sites(self) -> tuple[str, ...]:
        if self.sums_apply:
            return super().value_sites
        of_experts = ("fashion", "lean", *_ERRORS)
        others = (name for name in self.shapes if name not in of_experts)
        return *self.model.shared.centres, *others

    def as_sample(self, sites: Sample, *, keeps_all: bool = False) -> Sample:
        model = self.model
        names = ["theta"]
        if not model.num_tasks or model.beliefs.cohorts:
            names.append("belief")
        if "signal" in model.parameter_sites:  # β and λ follow from it.
            names += ["beta", "lam"]
        names += self._sites_of_a_draw(keeps_errors=keeps_all or self.keeps_errors)
        return {name: sites[name] for name in names}

    def predicts_choices(self, sample: Sites) -> bool:
        if not self.model.num_tasks:
            return "belief" in sample
        return all(site.name in sample for site in self.latent)

    def sized_for(self, num_draws: int) -> "TableTarget":
        sizes = {name: num_draws * math.prod(shape) for name, shape in self.shapes.items()}
        errors = sum(sizes.get(name, 0) for name in _ERRORS)
        keeps_errors = errors <= _MOST_ERRORS or not self.model.num_tasks
        cells = sum(sizes.values()) - (0 if keeps_errors else errors)
        limits.within(cells, 4 * limits.MAX_CELLS, "numbers in the draws", "take fewer draws")
        return self if keeps_errors else replace(self, keeps_errors=False)

    def heard_weights(self) -> Float[Array, " N"]:
        """Of the decisions. At λ = 0 they bear on nothing that is sampled."""
        is_heard = jnp.asarray(self.model.fixed.lam)[self.decisions.expert] > 0
        return self.choice_weight * is_heard * self.decisions.weights

    def run(self, parameters: Parameters, supply: Supply) -> Densities:
        """The model on the data, at these parameters and at the sites that `supply` gives."""
        weights = self.heard_weights()
        table = self._table()._replace(answers=self.answers, silences=self.silences)
        table = table._replace(decisions=with_any_choices(self.decisions._replace(weight=weights)))

        if self.counts is not None:
            counted_choices = partial(_at_counts, weights[:, None] * self.counts)
            supply.placed = {**supply.placed, "choices": counted_choices}
        sites = running.run(self.model, table, supply, parameters)
        log_likelihood = supply.log_likelihood
        if self.rewards.is_summed:
            log_likelihood += self.rewards.log_likelihood(
                sites["theta"], parameters.with_task_scales(sites)
            )
        return Densities(self.as_sample(sites), supply.log_density, counted(log_likelihood))

    def _table(self) -> Table:
        pulls = None if self.rewards.is_summed else self.pulls.table()
        return Table(self.actions, with_any_choices(self.decisions), pulls)

    @property
    def pulls(self) -> Pulls:
        assert isinstance(self.rewards, Pulls)
        return self.rewards

    def evaluate(self, free: Array) -> Densities:
        count = len(self.model.places())
        parameters, log_prior = running.constrain(self.model, free[:count])
        found = self.run(parameters, self._supply_of(free[count:]))
        return found._replace(log_prior=log_prior + found.log_prior)

    def _supply_of(self, vector: Array) -> Supply:
        free: Sample = {}
        by_cohort: dict[Hashable, Sample] = {}
        start = 0
        for cohort, name, shape in self.latent:
            place = free if cohort is None else by_cohort.setdefault(cohort, {})
            place[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return Supply(free=free, free_by_cohort=by_cohort, convert=running.from_coordinates)

    def unconstrained(self, sample: Sample) -> Array:
        parameters = self.parameters(sample)
        supply = self._supply_at(sample, parameters)
        supply.note = running.to_coordinates
        self.run(parameters, supply)
        found = supply.notes
        if "error" in supply.placed and "error" in self.shapes:
            found[None, "error"] = supply.values["error"]
        parts = [found[site.cohort, site.name].ravel() for site in self.latent]
        return jnp.concatenate([running.standardise(self.model, sample), *parts])

    def start(self) -> Array:
        parts = [jnp.zeros(len(self.model.places()))]
        for site in self.latent:
            part = jnp.zeros(site.shape)
            if site.name == "theta":
                part += shapes.location(theta_prior(self.model, self.typical))
            parts.append(part.ravel())
        return jnp.concatenate(parts)

    def log_density(self, sample: Sample) -> Array:
        parameters, log_prior = running.parameters_of(self.model, sample)
        found = self.run(parameters, self._supply_at(sample, parameters))
        return log_prior + found.log_prior + found.log_likelihood

    def log_likelihood(self, sample: Sample) -> Array:
        parameters = self.parameters(sample)
        return self.run(parameters, self._supply_at(sample, parameters)).log_likelihood

    def require_every_site(self, sample: Sample) -> None:
        for name in self._sites_of_a_draw(keeps_errors=True):
            if name not in sample:
                raise SamplerError(f"the sample lacks the model's site {name!r}")

    def _supply_at(self, sample: Sample, parameters: Parameters) -> Supply:
        self.require_every_site(sample)
        if self.model.num_tasks:
            return Supply(given=sample)
        return running.supply_of_beliefs(self.model, parameters, sample)

    @property
    def two_modes(self) -> TwoModes:
        entries = [
            entry
            for cohort, name, at in self.model.coordinates()
            if name == "lapse" and cohort.has_long_logs
            for entry in range(at.start, at.stop)
        ]
        usual, never_looks = priors.LAPSE_LOGITS
        return TwoModes(tuple(entries), 0.0, (never_looks - usual) / priors.LAPSE_UNIT)

    def funnels(self) -> tuple[int, ...]:
        model = self.model
        names = [
            "prior_scale",
            "common_share",
            "level_spread",
            "block_scale",
            "noise_spread",
            "task_spread",
        ]
        if model.prior is not None:
            names += model.prior.names
        return model.places(*names)

    def fit_frame(self, previous: Frame | None) -> Frame:
        if self.learn_frame is None:
            return super().fit_frame(previous)
        return self.learn_frame(self) if previous is None else previous

    def peak(self, sample: Sites) -> tuple[np.ndarray, bool]:
        parameters = {name: sample[name] for name in self.model.parameter_sites}
        size = sum(math.prod(site.shape) for site in self.latent)
        return climb(_given_parameters, np.zeros(size), self, parameters)


def _at_counts(counts: Float[Array, "N K"], site: Message) -> tuple[Array, Array]:
    return site["value"], log_chance_of_counts(site["fn"], counts).sum()


def _given_parameters(x: Array, target: TableTarget, sample: Sample) -> tuple[Array, Array]:
    free = target.start()[len(target.model.places()) :] + x
    found = target.evaluate(jnp.concatenate([running.standardise(target.model, sample), free]))
    return found.log_prior + found.log_likelihood, found.sample["theta"]
