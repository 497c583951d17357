"""What experts' choices earn: 0 if they pay like random ones, and 1 if like the best.

The chance of picking the very best arm would wrong an expert who picks one nearly as good.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ppl_its.model.arm_values import Values
from ppl_its.posterior.tables import option_values, spread
from ppl_its.problem import Problem

# From this many experts on, each one's gain borrows from the others'.
_CROWD = 5
# The sds between experts' gains that are weighed, under a half-normal prior with the sd below.
_SPREADS, _SPREAD_PRIOR = np.linspace(0.01, 1.2, 60), 0.4


class _Earnings(NamedTuple):
    """One expert's, for each draw of θ. `room` is what the best arm earns over a random pick."""

    earned: np.ndarray  # summed over the decisions, each with its Bayesian-bootstrap weight
    room: np.ndarray  # likewise
    unit: np.ndarray  # the room in an average decision
    gain: np.ndarray  # unweighted
    squares: np.ndarray  # of the decisions' gains about that
    decisions: int


def gains(problem: Problem, standards: Iterable[tuple[int, Values]]) -> dict[int, np.ndarray]:
    """One gain for each draw, of each expert in `standards`, by the values paired with them.

    Two imagined decisions, one random and one the best, keep a short log from looking certain. In a
    crowd there are more, which earn what the crowd does; the more alike its members, the more.
    """
    rng = np.random.default_rng(0)
    experts = {j: _earnings(problem, j, draws, rng) for j, draws in standards}
    mean, between, imagined = (
        _crowd(list(experts.values()), rng) if len(experts) >= _CROWD else (0, 0, 0)
    )
    found = {}
    for j, own in experts.items():
        random, best = rng.exponential(size=(2, len(own.unit))) * own.unit
        borrowed = imagined * own.unit
        usual = np.minimum(mean + between * rng.standard_normal(len(own.unit)), 1)
        total = own.room + random + best + borrowed
        found[j] = (own.earned + best + borrowed * usual) / np.where(total > 0, total, np.nan)
    return found


def _earnings(problem: Problem, j: int, draws: Values, rng: np.random.Generator) -> _Earnings:
    chosen, width = problem.chosen[j], problem.options(j).shape[-2]
    repeats = problem.demos[j].repeats
    if problem.options_change(j):
        rows = spread(len(chosen), max(1, 10_000_000 // (len(draws) * width)))
        at, arms, counts = np.arange(len(rows)), chosen[rows], repeats[rows]
    else:  # One row stands for all.
        arms, arm_of = np.unique(chosen, return_inverse=True)
        counts = np.bincount(arm_of, repeats)
        rows, at = np.zeros(1, int), np.zeros(len(arms), int)
    values = option_values(problem, j, draws, rows, draws.earnings)
    offered = np.isfinite(values)
    average = (np.where(offered, values, 0).sum(2) / offered.sum(2))[:, at]
    earned, room = values[:, at, arms] - average, values.max(2)[:, at] - average
    weights, unit = rng.gamma(counts, size=earned.shape), room @ counts / counts.sum()
    safe = np.where(unit > 0, unit, 1.0)
    gain = earned @ counts / counts.sum() / safe
    squares = ((earned - gain[:, None] * room) / safe[:, None]) ** 2 @ counts
    totals = ((weights * x).sum(1) for x in (earned, room))
    return _Earnings(next(totals), next(totals), unit, gain, squares, int(counts.sum()))


def _crowd(experts: list[_Earnings], rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """For each draw of θ, a draw of the experts' mean gain and of its sd between them; and how many
    decisions that knowledge is worth. This is a normal hierarchy, with the sd on a grid."""
    counts = np.array([x.decisions for x in experts])
    observed = np.array([x.gain for x in experts]).T
    # Where nobody decided twice, all the scatter is taken to be within experts.
    within = (sum(x.squares for x in experts) + 2 * observed.var(1)) / (
        counts.sum() - len(counts) + 2
    )
    within, fits = within.clip(1e-6)[:, None], []
    for sd in _SPREADS:
        weights = 1 / (sd**2 + within / counts)
        mean = (weights * observed).sum(1) / weights.sum(1)
        misfit = (weights * (observed - mean[:, None]) ** 2 - np.log(weights)).sum(1)
        score = -0.5 * (misfit + np.log(weights.sum(1)) + (sd / _SPREAD_PRIOR) ** 2)
        fits.append((score, mean + rng.standard_normal(len(mean)) / np.sqrt(weights.sum(1))))
    scores, means = np.array(fits).transpose(1, 0, 2)
    at = (softmax(scores, axis=0).cumsum(0)[:-1] < rng.random(len(within))).sum(0)
    return means[at, np.arange(len(at))], _SPREADS[at], within[:, 0] / _SPREADS[at] ** 2
