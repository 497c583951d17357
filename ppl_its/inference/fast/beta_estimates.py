"""Point estimates of β from the log alone (Section 5.2)."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import entr

from ppl_its.inference.fast.choice_counts import Choices

# Both estimates can be infinite, and the MLE negative. They are kept between 0 and this
# decisiveness: β times the prior sd of the options' values.
MAX_DECISIVENESS = 50.0


def maximum_likelihood(choices: Choices, theta: Array, upper: Array) -> Array:
    """(J,): the β in [0, upper] that best explains each expert's choices, if ϑ = `theta`."""

    def rising(beta: Array) -> Array:
        gradient = choices.expand(beta[:, None] * theta[None, :])[0]
        return (gradient * theta[None, :]).sum(-1) >= 0

    def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        up = rising(middle)
        return jnp.where(up, middle, bounds[0]), jnp.where(up, bounds[1], middle)

    # The log-likelihood is concave in β, so its slope changes sign at most once.
    zero = jnp.zeros_like(upper)
    low, high = lax.fori_loop(0, 50, bisect, (zero, upper))
    slope = (choices.expand(0 * zero[:, None] * theta[None, :])[0] * theta[None, :]).sum(-1)
    # Without a slope at 0 the likelihood may be flat, as it is when no reward was recorded.
    return jnp.where(slope > 1e-12 / upper, jnp.where(high == upper, upper, low), 0.0)


def by_entropy(choices: Choices, scale: Array, upper: Array) -> Array:
    """(J,): c₀ / H, with H the entropy of the arms that each expert chose, at most `upper`."""
    counts = choices.totals()
    total = counts.sum(-1)
    entropy = entr(counts / jnp.maximum(total, 1)[:, None]).sum(-1)
    beta = jnp.where(entropy * upper > scale, scale / entropy, upper)
    return jnp.where(total > 0, beta, 0.0)
