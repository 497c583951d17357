"""Each arm's noise, where a log shows that one noise sd for all would misstate the arms' means.

An arm's average is the right estimate of its mean whatever the shape of its rewards, and a Gaussian
likelihood gives that estimate. What it needs is the average's variance. A sample variance is
smallest just when the rare rewards were missed, and the average is furthest off, so it is widened.
`validation/means.py` measures the result.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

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
    ratios: Float[np.ndarray, " K"]  # the sd to assume for each arm, over that
    # Factors on the prior. An arm whose rewards are on a larger scale than most may also lie
    # further from the rest, and would otherwise be pulled to them against its own average.
    prior_variances: Float[np.ndarray, " K"]


class _Scatter(NamedTuple):
    """Of each arm's residuals, in units of the pooled sd."""

    pulls: Float[np.ndarray, " K"]
    freedom: Float[np.ndarray, " K"]
    variance: Float[np.ndarray, " K"]
    skew: Float[np.ndarray, " K"]  # squared: about n / m where m of n rewards are rare and large

    def pooled(self, values: Float[np.ndarray, " K"]) -> float:
        return np.average(values, weights=self.freedom)


def arm_noise(rows: Rows, count: int, floor: float) -> ArmNoise | None:
    """None if one noise sd will do for all `count` arms.

    `floor` is the least sd that the rewards can show, given their rounding.
    """
    weights = np.ones(len(rows.arms)) if rows.weights is None else np.asarray(rows.weights)

    def total(each: np.ndarray | float) -> Float[np.ndarray, " K"]:
        return np.bincount(rows.arms, weights * each, count)

    residuals, fitted = _residuals(rows, weights, count)
    pulls = total(1.0)
    freedom = (pulls - fitted).clip(0)
    pooled = np.sqrt(total(residuals**2).sum() / max(freedom.sum(), 1))
    if not (freedom.any() and pooled > floor):
        return None
    scores = residuals / pooled
    variance = (total(scores**2) / freedom.clip(1)).clip(max(1e-4, (floor / pooled) ** 2))
    skew = pulls * total(scores**3) ** 2 / (freedom.clip(1) * variance) ** 3
    scatter = _Scatter(pulls, freedom, variance, skew)
    return None if _is_plain(scatter) else _widened(scatter, float(pooled))


def _residuals(rows: Rows, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """About each arm's mean in each task, and its own slopes; and how many numbers those are."""
    tasks = 0 if rows.tasks is None else rows.tasks
    kinds, cell = np.unique(tasks * count + rows.arms, return_inverse=True)
    fitted = np.bincount(kinds % count, minlength=count)
    values = rows.rewards[:, None] if rows.features is None else np.c_[rows.rewards, rows.features]
    sums = pd.DataFrame(weights[:, None] * values).groupby(cell).sum().to_numpy()
    centred = values - (sums / np.bincount(cell, weights)[:, None])[cell]
    residuals = centred[:, 0]
    if rows.features is not None:
        for arm, at in pd.Series(residuals).groupby(rows.arms).indices.items():
            varies = np.ptp(centred[at, 1:], axis=0) > 1e-12 * abs(rows.features[at]).max(0)
            columns = centred[at, 1:][:, varies] / centred[at, 1:].std(0)[varies]
            root = np.sqrt(weights[at])
            weighted = root[:, None] * columns
            slopes, _, rank, _ = np.linalg.lstsq(weighted, root * residuals[at], rcond=1e-9)
            residuals[at] -= columns @ slopes
            fitted[arm] += rank
    return residuals, fitted


def _is_plain(scatter: _Scatter) -> bool:
    """Whether the residuals pass Bartlett's test of equal variances, and a test of their skew."""
    from scipy.special import chdtrc  # SciPy is slow to import.

    freedom = scatter.freedom[scatter.freedom > 0]
    others = max(len(freedom) - 1, 1)
    gap = np.log(scatter.pooled(scatter.variance)) - scatter.pooled(np.log(scatter.variance))
    correction = 1 + ((1 / freedom).sum() - 1 / freedom.sum()) / (3 * others)
    is_equal = chdtrc(others, freedom.sum() * gap / correction) > _P_UNEQUAL
    n = scatter.pulls[scatter.freedom > 1]
    skews = scatter.skew[scatter.freedom > 1] * (n + 1) * (n + 3) / (6 * (n - 2))  # in variances
    return bool(is_equal and chdtrc(max(len(n), 1), skews.sum()) > _P_SKEWED)


def _widened(scatter: _Scatter, pooled_sd: float) -> ArmNoise:
    from scipy.special import ndtri, stdtrit

    pulls, freedom, own, skew = scatter
    seen = freedom > 0
    # One more residual of a typical size keeps a few rewards that happen to agree from misleading.
    moderated = np.where(seen, own + np.exp(scatter.pooled(np.log(own))) / freedom.clip(1), 1.0)
    variances = moderated * (1 + _SKEW_WIDENING * skew / pulls.clip(1))
    rare_square = scatter.pooled(own**2 * skew)
    expected = pulls * scatter.pooled(own**2) / max(rare_square, 1e-9)
    missed = _MISSED * np.minimum(rare_square / freedom.clip(1), own.clip(1))
    variances += missed * np.exp(-((expected / _EXPECTED) ** 2))
    ratios = np.sqrt(variances) * stdtrit(freedom + 2, 0.95) / ndtri(0.95)  # as Student's interval
    ratios = np.where(seen, ratios, root_mean_square(ratios[seen]))
    factors = moderated / np.quantile(moderated[seen], 0.5, method="lower")
    return ArmNoise(pooled_sd, ratios.clip(_LEAST_RATIO), factors.clip(1))


def root_mean_square(ratios: Float[np.ndarray, " K"]) -> float:
    """The ratio for an arm that has shown no noise yet, and may be like any of these."""
    return float(np.sqrt(np.mean(ratios**2)))
