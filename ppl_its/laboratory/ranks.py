"""Whether ranks are uniform, by simultaneous bands on their ECDF (Säilynoja et al. 2022)."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpyro import diagnostics
from scipy.stats import binom, poisson, rankdata

_MAX_POINTS = 50


class Band(NamedTuple):
    """Of uniform ranks, between `low` and `high` lie below each of the `cuts`, all at once."""

    cuts: np.ndarray
    expected: np.ndarray  # the share below each cut
    low: np.ndarray
    high: np.ndarray


def rank_of_first(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """(q,): how many of the other rows of `values` lie below the first. Ties fall at random."""
    below, tied = (values[1:] < values[0]).sum(0), (values[1:] == values[0]).sum(0)
    return below + rng.integers(tied + 1)


def count_below(ranks: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """(q, points), from ranks (n, q)."""
    return np.stack([np.searchsorted(column, cuts) for column in np.sort(ranks, axis=0).T])


@lru_cache(maxsize=32)
def band(count: int, num_draws: int, miss: float) -> Band:
    """The band that `count` uniform ranks from 0 to `num_draws` leave with a chance of ≤ `miss`."""
    cuts = np.linspace(0, num_draws + 1, min(num_draws + 1, _MAX_POINTS) + 1).round().astype(int)
    expected = cuts / (num_draws + 1)

    def pointwise(gamma: float) -> Band:
        low, high = (f(gamma / 2, count, expected[1:-1]) for f in (binom.ppf, binom.isf))
        return Band(cuts, expected, *(np.r_[0, x, count].astype(int) for x in (low, high)))

    # The pointwise level lies between Bonferroni's and the simultaneous one itself.
    safe, unsafe = miss / len(cuts), miss
    for _ in range(10):
        middle = np.sqrt(safe * unsafe)
        enough = _coverage(pointwise(middle), count) >= 1 - miss
        safe, unsafe = (middle, unsafe) if enough else (safe, middle)
    return pointwise(safe)


def _coverage(band: Band, count: int) -> float:
    """Exactly: multinomial counts are independent Poisson ones, given that they sum to `count`."""
    chances = np.ones(1)  # of each running total in the band, without having left it
    for k, rate in enumerate(count * np.diff(band.expected)):
        steps = np.arange(band.low[k + 1] - band.high[k], band.high[k + 1] - band.low[k] + 1)
        chances = np.convolve(poisson.pmf(steps, rate), chances, "valid")
    return float(chances[0] / poisson.pmf(count, count))


def autocorrelation(values: np.ndarray, lags: int) -> np.ndarray:
    """(lags, 2 q): a chain's autocorrelation from lag 1 on, from `values` (draw, q).

    It is taken in the ranks and in their distance from the middle, side by side,
    because NUTS can alternate about the middle while it stays in the tails.
    """
    ranks = rankdata(values, axis=0) - (len(values) + 1) / 2
    series = np.concatenate([ranks, np.abs(ranks) - np.abs(ranks).mean(0)], axis=1)
    with np.errstate(invalid="ignore"):  # A constant series has none.
        return np.nan_to_num(diagnostics.autocorrelation(series)[1 : lags + 1])
