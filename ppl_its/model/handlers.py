"""The handlers under which the package runs the program, and its two loops over experts."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, random
from numpyro.primitives import Messenger

from ppl_its.model import shapes
from ppl_its.model.spec import Cohort

# Calls `function(row)` for each member of a cohort, and stacks the results.
Each = Callable[[Callable[[Any], Any], Cohort, Any], Any]
Convert = Callable[[str, Any, Any], tuple[Array, Array]]


def _from_free(name: str, fn: Any, free: Array) -> tuple[Array, Array]:
    return shapes.from_free(fn, free)


class Supply(Messenger):
    """Gives each site its value, notes its log density, and hides it from all other handlers.

    Args:
        given: values by site. Those of a cohort's sites have a row for every expert or group.
        free: coordinates by site, which `convert` turns into a value and a log density. Those of
            a cohort's sites are under its `key`, with a row for each member.
        key: draws whatever is neither given nor free.
    """

    def __init__(
        self,
        *,
        given: Mapping[str, Any] | None = None,
        free: Mapping[Any, Any] | None = None,
        convert: Convert = _from_free,
        key: Array | None = None,
    ) -> None:
        super().__init__()
        self.given, self.free, self.convert, self.key = given or {}, free or {}, convert, key
        self.values: dict[str, Array] = {}
        self.log_density: Array = jnp.zeros(())
        # For each given site, its cohort if it has one, its name and its `prior_terms`.
        self.terms: list[tuple[Cohort | None, str, Array]] = []

    def __enter__(self) -> "Supply":
        super().__enter__()
        return self

    def process_message(self, message: dict[str, Any]) -> None:
        message["stop"] = True
        if message["type"] != "sample":
            return
        name, fn = message["name"], message["fn"].expand_by(message["kwargs"]["sample_shape"])
        if name in self.free:
            value, density = self.convert(name, fn, self.free[name])
        else:
            value = self.given[name] if name in self.given else fn.sample(self._next_key())
            density = fn.log_prob(value).sum()
            self.terms.append((None, name, prior_terms(fn, value, message["infer"])))
        message["value"] = self.values[name] = value
        self.log_density += density

    def each(self, function: Callable[[Any], Any], cohort: Cohort, rows: Any) -> Any:
        """All members at once, so that a crowd compiles as fast as one expert does."""

        def member(row: Any, given: Any, free: Any, key: Array | None) -> tuple:
            with Supply(given=given, free=free, convert=self.convert, key=key) as inner:
                result = function(row)
            return result, inner.log_density, {name: x for _, name, x in inner.terms}

        given = cohort.rows({k: x for k, x in self.given.items() if k in cohort.sites})
        count = len(cohort.members)
        keys = None if self.key is None else random.split(self._next_key(), count)
        # JAX 0.12 fails when a NumPy array goes through `vmap` to a function with its own gradient.
        arguments = jax.tree.map(jnp.asarray, (rows, given, self.free.get(cohort.key, {}), keys))
        result, densities, terms = jax.vmap(member, axis_size=count)(*arguments)
        self.log_density += densities.sum()
        self.terms += [(cohort, name, x) for name, x in terms.items()]
        return result

    def _next_key(self) -> Array:
        assert self.key is not None, "a site has no value"
        self.key, key = random.split(self.key)
        return key


def prior_terms(fn: Any, value: Array, infer: Mapping[str, Any]) -> Array:
    """(2,): a site's log prior, and a number that changes only if its prior depends on other sites.

    A site that is marked `unitless` is taken before the last step, which only gives it its unit.
    """
    if infer.get("unitless"):
        for transform in reversed(fn.transforms):
            value = transform.inv(value)
        fn = fn.base_dist
    sizes = (jnp.arcsinh(jnp.asarray(x, float)) for x in jax.tree.leaves(fn))
    mark = sum(jnp.where(jnp.isfinite(x), x, 0.0).sum() for x in sizes)
    return jnp.stack([fn.log_prob(value).sum(), mark + jnp.zeros(())])


def one_by_one(function: Callable[[Any], Any], cohort: Cohort, rows: Any) -> Any:
    """Each member in turn, with sites of its own that any NumPyro handler can see."""
    results = []
    for at, member in enumerate(cohort.members):
        with _Suffix(f"_{member}"):
            results.append(function(jax.tree.map(lambda x, at=at: x[at], rows)))
    return jax.tree.map(lambda *xs: jnp.stack(xs), *results)


class _Suffix(Messenger):
    def __init__(self, suffix: str) -> None:
        super().__init__()
        self.suffix = suffix

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample":
            message["name"] += self.suffix
