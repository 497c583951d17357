"""The rules that have a name, and any rule as the rest of the package uses it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.model.parts import digest_of, name_of
from ppl_its.policies.gittins import Gittins
from ppl_its.policies.greedy import EpsilonGreedy, Greedy
from ppl_its.policies.ids import IDS
from ppl_its.policies.improvement import Improvement
from ppl_its.policies.rule import NUM_DRAWS, Outlook, Rule, check_settings, pick, winners
from ppl_its.policies.thompson import Thompson
from ppl_its.policies.top_two import TopTwo
from ppl_its.policies.ucb import UCB
from ppl_its.problem.serialising import settings_of
from ppl_its.runtime import keys
from ppl_its.runtime.arrays import AnyArray
from ppl_its.samplers.contract import Info, scalars

_KINDS = (Thompson, Greedy, EpsilonGreedy, UCB, IDS, Gittins, TopTwo, Improvement)
CLASSES: dict[str, type[Rule]] = {kind.name: kind for kind in _KINDS}
# The keys with which a user's rule is tried, to estimate its chances.
_TRIES = 256
_SHORTEST_LIFE = 100
A = TypeVar("A", np.ndarray, Array)


class Policy:
    """A rule with its optional parts filled in, and hashable so that it compiles once."""

    def __init__(self, rule: Callable[[Array, Outlook], object]) -> None:
        self.rule = rule
        self.name = str(getattr(rule, "name", name_of(rule)))
        self.num_draws: int = getattr(rule, "num_draws", NUM_DRAWS)
        self.floor: float = getattr(rule, "floor", 0.0)
        check_settings(self.num_draws, self.floor)
        self.is_search = bool(getattr(rule, "is_search", False))
        self.is_built_in = type(rule) in CLASSES.values()
        self.needs_only_order = type(rule) is Thompson
        self._key = keys.identity(rule)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._key == other._key

    @property
    def is_thompson(self) -> bool:
        """Whether it is the paper's rule, but for any `floor`."""
        return self.needs_only_order and self.num_draws == 1

    def choose(
        self, key: Array, outlook: Outlook, top: int = 1
    ) -> tuple[Int[Array, " top"], Bool[Array, ""], Info]:
        """The `top` best arms on offer, whether no score was NaN, and the rule's scalars.

        Arms with equal scores have equal chances.
        """
        rule_key, own_key = random.split(key)
        scores, info = self.scores(rule_key, outlook)
        is_sound = ~(outlook.offered & (jnp.isnan(scores) | jnp.isnan(outlook.values[0]))).any()
        explores, among_equals = random.uniform(own_key, (2,))
        if self.floor:
            scores = jnp.where(explores < self.floor, 0.0, scores)
        if top == 1:
            return pick(among_equals, winners(scores, outlook.offered))[None], is_sound, info
        shuffled = random.uniform(random.fold_in(own_key, 0), scores.shape)
        return jnp.lexsort((shuffled, -scores, ~outlook.offered))[:top], is_sound, info

    def scores(self, key: Array, outlook: Outlook) -> tuple[Float[Array, " K"], Info]:
        """Before any `floor`, and with the scalars that the rule returns beside them."""
        found = self.rule(key, outlook)
        scores, info = found if isinstance(found, tuple) and len(found) == 2 else (found, {})
        if not isinstance(scores, Array | np.ndarray) or scores.shape != outlook.offered.shape:
            raise InputError(
                f"the rule {self.name} must return one score for each of the "
                f"{len(outlook.offered)} arms, not {getattr(scores, 'shape', scores)!r}"
            )
        return jnp.asarray(scores, float), scalars(info)

    def chances(self, key: Array, outlook: Outlook) -> Float[Array, " K"]:
        """Of playing each arm, before any `floor`."""
        if self.is_built_in and isinstance(self.rule, Rule) and self.num_draws > 1:
            return self.rule.chances(key, outlook)
        tries, weights = self.tries(key, outlook)
        return (weights[:, None] * winners(tries, outlook.offered)).sum(0)

    def tries(self, key: Array, outlook: Outlook) -> tuple[Float[Array, "n K"], Float[Array, " n"]]:
        """Scores that the rule might give, and their chances.

        A rule that takes one draw is tried on each of the outlook's, and any other with many keys.
        """
        if self.num_draws > 1:
            scores = jax.vmap(lambda key: self.scores(key, outlook)[0])(random.split(key, _TRIES))
            return scores, jnp.full(_TRIES, 1 / _TRIES)

        def on_one(key: Array, values: Array) -> Array:
            return self.scores(key, outlook._replace(values=values[None], weights=jnp.ones(1)))[0]

        each = random.split(key, len(outlook.values))
        return jax.vmap(on_one)(each, outlook.values), outlook.weights

    def floored(self, chances: A, offered: A, top: int = 1, least: float = 0.0) -> A:
        """`chances` (..., K) of being among the `top`, after the floor and `least` more."""
        share = 1 - (1 - self.floor) * (1 - least)
        return (1 - share) * chances + share * top * offered / offered.sum(-1, keepdims=True)

    def describe(self) -> dict[str, Any]:
        """A built-in rule's name and settings, or a digest of a user's code, as plain data."""
        if self.is_built_in:
            return {"name": self.name, "settings": settings_of(self.rule)}
        digest = digest_of(self.rule)
        code = {"code": digest} if digest else {"token": id(self.rule)}
        return {"name": self.name, "num_draws": self.num_draws, "floor": self.floor} | code


def built_in(name: str) -> type[Rule]:
    """The class of the rule called `name`."""
    if name not in CLASSES:
        raise InputError(f"unknown policy {name!r}; choose from {', '.join(CLASSES)}")
    return CLASSES[name]


def described(description: dict[str, Any]) -> Rule:
    """The built-in rule that `Policy.describe` gave."""
    return built_in(description["name"])(**description["settings"])


def resolve(policy: object) -> Policy:
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str):
        return Policy(built_in(policy)())
    if isinstance(policy, type) or not callable(policy):
        raise InputError(
            "a policy is a name, a rule such as Gittins(), or a function of (key, outlook); "
            f"got {policy!r}"
        )
    return Policy(policy)


def steps_left(step: int | AnyArray, horizon: int | AnyArray) -> float | AnyArray:
    """A learner with no horizon (0), or past it, expects to go on as long again."""
    # Products with a condition serve Python's numbers and traced ones alike.
    life = step + (step < _SHORTEST_LIFE) * (_SHORTEST_LIFE - step)
    return 1.0 * ((step < horizon) * (horizon - step) + (step >= horizon) * life)
