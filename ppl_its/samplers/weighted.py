"""Samplers whose draws come with a `log_weight`. Resampling makes the weights equal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jaxtyping import Float, Int, PyTree
from scipy.special import softmax

from ppl_its.model.spec import Sample

LOG_WEIGHT = "log_weight"
CANDIDATES = 256  # for a decision's one draw
_FEWEST_EFFECTIVE = 2.0
_FAULTS = ("diverging", "stuck", "failed")


class _Reservoir(NamedTuple):
    sample: Sample  # the one that is kept so far
    info: dict[str, Array]  # its statistics
    state: PyTree
    log_total: Array  # of the weights
    log_squares: Array
    faults: dict[str, Array]  # of any candidate


def resampled(
    log_weights: Float[np.ndarray, " n"], rng: np.random.Generator
) -> Int[np.ndarray, " n"]:
    """As many indices as weights, by systematic resampling. None of the weights may be NaN.

    Copies of a draw stay side by side, so uneven weights show as autocorrelation, and count in the
    effective sample size and in every Monte Carlo error.
    """
    count = len(log_weights)
    levels = (rng.random() + np.arange(count)) / count
    sums = softmax(log_weights).cumsum()
    return np.searchsorted(sums / sums[-1], levels, side="right")


def one_of_many(
    draw: Callable[[Array, PyTree], tuple[Sample, PyTree, dict[str, Array]]],
    key: Array,
    sample: Sample,
    state: PyTree,
    info: dict[str, Array],
) -> tuple[Sample, PyTree, dict[str, Array]]:
    """Sampling importance resampling: the given draw or a later one, by their weights.

    The state that is returned is the last, and a fault of any candidate is a fault of the result.
    """

    def consider(number: Array, search: _Reservoir) -> _Reservoir:
        draw_key, level_key = random.split(random.fold_in(key, number))
        sample, state, info = draw(draw_key, search.state)
        weight = info[LOG_WEIGHT]
        log_total = jnp.logaddexp(search.log_total, weight)
        log_squares = jnp.logaddexp(search.log_squares, 2 * weight)
        faults = {name: seen | info[name].astype(bool) for name, seen in search.faults.items()}
        is_taken = jnp.log(random.uniform(level_key)) < weight - log_total
        sample, info = jax.tree.map(
            lambda new, old: jnp.where(is_taken, new, old),
            (sample, info),
            (search.sample, search.info),
        )
        return _Reservoir(sample, info, state, log_total, log_squares, faults)

    faults = {name: info[name].astype(bool) for name in _FAULTS if name in info}
    first = _Reservoir(sample, info, state, info[LOG_WEIGHT], 2 * info[LOG_WEIGHT], faults)
    last = lax.fori_loop(1, CANDIDATES, consider, first)
    is_enough = 2 * last.log_total - last.log_squares >= np.log(_FEWEST_EFFECTIVE)
    info = {name: x for name, x in last.info.items() if name != LOG_WEIGHT} | last.faults
    info["failed"] = info.get("failed", False) | ~is_enough
    return last.sample, last.state, info
