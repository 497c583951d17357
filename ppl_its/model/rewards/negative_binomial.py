"""Counts with the mean μ = exp(a·θ) and the variance μ + `dispersion` × μ²."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from scipy.special import betainc

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import (
    FALSE_ALARMS,
    Fitted,
    Misfit,
    Moments,
    Sites,
    Sums,
    outlier,
)
from ppl_its.model.rewards.poisson import Counts


class NegativeBinomialFamily(Counts):
    name = "negative_binomial"
    about = (
        "Rewards are negative binomial counts, with their dispersion inferred: an arm's value is "
        "the log of its mean count (`reward`)."
    )
    sites = ("dispersion",)

    def draw(self, parameters: Parameters) -> Parameters:
        dispersion = numpyro.sample("dispersion", dist.LogNormal(math.log(0.3), 1.5))
        return parameters._replace(own=parameters.own | {"dispersion": dispersion})

    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution:
        return dist.NegativeBinomial2(jnp.exp(value), 1 / parameters.own["dispersion"])

    def moments(self, value: np.ndarray, sites: Sites) -> Moments:
        mean = self.mean(value)
        return Moments(mean, mean, np.sqrt(mean + sites["dispersion"] * mean**2))

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        counts = fitted.rewards
        mean = self.mean(fitted.value)
        shape = 1 / fitted.parameters.own["dispersion"]
        tails = np.where(counts > 0, betainc(counts.clip(1), shape, mean / (mean + shape)), 1.0)
        if tails.min() * len(counts) >= FALSE_ALARMS:
            return []
        return [outlier(counts, tails.argmin())]

    def log_likelihood(
        self, value: Array, trials: Array, sums: Sums, parameters: Parameters
    ) -> Array:
        """Written out in log odds, where a mean that under- or overflows does no harm."""
        count = sums["reward"]
        shape = 1 / parameters.own["dispersion"]
        odds = value - jnp.log(shape)
        ways = gammaln(count + shape) - gammaln(shape) - gammaln(count + 1)
        return trials * (ways + count * odds - (count + shape) * jnp.logaddexp(0.0, odds))
