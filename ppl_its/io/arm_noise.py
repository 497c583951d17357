"""The prior for each arm's noise, where a log's rewards are skewed or differ in scatter.

An arm's average is the right estimate of its mean whatever the shape of its rewards, and a Gaussian
likelihood gives that estimate. What it needs is the average's variance. A sample variance is
smallest just when the rare rewards were missed, and the average is furthest off. So each arm's
prior holds one more residual, which fades as rewards come. `validation/means.py` has the result.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ppl_its.io.encoding import Encoding
from ppl_its.problem import Rows

# Of the arms' log noise sds: from nearly one noise for all, to a prior that is worth one residual.
NOISE_SPREADS = (0.1, 0.7)
TASK_SPREADS = (0.1, 1.0)  # the same for the tasks' scales
# An arm whose rewards are skewed may have missed this many of its own rare ones.
_OWN_MISSED = 3.0
# Each arm may have missed this many rare rewards like those of the others, unless it has had so
# many pulls that it would have met `_EXPECTED` of them.
_MISSED, _EXPECTED = 2.0, 5.0
_BY_CHANCE = 3.0  # A squared skew, or a variance, counts only past this many times the usual one.
_MOST_TIES = 36  # Rounding hides no more than three rewards that are one step off.
# Past these sizes, the sums of each arm would slow a fit by more than they are likely to be worth.
_MOST_ARMS, _MOST_IN_TASKS, _MOST_FEATURES, _MOST_PRODUCTS = 20_000, 64, 30_000, 4_000_000


class ArmNoise(NamedTuple):
    missed: Float[np.ndarray, " K"]  # see `Bandit`'s `missed_rewards`
    # Factors on the prior. An arm whose rewards are on a larger scale than most may also lie
    # further from the rest, and would otherwise be pulled to them against its own average.
    prior_variances: Float[np.ndarray, " K"]


def can_tell_noises(encoding: Encoding, *, is_one_task: bool) -> bool:
    coding = encoding.coding
    count = len(coding.arms)
    if not 1 < count <= (_MOST_ARMS if is_one_task else _MOST_IN_TASKS):
        return False
    if coding.is_contextual or coding.periods:
        return count * encoding.dim**2 <= _MOST_PRODUCTS
    return coding.is_independent or count * encoding.dim <= _MOST_FEATURES


def task_units(
    rewards: Float[np.ndarray, " n"], tasks: Int[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """The rough scale of each reward's task, over the usual one. Rare rewards do not count."""
    by_task = pd.Series(rewards).groupby(tasks)
    gaps = (rewards - by_task.transform("median")).abs().groupby(tasks).quantile(0.7).to_numpy()
    is_shown = gaps > 0
    if not is_shown.any():
        return np.ones(len(rewards))
    logs = np.log(np.where(is_shown, gaps, np.median(gaps[is_shown])))
    logs -= np.quantile(logs, 0.25)  # The model's usual task is a small one.
    # Only what chance cannot explain counts.
    sizes = by_task.size().to_numpy()
    chance = _BY_CHANCE * (1 / np.sqrt(sizes) + 2 / sizes)
    units = np.exp(np.where(np.abs(logs) > chance, logs, 0.0))
    return units[by_task.ngroup().to_numpy()]


def arm_noise(rows: Rows, count: int, floor: float, scale: float) -> ArmNoise:
    """For `count` arms. `floor` is the sd of the rewards' rounding, and `scale` their own."""
    weights = np.ones(len(rows.arms)) if rows.weights is None else np.asarray(rows.weights)

    def total(each: np.ndarray | float) -> Float[np.ndarray, " K"]:
        return np.bincount(rows.arms, weights * each, count)

    residuals, fitted = _residuals(rows, weights, count)
    pulls = total(1.0)
    freedom = (pulls - fitted).clip(0)
    if not freedom.any():
        return ArmNoise(np.full(count, scale / 2), np.ones(count))
    pooled = max(np.sqrt(total(residuals**2).sum() / freedom.sum()), floor, 1e-7 * scale)
    scores = residuals / pooled
    variances = (total(scores**2) / freedom.clip(1)).clip(1e-4)
    # The squared skew is about n / m where m of n rewards are rare and large.
    skews = pulls * total(scores**3) ** 2 / (freedom.clip(1) * variances) ** 3
    skews = (skews - _BY_CHANCE * 6 / (pulls + 6)).clip(0)

    # The rewards of an arm that has few may agree by chance, or by rounding.
    squares = 1 / (1 + freedom) + pulls.clip(0, _MOST_TIES) * (floor / pooled) ** 2
    squares += _OWN_MISSED * variances * skews
    rare_square = np.average(variances**2 * skews, weights=freedom)
    tasks = 1 if rows.tasks is None else len(np.unique(rows.tasks))
    expected = pulls / tasks * np.average(variances**2, weights=freedom) / max(rare_square, 1e-9)
    of_others = _MISSED * np.minimum(rare_square, freedom.clip(1) * variances.clip(1))
    squares += of_others * np.exp(-((expected / _EXPECTED) ** 2))

    usual = np.exp(np.average(np.log(variances), weights=freedom))
    moderated = (freedom * variances + usual) / (freedom + 1)
    factors = moderated / np.quantile(moderated[freedom > 0], 0.5, method="lower")
    return ArmNoise(pooled * np.sqrt(squares), (factors - _BY_CHANCE).clip(0) + 1)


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
