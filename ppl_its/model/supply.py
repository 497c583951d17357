"""The effect handler under which the package runs the model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, random
from numpyro.primitives import Messenger

from ppl_its.model import shapes
from ppl_its.model.handlers import Message, log_chance_of_counts
from ppl_its.model.spec import Cohort, Sample, joined
from ppl_its.runtime.arrays import AnyArray

# From a site's name, distribution and coordinates, its value and the coordinates' log density.
Convert: TypeAlias = Callable[..., tuple[Array, Array]]
Note: TypeAlias = Callable[[Message], Array]
# A site's cohort's `key`, or None if it belongs to the whole problem; and its name.
Address: TypeAlias = tuple[Hashable, str]


class Observation(NamedTuple):
    """An observed site."""

    fn: dist.Distribution
    value: Array

    def replica(self, key: Array) -> Array:
        """New data, in the shape of these."""
        rows = jnp.shape(self.value)[: jnp.ndim(self.value) - self.fn.event_dim]
        return self.fn.expand(jnp.broadcast_shapes(rows, self.fn.batch_shape)).sample(key)


def _from_free(name: str, fn: dist.Distribution, free: Array) -> tuple[Array, Array]:
    return shapes.from_free(fn, free)


@dataclass(eq=False, kw_only=True)
class Supply(Messenger):
    """Gives each site its value, notes its log density, and hides it from all other handlers.

    Attributes:
        given: values by site. Those of a cohort's sites have a row for every expert or group.
        free: coordinates by site, laid out likewise, which `convert` turns into a value and a log
            density.
        free_by_cohort: the same under a cohort's `key`, with a row for each member.
        placed: functions by site, from its message to its value and a log density.
        revised: values that replace those of deterministic sites, wherever they are not NaN.
        key: draws every other site, and with `fills_gaps` each entry of `given` that is NaN.
        note: what to keep in `notes` of each site that is given or drawn.
        scores: False to leave the log densities at 0.
    """

    given: Mapping[str, AnyArray] = field(default_factory=dict)
    free: Mapping[str, object] = field(default_factory=dict)
    free_by_cohort: Mapping[Hashable, Sample] = field(default_factory=dict)
    convert: Convert = _from_free
    placed: Mapping[str, Callable[[Message], tuple[Array, Array]]] = field(default_factory=dict)
    revised: Mapping[str, AnyArray] = field(default_factory=dict)
    key: Array | None = None
    fills_gaps: bool = False
    note: Note | None = None
    scores: bool = True

    def __post_init__(self) -> None:
        super().__init__()
        self.values: Sample = {}  # of the latent and the deterministic sites outside any cohort
        self.observations: dict[str, Observation] = {}
        self.log_density: Array = jnp.zeros(())  # of the latent sites
        self.log_likelihood: Array = jnp.zeros(())  # of the observed ones
        self.by_member: dict[Hashable, Array] = {}  # terms of `log_density`, by a cohort's `key`
        self.notes: dict[Address, Array] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def process_message(self, message: Message) -> None:
        message["stop"] = True
        if message["type"] == "for_each":
            message["fn"] = self._all_at_once
        elif message["type"] == "deterministic":
            message["value"] = self._revised(message["name"], message["value"])
            self.values[message["name"]] = message["value"]
        elif message["type"] == "sample" and message["is_observed"]:
            self._observe(message)
        elif message["type"] == "sample":
            fn = message["fn"].expand_by(message["kwargs"]["sample_shape"])
            message["value"], density = self._latent(message | {"fn": fn})
            self.values[message["name"]] = message["value"]
            self.log_density += density

    def _revised(self, name: str, value: Array) -> Array:
        if name not in self.revised:
            return value
        return jnp.where(jnp.isnan(self.revised[name]), value, self.revised[name])

    def _observe(self, site: Message) -> None:
        name, fn, value = site["name"], site["fn"], site["value"]
        self.observations[name] = Observation(fn, value)
        if name in self.placed:
            self.log_likelihood += self.placed[name](site)[1]
        elif self.scores:
            self.log_likelihood += _weighted_log_prob(fn, value, site["scale"])

    def _latent(self, site: Message) -> tuple[Array, Array]:
        name, fn = site["name"], site["fn"]
        if name in self.placed:
            return self.placed[name](site)
        if name in self.free:
            return self.convert(name, fn, self.free[name])
        value = self.given[name] if name in self.given else fn.sample(self._next_key())
        if self.fills_gaps and name in self.given:
            value = jnp.where(jnp.isnan(value), fn.sample(self._next_key()), value)
        if self.note is not None:
            self.notes[None, name] = self.note(site | {"value": value})
        return jnp.asarray(value), fn.log_prob(value).sum() if self.scores else jnp.zeros(())

    def _all_at_once(
        self, cohorts: Sequence[Cohort], function: Callable[..., Sample], rows: tuple
    ) -> Sample:
        def member(
            cohort: Cohort, row: tuple, given: Sample, free: Sample, key: Array | None
        ) -> tuple[Sample, Array, Sample]:
            with replace(self, given=given, free=free, key=key, placed={}) as inner:
                result = function(cohort, *row)
            notes = {name: x for (_, name), x in inner.notes.items()}
            return result, inner.log_density, notes

        results = []
        for cohort in cohorts:
            given = cohort.rows({k: x for k, x in self.given.items() if k in cohort.sites})
            free = cohort.rows({k: x for k, x in self.free.items() if k in cohort.sites})
            free |= self.free_by_cohort.get(cohort.key, {})
            count = len(cohort.members)
            keys = None if self.key is None else random.split(self._next_key(), count)
            # JAX 0.12 fails if `vmap` hands a NumPy array to a function with its own gradient.
            arguments = jax.tree.map(jnp.asarray, (cohort, cohort.rows(rows), given, free, keys))
            result, densities, notes = jax.vmap(member, axis_size=count)(*arguments)
            self.log_density += densities.sum()
            self.by_member[cohort.key] = densities
            self.notes |= {(cohort.key, name): x for name, x in notes.items()}
            results.append(result)
        names = sorted({name for result in results for name in result})
        return {name: joined(cohorts, [x.get(name) for x in results]) for name in names}

    def _next_key(self) -> Array:
        assert self.key is not None, "a site has no value"
        self.key, key = random.split(self.key)
        return key


def _weighted_log_prob(fn: dist.Distribution, value: Array, weights: Array | None) -> Array:
    if isinstance(fn, dist.CategoricalLogits | dist.CategoricalProbs):
        counts = jax.nn.one_hot(value, fn.probs.shape[-1])
        if weights is not None:
            counts *= jnp.asarray(weights)[..., None]
        return log_chance_of_counts(fn, counts, one_each=True).sum()
    if weights is None:
        return fn.log_prob(value).sum()
    # A spare row may hold a value that is impossible, and its NaN would spoil the gradient.
    value = jnp.where(weights > 0, value, fn.support.feasible_like(jnp.asarray(value)))
    return jnp.where(weights > 0, weights * fn.log_prob(value), 0.0).sum()
