"""Competence, noise and the prior's mean and scale: each is fixed, or unknown under a prior."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions.transforms import biject_to
from scipy.special import gammaincinv

from ppl_its.problem import Bandit, Expert
from ppl_its.problem.checks import is_prior
from ppl_its.runtime.linalg import pytree, static

# The default prior on β is this Gamma on its *decisiveness*: β times the sd of the options' values
# as the expert believes them. That product has no units, and stays moderate however noisy the
# belief is. A heavier tail would let the softmax become a wall, where NUTS diverges.
DECISIVENESS_SHAPE = 4.0
DECISIVENESS_RATE = 0.9


class TrustPrior(dist.Distribution):
    """The default prior on λ: an expert is well informed with chance `trust`, else guessing.

    Each case is log-normal. NumPyro's own mixture would do, but it computes as it is built, and so
    in whatever precision the caller has set.
    """

    LOG_MEDIANS = (math.log(20.0), math.log(0.4))
    LOG_SD = 0.8
    arg_constraints: ClassVar = {"trust": dist.constraints.unit_interval}
    support = dist.constraints.positive

    def __init__(self, trust: Any) -> None:
        self.trust = trust
        super().__init__(batch_shape=np.shape(trust), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape, (case_key, key) = sample_shape + self.batch_shape, jax.random.split(key)
        median = jnp.where(jax.random.bernoulli(case_key, self.trust, shape), *self.LOG_MEDIANS)
        return jnp.exp(median + self.LOG_SD * jax.random.normal(key, shape))

    def log_prob(self, value: Array) -> Array:
        log = jnp.log(value)
        good, bad = (norm.logpdf(log, median, self.LOG_SD) for median in self.LOG_MEDIANS)
        return jnp.logaddexp(jnp.log(self.trust) + good, jnp.log1p(-self.trust) + bad) - log


def default_decisiveness(believed_sd: Any = 1.0) -> Any:
    """The default prior on the decisiveness; given `believed_sd`, on β itself."""
    return dist.Gamma(DECISIVENESS_SHAPE, DECISIVENESS_RATE * believed_sd)


def follows_prior(expert: Expert) -> bool:
    """Whether the belief's error has the shape and the scale of θ's prior."""
    return expert.belief_cov is None and not isinstance(expert.lam, float)


def belief_cov(expert: Expert, bandit: Bandit) -> np.ndarray:
    """(d, d): the belief's error covariance at λ = 1 and a prior scale of 1."""
    if expert.belief_cov is None:
        return bandit.prior_cov if follows_prior(expert) else np.eye(bandit.dim)
    cov = expert.belief_cov
    return cov if cov.ndim == 2 else np.diag(np.broadcast_to(cov, bandit.dim))


def believed_sd(variances: Any, prior_scale: Any, error_scale: Any) -> Array:
    """The prior sd of an expert's values a·ϑ among the options.

    `variances` (..., 3) are owed to the prior mean and, at unit scales, to θ and the error.
    """
    total = variances[..., 0] + prior_scale**2 * variances[..., 1]
    total = total + error_scale**2 * variances[..., 2]
    return jnp.sqrt(jnp.where(total > 0, total, 1.0))


class Parameters(NamedTuple):
    """One value of everything but θ and the beliefs."""

    beta: Array  # (J,)
    lam: Array  # (J,)
    noise_sd: Array
    prior_mean: Array  # The common mean that is added to every entry of θ's fixed prior mean.
    prior_scale: Array


@pytree
class Unknown:
    """Entries of one field of `Parameters` whose priors are of one family."""

    prior: Any  # A distribution whose leaves have a leading axis over the entries.
    centre: Array  # (n,): the prior's middle on the unconstrained scale
    spread: Array  # (n,): and roughly its sd there
    name: str = static()
    entries: tuple[int, ...] = static()

    def constrain(self, standard: Array) -> tuple[Array, Array]:
        """Values from coordinates that are about N(0, 1) a priori, and the coordinates' prior."""

        def one(prior: Any, free: Array) -> tuple[Array, Array]:
            transform = biject_to(prior.support)
            value = transform(free)
            return value, prior.log_prob(value) + transform.log_abs_det_jacobian(free, value)

        values, densities = jax.vmap(one)(self.prior, self.centre + self.spread * standard)
        return values, (densities + jnp.log(self.spread)).sum()

    def standardise(self, values: Array) -> Array:
        """The inverse of `constrain`."""
        free = jax.vmap(lambda prior, x: biject_to(prior.support).inv(x))(self.prior, values)
        return (free - self.centre) / self.spread

    def log_prob(self, values: Array) -> Array:
        return jax.vmap(lambda prior, x: prior.log_prob(x))(self.prior, values)


def split_parameters(
    bandit: Bandit, experts: Sequence[Expert]
) -> tuple[Parameters, tuple[Unknown, ...]]:
    """The fixed values, with placeholders where there are none, and the unknowns."""
    given = {
        "beta": [default_decisiveness() if e.beta is None else e.beta for e in experts],
        "lam": [TrustPrior(e.trust) if e.lam is None else e.lam for e in experts],
        "noise_sd": [bandit.noise_sd],
        "prior_mean": [bandit.prior_mean if is_prior(bandit.prior_mean) else 0.0],
        "prior_scale": [bandit.prior_scale],
    }
    values: dict[str, Any] = {}
    unknowns = []
    for name, entries in given.items():
        numbers = np.array([x if isinstance(x, float) else 1.0 for x in entries])
        values[name] = numbers if name in ("beta", "lam") else numbers.reshape(())
        families: dict[Any, list[int]] = {}
        for index, entry in enumerate(entries):
            if is_prior(entry):
                leaves, structure = jax.tree.flatten(entry)
                families.setdefault((structure, *map(np.shape, leaves)), []).append(index)
        unknowns += [_unknown(name, at, [entries[i] for i in at]) for at in families.values()]
    return Parameters(**values), tuple(unknowns)


def _unknown(name: str, entries: list[int], priors: list[Any]) -> Unknown:
    quantiles: Any = np.array([_free_quantiles(prior) for prior in priors])
    stacked = jax.tree.map(lambda *leaves: np.array(leaves, dtype=np.float64), *priors)
    spread = (quantiles[:, 2] - quantiles[:, 0]) / 2
    return Unknown(stacked, quantiles[:, 1], spread, name, tuple(entries))


def _free_quantiles(prior: Any) -> np.ndarray:
    """About the 16%, 50% and 84% points of a prior on the unconstrained scale."""
    levels = np.array([0.1587, 0.5, 0.8413])
    if type(prior) in (dist.Normal, dist.LogNormal):
        return np.float64(prior.loc) + np.float64(prior.scale) * np.array([-1.0, 0.0, 1.0])
    if type(prior) is TrustPrior:  # Whatever the trust, both modes must be within a jump's reach.
        return np.array([0.0, 1.5, 3.0])
    if type(prior) is dist.Gamma:
        return np.log(gammaincinv(np.float64(prior.concentration), levels) / np.float64(prior.rate))
    draws = biject_to(prior.support).inv(prior.sample(jax.random.key(0), (1000,)))
    return np.quantile(np.nan_to_num(np.asarray(draws, dtype=np.float64)), levels)
