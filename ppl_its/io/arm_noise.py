"""Each arm's noise, where a log shows that one noise sd for all would misstate the arms' means.

An arm's average is the right estimate of its mean whatever the shape of its rewards, and a Gaussian
likelihood gives that estimate. What it needs is the average's variance. A sample variance is
smallest just when the rare rewards were missed, and the average is furthest off, so it is widened.
`validation/means.py` measures the result.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.problem import Rows

# Gaussian rewards with equal noise pass for unequal, or for skewed, about this often.
_P_UNEQUAL, _P_SKEWED = 0.01, 0.005
# A variance from m rare rewards is widened by the factor 1 + this / m.
_SKEW_WIDENING = 3.0
# Each arm may have missed this many rare rewards like those of the others, unless it has had so
# many pulls that it would have met `_EXPECTED` of them.
_MISSED, _EXPECTED = 2.0, 5.0
# An agent keeps the ratios, so no arm may look so quiet that one surprise outweighs all else.
_LEAST_RATIO = 0.1


class ArmNoise(NamedTuple):
    sd: float  # pooled over the arms
    ratios: np.ndarray  # (K,): the sd to assume for each arm, over that
    # (K,): factors on the prior. An arm whose rewards are on a larger scale than most may also lie
    # further from the rest, and would otherwise be pulled to them against its own average.
    prior_variances: np.ndarray


def arm_noise(rows: Rows, count: int, floor: float) -> ArmNoise | None:
    """None if one noise sd will do for all `count` arms.

    `floor` is the least sd that the rewards can show, given their rounding.
    """
    from scipy.special import chdtrc, ndtri, stdtrit  # SciPy is slow to import.

    weights = np.ones(len(rows.arms)) if rows.weights is None else rows.weights

    def total(each: np.ndarray | float) -> np.ndarray:
        return np.bincount(rows.arms, weights * each, count)

    pulls = total(1.0)
    residuals = rows.rewards - (total(rows.rewards) / pulls.clip(1))[rows.arms]
    freedom = (pulls - 1).clip(0)
    if rows.features is not None:  # Each arm has a regression of its own.
        for arm, at in pd.Series(residuals).groupby(rows.arms).indices.items():
            residuals[at], rank = _unexplained(residuals[at], rows.features[at], weights[at])
            freedom[arm] -= rank
    pooled = np.sqrt(total(residuals**2).sum() / max(freedom.sum(), 1))
    if not (freedom.any() and pooled > floor):
        return None
    # From here on, variances are in units of the pooled one.
    scores, seen, f = residuals / pooled, freedom > 0, freedom.clip(1)
    own = (total(scores**2) / f).clip(max(1e-4, (floor / pooled) ** 2))
    # The squared skewness. Where m of n rewards are rare and large, it is about n / m.
    skew = pulls * total(scores**3) ** 2 / (f * own) ** 3

    mean_log = np.average(np.log(own), weights=freedom)
    bartlett = freedom.sum() * (np.log(np.average(own, weights=freedom)) - mean_log)
    others = max(seen.sum() - 1, 1)
    bartlett /= 1 + ((1 / f[seen]).sum() - 1 / freedom.sum()) / (3 * others)
    n, skews = pulls[freedom > 1], skew[freedom > 1]
    skewness = (skews * (n + 1) * (n + 3) / (6 * (n - 2))).sum()  # each in units of its variance
    if chdtrc(others, bartlett) > _P_UNEQUAL and chdtrc(max(len(n), 1), skewness) > _P_SKEWED:
        return None

    # One more residual of a typical size keeps a few rewards that happen to agree from misleading.
    moderated = np.where(seen, own + np.exp(mean_log) / f, 1.0)
    variances = moderated * (1 + _SKEW_WIDENING * skew / pulls.clip(1))
    rare_square = np.average(own**2 * skew, weights=freedom)
    expected = pulls * np.average(own**2, weights=freedom) / max(rare_square, 1e-9)
    missed = _MISSED * np.minimum(rare_square / f, own.clip(1))
    variances += missed * np.exp(-((expected / _EXPECTED) ** 2))
    ratios = np.sqrt(variances) * stdtrit(freedom + 2, 0.95) / ndtri(0.95)  # as Student's interval
    ratios = np.where(seen, ratios, root_mean_square(ratios[seen]))
    factors = moderated / np.quantile(moderated[seen], 0.5, method="lower")
    return ArmNoise(float(pooled), ratios.clip(_LEAST_RATIO), factors.clip(1))


def root_mean_square(ratios: np.ndarray) -> float:
    """The ratio for an arm that has shown no noise yet, and may be like any of these."""
    return float(np.sqrt(np.mean(ratios**2)))


def _unexplained(
    centred: np.ndarray, features: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, int]:
    """The residuals of least squares, and the number of slopes that it fitted."""
    columns, root = features[:, np.ptp(features, axis=0) > 0], np.sqrt(weights)
    columns = (columns - weights @ columns / weights.sum()) / columns.std(0)
    slopes, _, rank, _ = np.linalg.lstsq(root[:, None] * columns, root * centred, rcond=1e-9)
    return centred - columns @ slopes, int(rank)
