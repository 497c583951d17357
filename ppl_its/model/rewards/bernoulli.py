"""Clicks: 1 with chance sigmoid(a·θ), and else 0."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float
from scipy.special import expit

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import A, Defaults, Family, Moments, Sites, Sums
from ppl_its.runtime.arrays import AnyArray


class BernoulliFamily(Family):
    name = "bernoulli"
    noun = "click rate"
    unit = "logits"
    about = "Rewards are clicks: an arm's value is the logit of its click rate."
    requirement = "a click must be 0 or 1"
    log_concave = reduces = is_rate = is_whole = True

    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution:
        return dist.Bernoulli(logits=value)

    def mean(self, value: A, xp: ModuleType = np) -> A:
        return cast(A, expit(value) if xp is np else jax.nn.sigmoid(value))

    def moments(self, value: np.ndarray, sites: Sites) -> Moments:
        variance = expit(value) * expit(-value)
        return Moments(expit(value), variance, np.sqrt(variance))

    def refuses(self, rewards: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        return (rewards != 0) & (rewards != 1)

    def defaults(self, rewards: Float[np.ndarray, " n"]) -> Defaults:
        clicks = rewards.sum()
        return Defaults(math.log((clicks + 0.5) / (len(rewards) - clicks + 0.5)), 2.0, 0.5)

    def sums(self, reward: AnyArray, xp: ModuleType) -> Sums:
        return {"clicks": reward}

    def log_likelihood(
        self, value: Array, trials: Array, sums: Sums, parameters: Parameters
    ) -> Array:
        return sums["clicks"] * value - trials * jax.nn.softplus(value)

    def reweighted(
        self, trials: Array, sums: Sums, weights: Callable[[Array], Array]
    ) -> tuple[Array, Sums]:
        """For the bootstrap: the sums with each pull weighted, given any counts' `weights`."""
        ones, zeros = weights(jnp.stack([sums["clicks"], trials - sums["clicks"]]))
        return ones + zeros, {"clicks": ones}

    def __str__(self) -> str:
        return "clicks"
