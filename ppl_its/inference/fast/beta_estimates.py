"""Point estimates of β from the log alone (Section 5.2)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import entr
from jaxtyping import Bool, Float

from ppl_its.inference.fast.choice_counts import Choices
from ppl_its.inference.fast.statistics import Statistics
from ppl_its.inference.newton import find_mode
from ppl_its.inference.outcomes import Outcomes
from ppl_its.model import priors
from ppl_its.runtime.arrays import AnyArray

# Both estimates can be infinite, and the MLE negative. They are kept between 0 and this
# decisiveness: β times the prior sd of the options' values.
MAX_DECISIVENESS = 50.0


class Estimators(NamedTuple):
    """Which experts' β is to be estimated in each way."""

    mle: Bool[AnyArray, " J"]
    entropy: Bool[AnyArray, " J"]
    entropy_scale: Float[AnyArray, " J"]


class Estimates(NamedTuple):
    beta: Float[Array, " J"]  # as it was, where it is not estimated
    at_bound: Bool[Array, " J"]


def estimate(evidence: Statistics, estimators: Estimators) -> Estimates:
    model, parameters = evidence.model, evidence.typical
    ridge = find_mode(evidence.approximate_conditional(parameters).without_experts()).point.theta
    ridge = Outcomes(model, evidence.rewards, parameters).theta(ridge)
    sd = priors.believed_sd(model.variances_at(parameters), parameters.prior_scale, 0.0)
    upper = MAX_DECISIVENESS / sd
    likeliest = maximum_likelihood(evidence.choices, model.family.sign * ridge, upper)
    from_entropy = by_entropy(evidence.choices, estimators.entropy_scale, upper)
    beta = jnp.where(estimators.mle, likeliest, model.fixed.beta)
    beta = jnp.where(estimators.entropy, from_entropy, beta)
    is_estimated = estimators.mle | estimators.entropy
    return Estimates(beta, is_estimated & ((beta == 0) | (beta >= upper)))


def maximum_likelihood(choices: Choices, theta: Array, upper: Array) -> Array:
    """(J,): the β in [0, upper] that best explains each expert's choices, if ϑ = `theta`."""

    def slope(beta: Array) -> Array:
        gradient = choices.expand(beta[:, None] * theta[None, :])[0]
        return (gradient * theta[None, :]).sum(-1)

    def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_rising = slope(middle) >= 0
        return jnp.where(is_rising, middle, low), jnp.where(is_rising, high, middle)

    # The log-likelihood is concave in β, so its slope changes sign at most once.
    zero = jnp.zeros_like(upper)
    low, high = lax.fori_loop(0, 50, bisect, (zero, upper))
    # Without a slope at 0 the likelihood may be flat, as it is when no reward was recorded.
    return jnp.where(slope(zero) > 1e-12 / upper, jnp.where(high == upper, upper, low), 0.0)


def by_entropy(choices: Choices, scale: AnyArray, upper: Array) -> Array:
    """(J,): c₀ / H, with H the entropy of the arms that each expert chose, at most `upper`."""
    counts = choices.totals()
    total = counts.sum(-1)
    entropy = entr(counts / jnp.maximum(total, 1)[:, None]).sum(-1)
    beta = jnp.where(entropy * upper > scale, scale / entropy, upper)
    return jnp.where(total > 0, beta, 0.0)
