"""The model's loops over experts, in the forms that NumPyro's plates cannot give."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float, Int
from numpyro.primitives import Messenger, apply_stack

from ppl_its.model.parameters import Person
from ppl_its.model.priors import standard_normal
from ppl_its.model.spec import Cohort, Sample
from ppl_its.runtime.arrays import AnyArray

T = TypeVar("T")
Message: TypeAlias = dict[str, Any]  # what NumPyro's handlers are told of a site
Rule: TypeAlias = Callable[[Cohort, Person, Array, Array], dist.Distribution]


def noise(name: str, rows: int | None, dim: int, **context: Array) -> Float[Array, "*rows dim"]:
    """A standard normal site, which the model then scales.

    Handlers find the `context` in the site's `infer`: with it, a frame can undo that scaling.
    """
    if rows == 0:
        return jnp.zeros((0, dim))
    shape = () if rows is None else (rows,)
    infer = {"is_noise": True, **context}
    return numpyro.sample(name, standard_normal(dim), sample_shape=shape, infer=infer)


def repeated(weights: Float[AnyArray, " n"] | None) -> AbstractContextManager[object]:
    """Let each row of the sites inside count so many times."""
    return nullcontext() if weights is None else _Weighted(weights)


class _Weighted(Messenger):
    """NumPyro's `scale` refuses the weight 0, which a spare row has."""

    def __init__(self, weights: Float[AnyArray, " n"]) -> None:
        super().__init__()
        self.weights = weights

    def process_message(self, message: Message) -> None:
        if message["type"] == "sample":
            scale = message["scale"]
            message["scale"] = self.weights if scale is None else scale * self.weights


def for_each(cohorts: Sequence[Cohort], function: Callable[..., Sample], *rows: object) -> Sample:
    """A plate over experts, or groups: `function(cohort, *row)` for each, with the results stacked.

    `numpyro.plate` cannot serve, since they may differ in their priors and their parts. Under
    NumPyro's own handlers this is a loop, and member j's sites end in `_j`. Under `Supply` it is a
    `vmap` over each cohort, so a crowd compiles as fast as one expert.
    """
    message = {"type": "for_each", "fn": _one_by_one, "kwargs": {}, "value": None}
    return apply_stack(message | {"args": (cohorts, function, rows)})["value"]


def _one_by_one(cohorts: Sequence[Cohort], function: Callable[..., Sample], rows: tuple) -> Sample:
    by_member = {}
    for cohort in cohorts:
        for place, member in enumerate(cohort.members):
            by_member[member] = _row(cohort, place)
    results = []
    for member in sorted(by_member):
        with _Suffix(f"_{member}"):
            results.append(function(by_member[member], *_row(rows, member)))
    examples = {name: x for result in results for name, x in result.items()}
    stacked = {}
    for name in sorted(examples):
        missing = jnp.full(jnp.shape(examples[name]), jnp.nan)
        stacked[name] = jnp.stack([result.get(name, missing) for result in results])
    return stacked


def _row(tree: T, at: int) -> T:
    return jax.tree.map(lambda x: x[at], tree)


class _Suffix(Messenger):
    def __init__(self, suffix: str) -> None:
        super().__init__()
        self.suffix = suffix

    def process_message(self, message: Message) -> None:
        if message["type"] in ("sample", "plate"):
            message["name"] += self.suffix
            plates = message["cond_indep_stack"]
            plates[:] = [plate._replace(name=plate.name + self.suffix) for plate in plates]


def for_rules(
    cohorts: Sequence[Cohort],
    rule: Rule,
    expert: Int[AnyArray, " N"],
    person: Person,
    logits: Float[Array, "N ... K"],
    offered: Bool[AnyArray, "N ... K"] | None,
) -> dist.Distribution:
    """One distribution over the options of N rows, each of which follows its `expert`'s rule."""
    offered = jnp.broadcast_to(True if offered is None else offered, logits.shape)
    by_rule: dict[object, list[Cohort]] = {}
    for cohort in cohorts:
        by_rule.setdefault((cohort.choice, cohort.lapses), []).append(cohort)
    if len(by_rule) == 1 and cohorts[0].choice is None:
        spread = jax.tree.map(lambda x: _along_rows(x, logits.ndim - 1), person)
        return rule(cohorts[0], spread, logits, offered)

    table = jnp.zeros(logits.shape)
    for alike in by_rule.values():
        follows = np.zeros(sum(len(cohort.members) for cohort in cohorts), bool)
        follows[[member for cohort in alike for member in cohort.members]] = True
        applies = jnp.asarray(follows)[expert]
        found = _under_one_rule(alike[0], rule, applies, person, logits, offered)
        table = jnp.where(_along_rows(applies, logits.ndim), found, table)
    return dist.Categorical(logits=table)


def _under_one_rule(
    cohort: Cohort, rule: Rule, applies: Array, person: Person, logits: Array, offered: Array
) -> Float[Array, "N ... K"]:
    """The log chances in every row, of which only those where the rule `applies` mean anything."""

    def own_or_borrowed(x: Array) -> Array:
        # The other rows lack this rule's parameters, and their NaN would spoil the gradient.
        borrowed = jax.lax.stop_gradient(jnp.nanmax(x, axis=0, keepdims=True))
        return jnp.where(_along_rows(applies, x.ndim), x, borrowed)

    def one_row(person: Person, logits: Array, offered: Array) -> Array:
        return log_chances(rule(cohort, person, logits, offered), logits.shape[-1])

    person = person._replace(own=jax.tree.map(own_or_borrowed, person.own))
    return jax.vmap(one_row)(person, logits, offered)


def _along_rows(x: Array, ndim: int) -> Array:
    return jnp.expand_dims(x, range(1, 1 + ndim - x.ndim))


def log_chances(fn: dist.Distribution, count: int) -> Float[Array, "... count"]:
    """The log chance of each of `count` options.

    A Categorical's `log_prob` gathers, which cannot be fused, and has no gradient at a chance of 0.
    """
    if isinstance(fn, dist.CategoricalLogits):
        return jax.nn.log_softmax(fn.logits)
    if isinstance(fn, dist.CategoricalProbs):
        never = fn.probs == 0
        return jnp.where(never, -jnp.inf, jnp.log(jnp.where(never, 1.0, fn.probs)))
    options = jnp.arange(count).reshape(-1, *[1] * len(fn.batch_shape))
    return jnp.moveaxis(fn.log_prob(options), 0, -1)


def log_chance_of_counts(
    fn: dist.Distribution, counts: Float[AnyArray, "... K"], *, one_each: bool = False
) -> Float[Array, "..."]:
    """Of choosing each option so often. With `one_each`, no row has counts for two options."""
    is_chosen = counts > 0
    if one_each and isinstance(fn, dist.CategoricalProbs):  # One logarithm then serves a row.
        chance = jnp.where(is_chosen, fn.probs, 0.0).sum(-1)
        return counts.sum(-1) * jnp.log(jnp.where(is_chosen.any(-1), chance, 1.0))
    return (counts * jnp.where(is_chosen, log_chances(fn, counts.shape[-1]), 0.0)).sum(-1)
