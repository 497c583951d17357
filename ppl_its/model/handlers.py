"""The model's loop over experts, and the effect handler under which the package runs the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, random
from numpyro.primitives import Messenger, apply_stack

from ppl_its.model import shapes
from ppl_its.model.spec import Cohort, Sample, joined

# From a site's name, distribution and coordinates, its value and the coordinates' log density.
Convert = Callable[[str, Any, Any], tuple[Array, Array]]
Note = Callable[[dict[str, Any]], Array]  # of a site's message


def for_each(cohorts: Sequence[Cohort], function: Callable[..., Sample], *rows: Any) -> Sample:
    """A plate over experts, or groups: `function(cohort, *row)` for each, with the results stacked.

    `numpyro.plate` cannot serve, since they may differ in their priors, their choice rules and the
    lengths of their logs. Under NumPyro's own handlers this is a loop, and member j's sites end in
    `_j`. Under `Supply` it is a `vmap` over each cohort, so a crowd compiles as fast as one expert.
    """
    message = {"type": "for_each", "fn": _one_by_one, "kwargs": {}, "value": None}
    return apply_stack(message | {"args": (cohorts, function, rows)})["value"]


def _one_by_one(cohorts: Sequence[Cohort], function: Callable[..., Sample], rows: tuple) -> Sample:
    members = sorted((j, at, x) for x in cohorts for at, j in enumerate(x.members))
    results = []
    for j, at, cohort in members:
        with _Suffix(f"_{j}"):
            results.append(function(_row(cohort, at), *_row(rows, j)))
    stacked = {}
    for name in sorted({name for result in results for name in result}):
        found = [result.get(name) for result in results]
        # Logs of different lengths cannot be stacked.
        if len(sizes := {jnp.shape(x) for x in found if x is not None}) == 1:
            missing = jnp.full(sizes.pop(), jnp.nan)
            stacked[name] = jnp.stack([missing if x is None else x for x in found])
    return stacked


def _row(tree: Any, at: int) -> Any:
    return jax.tree.map(lambda x: x[at], tree)


class _Suffix(Messenger):
    def __init__(self, suffix: str) -> None:
        super().__init__()
        self.suffix = suffix

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] in ("sample", "plate"):
            message["name"] += self.suffix
            plates = message["cond_indep_stack"]
            plates[:] = [plate._replace(name=plate.name + self.suffix) for plate in plates]


def _from_free(name: str, fn: Any, free: Array) -> tuple[Array, Array]:
    return shapes.from_free(fn, free)


class Supply(Messenger):
    """Gives each site its value, notes its log density, and hides it from all other handlers.

    Args:
        given: values by site. Those of a cohort's sites have a row for every expert or group.
        free: coordinates by site, which `convert` turns into a value and a log density. They are
            laid out as `given` is, or stand under a cohort's `key` with a row for each member.
        key: draws whatever is neither given nor free.
        note: what to keep in `notes` of each site that is not free.
    """

    def __init__(
        self,
        *,
        given: Mapping[str, Any] | None = None,
        free: Mapping[Any, Any] | None = None,
        convert: Convert = _from_free,
        key: Array | None = None,
        note: Note | None = None,
    ) -> None:
        super().__init__()
        self.given, self.free, self.convert, self.key = given or {}, free or {}, convert, key
        self.note = note
        self.values: dict[str, Array] = {}
        self.log_density: Array = jnp.zeros(())
        self.by_member: dict[Any, Array] = {}  # its terms, by the `key` of a cohort
        # By the `key` of the site's cohort, if it has one, and its name.
        self.notes: dict[tuple[Any, str], Array] = {}

    def __enter__(self) -> "Supply":
        super().__enter__()
        return self

    def process_message(self, message: dict[str, Any]) -> None:
        message["stop"] = True
        if message["type"] == "for_each":
            message["fn"] = self._all_at_once
        if message["type"] != "sample":
            return
        name, fn = message["name"], message["fn"].expand_by(message["kwargs"]["sample_shape"])
        if name in self.free:
            value, density = self.convert(name, fn, self.free[name])
        else:
            value = self.given[name] if name in self.given else fn.sample(self._next_key())
            density = fn.log_prob(value).sum()
            if self.note is not None:
                self.notes[None, name] = self.note(message | {"fn": fn, "value": value})
        message["value"] = self.values[name] = value
        self.log_density += density

    def _all_at_once(
        self, cohorts: Sequence[Cohort], function: Callable[..., Sample], rows: tuple
    ) -> Sample:
        def member(cohort: Cohort, row: tuple, given: Any, free: Any, key: Array | None) -> tuple:
            with Supply(
                given=given, free=free, convert=self.convert, key=key, note=self.note
            ) as inner:
                result = function(cohort, *row)
            return result, inner.log_density, {name: x for (_, name), x in inner.notes.items()}

        results = []
        for cohort in cohorts:
            given, free = (
                cohort.rows({name: x for name, x in values.items() if name in cohort.sites})
                for values in (self.given, self.free)
            )
            free, count = free | self.free.get(cohort.key, {}), len(cohort.members)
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


def prior_terms(site: dict[str, Any]) -> Array:
    """(2,): a site's log prior, and a number that changes only if its prior depends on other sites.

    A site that is marked `standardised` is taken before its transforms. Other sites only shift it
    there, so a power of its density is still the same model, with a wider or a narrower prior.
    """
    fn, value = site["fn"], site["value"]
    if site["infer"].get("standardised"):
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        return jnp.stack([fn.base_dist.log_prob(value).sum(), 0.0])
    sizes = (jnp.arcsinh(jnp.asarray(x, float)) for x in jax.tree.leaves(fn))
    mark = sum(jnp.where(jnp.isfinite(x), x, 0.0).sum() for x in sizes)
    return jnp.stack([fn.log_prob(value).sum(), mark + jnp.zeros(())])
