"""Clicks: 1 with chance sigmoid(a·θ), and else 0."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import expit

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import Defaults, Family, Sums


class BernoulliFamily(Family):
    name, noun, unit = "bernoulli", "click rate", "logits"
    about = "Rewards are clicks: an arm's value is the logit of its click rate."
    requirement = "a click must be 0 or 1"
    log_concave = reduces = is_rate = is_whole = True

    def distribution(self, value: Array, parameters: Parameters) -> Any:
        return dist.Bernoulli(logits=value)

    def mean(self, value: Any, xp: Any = np) -> Any:
        return expit(value) if xp is np else jax.nn.sigmoid(value)

    def moments(self, value: np.ndarray, sites: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        variance = expit(value) * expit(-value)
        return expit(value), variance, np.sqrt(variance)

    def refuses(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards != 0) & (rewards != 1)

    def defaults(self, rewards: np.ndarray) -> Defaults:
        clicks = rewards.sum()
        return Defaults(math.log((clicks + 0.5) / (len(rewards) - clicks + 0.5)), 2.0, 0.5)

    def sums(self, reward: Any, xp: Any) -> Sums:
        return {"clicks": reward}

    def log_likelihood(self, value: Array, trials: Array, sums: Sums, parameters: Any) -> Array:
        return sums["clicks"] * value - trials * jax.nn.softplus(value)

    def reweighted(
        self, trials: Array, sums: Sums, weights: Callable[[Array], Array]
    ) -> tuple[Array, Sums]:
        """For the bootstrap: the sums with each pull weighted, given any counts' `weights`."""
        ones, zeros = weights(jnp.stack([sums["clicks"], trials - sums["clicks"]]))
        return ones + zeros, {"clicks": ones}

    def __str__(self) -> str:
        return "clicks"
