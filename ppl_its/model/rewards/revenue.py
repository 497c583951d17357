"""Revenue: mostly 0, and otherwise positive and skewed, with the mean exp(a·θ).

An option that is worth more may sell more often, or for more. Each takes its share of a·θ, and the
shares are those at which the likelihood's slope follows (reward − mean), as in a Tweedie model.
An arm's estimate therefore follows its average revenue even where the arms really differ in another
mixture of the two, as a rare and large sale does from a frequent and small one.
"""

from types import ModuleType
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Bool, Float
from numpyro.distributions import constraints, transforms
from scipy.special import expit

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import A, Fitted, LogLink, Misfit, Moments, Sites, Sums, outlier
from ppl_its.runtime.arrays import AnyArray

# Amounts that are all alike, as at one price, would have an infinite density without this.
_LEAST_CV = 0.1
_NEWTON_STEPS = 7


class Sale(dist.Distribution):
    """0, or with the log odds `logits` a Gamma amount with this `shape`."""

    arg_constraints: ClassVar = {
        "log_mean": constraints.real,
        "logits": constraints.real,
        "shape_": constraints.positive,
    }
    support = constraints.nonnegative

    def __init__(self, log_mean: Array, logits: Array, shape: Array) -> None:
        self.log_mean, self.logits, self.shape_ = log_mean, logits, shape
        super().__init__(jnp.shape(log_mean), validate_args=False)

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_mean)

    @property
    def log_rate(self) -> Array:
        return jnp.log(self.shape_) + jax.nn.log_sigmoid(self.logits) - self.log_mean

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        sale_key, key = jax.random.split(key)
        size = sample_shape + self.batch_shape
        amount = jnp.exp(jax.random.loggamma(key, self.shape_, size) - self.log_rate)
        return jnp.where(jax.random.logistic(sale_key, size) < self.logits, amount, 0.0)

    def log_prob(self, value: Array) -> Array:
        return self.log_likelihood(1.0, _sums(value, jnp))

    def log_likelihood(self, trials: float | Array, sums: Sums) -> Array:
        shape = self.shape_
        sales = sums["sales"]
        amounts = sales * (shape * self.log_rate - gammaln(shape)) + (shape - 1) * sums["logs"]
        amounts -= jnp.exp(self.log_rate) * sums["total"]
        return sales * self.logits - trials * jax.nn.softplus(self.logits) + amounts


class RevenueFamily(LogLink):
    name = "revenue"
    noun = "mean revenue"
    about = (
        "Rewards are revenue, which is 0 or a Gamma amount: an arm's value is the log of its mean "
        "revenue, and a better arm sells both more often and for more (`reward`)."
    )
    requirement = "revenue must be at least 0"
    sites = ("conversion", "amount_cv")
    reduces = True

    def draw(self, parameters: Parameters) -> Parameters:
        rate = dist.TransformedDistribution(dist.Normal(-2.0, 1.5), transforms.SigmoidTransform())
        shift = transforms.AffineTransform(_LEAST_CV, 1.0, constraints.positive)
        scatter = dist.TransformedDistribution(dist.LogNormal(-0.45, 0.7), shift)
        own = {
            "conversion": numpyro.sample("conversion", rate),  # of an option of typical value
            "amount_cv": numpyro.sample("amount_cv", scatter),
        }
        return parameters._replace(own=parameters.own | own)

    def distribution(self, value: Array, parameters: Parameters) -> Sale:
        logits = _logits(value, parameters.own | {"level": parameters.level}, jnp)
        return Sale(value, logits, parameters.own["amount_cv"] ** -2)

    def moments(self, value: np.ndarray, sites: Sites) -> Moments:
        mean = self.mean(value)
        rate = expit(_logits(value, sites, np))
        return Moments(mean, mean, mean * np.sqrt((1 + sites["amount_cv"] ** 2) / rate - 1))

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        """Real amounts have a longer tail than a Gamma's, so only one far beyond that is named."""
        logs = np.log(np.sort(fitted.rewards[fitted.rewards > 0]))
        if len(logs) < 10:
            return None
        if logs[-1] - logs[:-1].mean() < max(6 * logs[:-1].std(), np.log(len(logs))):
            return []
        return [outlier(fitted.rewards, fitted.rewards.argmax())]

    def often_pays_nothing(self, rewards: Float[np.ndarray, " n"]) -> bool:
        return True

    def refuses(self, rewards: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        return rewards < 0

    def sums(self, reward: AnyArray, xp: ModuleType) -> Sums:
        return _sums(reward, xp)

    def log_likelihood(
        self, value: Array, trials: Array, sums: Sums, parameters: Parameters
    ) -> Array:
        return self.distribution(value, parameters).log_likelihood(trials, sums)

    def __str__(self) -> str:
        return "revenue"


def _logits(value: A, sites: Sites, xp: ModuleType) -> A:
    """The log odds x of a sale, where the mean amount is proportional to exp(x × amount_cv²).

    So log sigmoid(x) + x × amount_cv² is `value` plus a constant. That side is concave, and
    Newton's method climbs to the root from below.
    """
    rate = sites["conversion"]
    slope = sites["amount_cv"] ** 2
    typical = xp.log(rate) - xp.log1p(-rate)
    goal = value - sites["level"] + xp.log(rate) + slope * typical
    x = xp.maximum(goal / (1 + slope), goal / slope)
    for left in reversed(range(_NEWTON_STEPS)):
        if left == 1 and xp is jnp:  # Two steps from the root give both derivatives exactly.
            x = jax.lax.stop_gradient(x)
        log_rate = -xp.logaddexp(0.0, -x)
        x = x - (log_rate + slope * x - goal) / (slope - xp.expm1(log_rate))
    return x


def _sums(reward: AnyArray, xp: ModuleType) -> Sums:
    sold = reward > 0
    return {"sales": 1.0 * sold, "total": reward, "logs": xp.log(xp.where(sold, reward, 1.0))}
