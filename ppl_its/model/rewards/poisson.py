"""Counts whose variance is their mean, exp(a·θ)."""

from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import numpyro.distributions as dist
import scipy.special
from jax import Array

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import LogLink, Sums


class Counts(LogLink):
    noun = "mean count"
    requirement = "a count must be a whole number of at least 0"
    is_whole = True

    def refuses(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards < 0) | (rewards % 1 != 0)


class Rewards(Counts):
    name = "poisson"
    about = "Rewards are Poisson counts: an arm's value is the log of its mean count (--reward)."
    log_concave = reduces = True

    def distribution(self, value: Array, parameters: Parameters) -> Any:
        return dist.Poisson(jnp.exp(value))

    def sums(self, reward: Any, xp: Any) -> Sums:
        special: Any = scipy.special if xp is np else jax.scipy.special
        return {"total": reward, "log_factorials": special.gammaln(reward + 1)}

    def log_likelihood(self, value: Array, trials: Array, sums: Sums, parameters: Any) -> Array:
        return sums["total"] * value - trials * jnp.exp(value) - sums["log_factorials"]
