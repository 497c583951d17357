"""A click as a cost of −1, as Vowpal Wabbit logs it: 0 with chance sigmoid(a·θ), and else −1."""

from types import ModuleType
from typing import ClassVar, cast

import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float
from numpyro.distributions import constraints

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.bernoulli import BernoulliFamily
from ppl_its.model.rewards.family import A, Defaults, Moments, Sites, Sums
from ppl_its.runtime.arrays import AnyArray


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
    name = "negated_bernoulli"
    noun = "mean reward"
    about = "Rewards are -1 or 0: an arm's value is the logit of its chance of a 0."
    requirement = "a negated click must be -1 or 0"

    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution:
        return BernoulliLessOne(value)

    def mean(self, value: A, xp: ModuleType = np) -> A:
        return cast(A, -super().mean(-value, xp))

    def moments(self, value: np.ndarray, sites: Sites) -> Moments:
        return super().moments(value, sites)._replace(mean=self.mean(value))

    def refuses(self, rewards: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        return super().refuses(rewards + 1)

    def defaults(self, rewards: Float[np.ndarray, " n"]) -> Defaults:
        return super().defaults(rewards + 1)

    def sums(self, reward: AnyArray, xp: ModuleType) -> Sums:
        return super().sums(reward + 1, xp)

    def __str__(self) -> str:
        return "negated clicks"
