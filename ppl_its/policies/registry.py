"""The rules that have a name, and any rule as the rest of the package uses it."""

import json
import uuid
from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl_its.errors import InputError
from ppl_its.model.parts import digest_of, name_of
from ppl_its.policies.rule import NUM_DRAWS, Outlook, Rule, check_settings, winners
from ppl_its.samplers.contract import Info, scalars

# Each lives in the module of its name.
CLASSES = {
    "thompson": "Thompson",
    "greedy": "Greedy",
    "ucb": "UCB",
    "ids": "IDS",
    "gittins": "Gittins",
    "top_two": "TopTwo",
}
# The keys with which a user's rule is tried, to estimate its chances.
_TRIES = 256
_SHORTEST_LIFE = 100


class Policy:
    """A rule with its optional parts filled in, and hashable so that it compiles once."""

    def __init__(self, rule: Callable[..., Any]) -> None:
        self.rule, self.name = rule, str(getattr(rule, "name", name_of(rule)))
        self.num_draws: int = getattr(rule, "num_draws", NUM_DRAWS)
        self.floor: float = getattr(rule, "floor", 0.0)
        check_settings(self.num_draws, self.floor)
        self.is_built_in = self.name in CLASSES and type(rule) is built_in(self.name)
        self.is_thompson = self.is_built_in and self.name == "thompson" and self.num_draws == 1
        self.code = None if self.is_built_in else digest_of(rule)
        self._key = (
            rule
            if self.is_built_in
            else (self.code or uuid.uuid4().hex, self.num_draws, self.floor)
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._key == other._key

    @property
    def is_default(self) -> bool:
        return self.is_thompson and not self.floor

    def scores(self, key: Array, outlook: Outlook) -> tuple[Array, Info]:
        """(K,), and the scalars that the rule returns beside them. Both are before any `floor`."""
        found = self.rule(key, outlook)
        scores, info = found if isinstance(found, tuple) and len(found) == 2 else (found, {})
        if not isinstance(scores, Array | np.ndarray) or scores.shape != outlook.offered.shape:
            raise InputError(
                f"the rule {self.name} must return one score for each of the "
                f"{len(outlook.offered)} arms, not {getattr(scores, 'shape', scores)!r}"
            )
        return jnp.asarray(scores, float), scalars(info)

    def chances(self, key: Array, outlook: Outlook) -> Array:
        """(K,): of playing each arm, before any `floor`."""
        if self.is_built_in and isinstance(self.rule, Rule):
            return self.rule.chances(key, outlook)
        tries = jax.vmap(lambda key: self.scores(key, outlook)[0])(random.split(key, _TRIES))
        return winners(tries, outlook.offered).mean(0)

    def describe(self) -> dict[str, Any]:
        """A built-in rule's name and settings, or a digest of a user's code, as plain data."""
        if self.is_built_in:
            settings = json.dumps(vars(self.rule), default=lambda scalar: scalar.item())
            return {"name": self.name, "settings": json.loads(settings)}
        code = {"code": self.code} if self.code else {"token": id(self.rule)}
        return {"name": self.name, "num_draws": self.num_draws, "floor": self.floor} | code


def built_in(name: str) -> Any:
    """The class of the rule called `name`."""
    if name not in CLASSES:
        raise InputError(f"unknown policy {name!r}; choose from {', '.join(CLASSES)}")
    return getattr(import_module(f"ppl_its.policies.{name}"), CLASSES[name])


def resolve(policy: Any) -> Policy:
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


def steps_left(step: Any, horizon: Any, xp: Any) -> Any:
    """A learner with no horizon (0), or past it, expects to go on as long again."""
    return 1.0 * xp.where(step < horizon, horizon - step, xp.maximum(step, _SHORTEST_LIFE))
