"""Whether ranks are uniform, by simultaneous bands on their ECDF (Säilynoja et al. 2022)."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpyro import diagnostics
from scipy.stats import binom, poisson, rankdata

_MAX_POINTS = 50


class Band(NamedTuple):
    """Of uniform ranks, between `low` and `high` lie below each of the `cuts`, all at once."""

    cuts: Int[np.ndarray, " points"]
    expected: Float[np.ndarray, " points"]  # the share below each cut
    low: Int[np.ndarray, " points"]
    high: Int[np.ndarray, " points"]


def rank_of_first(
    rng: np.random.Generator, values: Float[np.ndarray, "n q"]
) -> Int[np.ndarray, " q"]:
    """How many of the other rows of `values` lie below the first. Ties fall at random."""
    below = (values[1:] < values[0]).sum(0)
    tied = (values[1:] == values[0]).sum(0)
    return below + rng.integers(tied + 1)


def count_below(
    ranks: Int[np.ndarray, "n q"], cuts: Int[np.ndarray, " points"]
) -> Int[np.ndarray, "q points"]:
    return np.stack([np.searchsorted(column, cuts) for column in np.sort(ranks, axis=0).T])


@lru_cache(maxsize=32)
def band(count: int, num_draws: int, miss: float) -> Band:
    """The band that `count` uniform ranks from 0 to `num_draws` leave with a chance of ≤ `miss`."""
    cuts = np.linspace(0, num_draws + 1, min(num_draws + 1, _MAX_POINTS) + 1).round().astype(int)
    expected = cuts / (num_draws + 1)

    def pointwise(gamma: float) -> Band:
        low = np.r_[0, binom.ppf(gamma / 2, count, expected[1:-1]), count]
        high = np.r_[0, binom.isf(gamma / 2, count, expected[1:-1]), count]
        return Band(cuts, expected, low.astype(int), high.astype(int))

    # The pointwise level lies between Bonferroni's and the simultaneous one itself.
    safe, unsafe = miss / len(cuts), miss
    for _ in range(10):
        middle = np.sqrt(safe * unsafe)
        if _coverage(pointwise(middle), count) >= 1 - miss:
            safe = middle
        else:
            unsafe = middle
    return pointwise(safe)


def _coverage(band: Band, count: int) -> float:
    """Exactly: multinomial counts are independent Poisson ones, given that they sum to `count`."""
    chances = np.ones(1)  # of each running total in the band, without having left it
    for k, rate in enumerate(count * np.diff(band.expected)):
        steps = np.arange(band.low[k + 1] - band.high[k], band.high[k + 1] - band.low[k] + 1)
        chances = np.convolve(poisson.pmf(steps, rate), chances, "valid")
    return float(chances[0] / poisson.pmf(count, count))


def autocorrelation(values: Float[np.ndarray, "n q"], lags: int) -> Float[np.ndarray, "lags 2*q"]:
    """A chain's autocorrelation in each of q quantities, from lag 1 on.

    It is taken in the ranks and in their distance from the middle, side by side,
    because NUTS can alternate about the middle while it stays in the tails.
    """
    ranks = rankdata(values, axis=0) - (len(values) + 1) / 2
    series = np.concatenate([ranks, np.abs(ranks) - np.abs(ranks).mean(0)], axis=1)
    with np.errstate(invalid="ignore"):  # A constant series has none.
        return np.nan_to_num(diagnostics.autocorrelation(series)[1 : lags + 1])
