"""A click as a cost of −1, as Vowpal Wabbit logs it: 0 with chance sigmoid(a·θ), and else −1."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.bernoulli import BernoulliFamily
from ppl_its.model.rewards.family import Defaults, Sums


class BernoulliLessOne(dist.Distribution):
    arg_constraints: ClassVar = {"logits": constraints.real}
    support = constraints.integer_interval(-1, 0)

    def __init__(self, logits: Array) -> None:
        self.logits = logits
        super().__init__(np.shape(logits), validate_args=False)

    @property
    def mean(self) -> Array:
        return dist.Bernoulli(logits=self.logits).mean - 1

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return dist.Bernoulli(logits=self.logits).sample(key, sample_shape) - 1

    def log_prob(self, value: Array) -> Array:
        return dist.Bernoulli(logits=self.logits).log_prob(value + 1)


class NegatedBernoulliFamily(BernoulliFamily):
    name, noun = "negated_bernoulli", "mean reward"
    about = "Rewards are -1 or 0: an arm's value is the logit of its chance of a 0."
    requirement = "a negated click must be -1 or 0"

    def distribution(self, value: Array, parameters: Parameters) -> Any:
        return BernoulliLessOne(value)

    def mean(self, value: Any, xp: Any = np) -> Any:
        return -super().mean(-value, xp)

    def moments(self, value: np.ndarray, sites: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        return self.mean(value), *super().moments(value, sites)[1:]

    def refuses(self, rewards: np.ndarray) -> np.ndarray:
        return super().refuses(rewards + 1)

    def defaults(self, rewards: np.ndarray) -> Defaults:
        return super().defaults(rewards + 1)

    def sums(self, reward: Any, xp: Any) -> Sums:
        return super().sums(reward + 1, xp)

    def __str__(self) -> str:
        return "negated clicks"
