"""Counts whose variance is their mean, exp(a·θ)."""

from types import ModuleType

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import numpyro.distributions as dist
import scipy.special
from jax import Array
from jaxtyping import Bool, Float

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import FALSE_ALARMS, Fitted, LogLink, Misfit, Moments, Sites, Sums
from ppl_its.runtime.arrays import AnyArray


class Counts(LogLink):
    noun = "mean count"
    requirement = "a count must be a whole number of at least 0"
    is_whole = True

    def often_pays_nothing(self, rewards: Float[np.ndarray, " n"]) -> bool:
        return bool((rewards <= 1).any())

    def refuses(self, rewards: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        return (rewards < 0) | (rewards % 1 != 0)


class PoissonFamily(Counts):
    name = "poisson"
    about = "Rewards are Poisson counts: an arm's value is the log of its mean count (`reward`)."
    log_concave = reduces = True

    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution:
        return dist.Poisson(jnp.exp(value))

    def moments(self, value: np.ndarray, sites: Sites) -> Moments:
        mean = self.mean(value)
        return Moments(mean, mean, np.sqrt(mean))

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        """Dean's (1992) score test for overdispersion, with its correction for the fitted means."""
        counts = fitted.rewards
        mean = self.mean(fitted.value)
        if counts.sum() < 20:
            return None
        leverage = (fitted.variance * mean).clip(0, 1)
        excess = ((counts - mean) ** 2 - counts + leverage * mean).sum()
        ratio = 1 + excess / mean.sum()
        # The score is skewed in a short log, so the normal's bar is raised.
        if ratio < 1.3 or excess / np.sqrt(2 * mean @ mean) < 1 - scipy.special.ndtri(FALSE_ALARMS):
            return []
        text = f"The counts' variance is {ratio:.3g} times a Poisson's, so the intervals are"
        return [Misfit(f"{text} too narrow. Use reward='negative_binomial'.")]

    def sums(self, reward: AnyArray, xp: ModuleType) -> Sums:
        gammaln = scipy.special.gammaln if xp is np else jax.scipy.special.gammaln
        return {"total": reward, "log_factorials": gammaln(reward + 1)}

    def log_likelihood(
        self, value: Array, trials: Array, sums: Sums, parameters: Parameters
    ) -> Array:
        return sums["total"] * value - trials * jnp.exp(value) - sums["log_factorials"]
