"""Samplers whose draws come with a `log_weight`. Resampling makes the weights equal."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from scipy.special import softmax

LOG_WEIGHT = "log_weight"
# Of the candidates for a decision's one draw: how many there are, and the fewest effective ones.
CANDIDATES, _FEWEST = 256, 2.0


def resampled(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As many indices as weights, by systematic resampling. None of the weights may be NaN.

    Copies of a draw stay side by side, so uneven weights show as autocorrelation, and count in the
    effective sample size and in every Monte Carlo error.
    """
    count = len(log_weights)
    levels = (rng.random() + np.arange(count)) / count
    sums = softmax(log_weights).cumsum()
    return np.searchsorted(sums / sums[-1], levels, side="right")


def one_of_many(draw: Callable[[Array, Any], tuple], key: Array, first: tuple) -> tuple:
    """Sampling importance resampling: `first` or a later result of `draw`, by their weights.

    Each is `(sample, state, info)`. The state that is returned is the last.
    """

    def consider(number: Array, carry: tuple) -> tuple:
        kept, state, total, squares = carry
        draw_key, level_key = random.split(random.fold_in(key, number))
        sample, state, info = draw(draw_key, state)
        weight = info[LOG_WEIGHT]
        total, squares = jnp.logaddexp(total, weight), jnp.logaddexp(squares, 2 * weight)
        is_taken = jnp.log(random.uniform(level_key)) < weight - total
        kept = jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), (sample, info), kept)
        return kept, state, total, squares

    sample, state, info = first
    start = ((sample, info), state, info[LOG_WEIGHT], 2 * info[LOG_WEIGHT])
    (sample, info), state, total, squares = lax.fori_loop(1, CANDIDATES, consider, start)
    is_enough = 2 * total - squares >= np.log(_FEWEST)
    info = {name: x for name, x in info.items() if name != LOG_WEIGHT}
    return sample, state, info | {"failed": info.get("failed", False) | ~is_enough}
