"""What experts' choices earn: 0 if they pay like random ones, and 1 if like the best.

The chance of picking the very best arm would wrong an expert who picks one nearly as good.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from ppl_its.inference.values import Values
from ppl_its.posterior.tables import at_decisions, spread
from ppl_its.problem import Problem
from ppl_its.problem.table import Decisions

# From this many experts on, each one's gain borrows from the others'.
_CROWD = 5
# The sds between experts' gains that are weighed, and the sd of their half-normal prior.
_SPREADS = np.linspace(0.01, 1.2, 60)
_SPREAD_PRIOR = 0.4
_WORK = 10_000_000  # draws × sets of options × options, for one expert


class _Trials(NamedTuple):
    """One expert's independent trials: their decisions, or in a log of several tasks their tasks.

    Each column stands for `counts` alike ones.
    """

    earned: Float[np.ndarray, "n M"]  # what their choices earn over random ones
    room: Float[np.ndarray, "n M"]  # what the best arms would
    counts: Float[np.ndarray, " M"]


class _Earnings(NamedTuple):
    """One expert's, for each draw of θ."""

    earned: Float[np.ndarray, " n"]  # summed over the trials, with Bayesian-bootstrap weights
    room: Float[np.ndarray, " n"]  # likewise
    unit: Float[np.ndarray, " n"]  # the room in an average trial
    gain: Float[np.ndarray, " n"]  # unweighted
    squares: Float[np.ndarray, " n"]  # of the trials' gains about that
    trials: float


class _Peers(NamedTuple):
    """For each draw of θ, a draw of what the experts' gains are like."""

    mean: Float[np.ndarray, " n"] | float = 0.0
    sd: Float[np.ndarray, " n"] | float = 0.0  # between experts
    trials: Float[np.ndarray, " n"] | float = 0.0  # how many that knowledge is worth


def gains(
    problem: Problem, standards: Iterable[tuple[int, Values]]
) -> dict[int, Float[np.ndarray, " n"]]:
    """One gain for each draw, of each expert in `standards`, by the values paired with them.

    Two imagined trials, one random and one the best, keep a short log from looking certain. In a
    crowd there are more, which earn what the crowd does; the more alike its members, the more.
    """
    rng = np.random.default_rng(0)
    spans = problem.decisions.spans(len(problem.demos))
    experts = {}
    for j, draws in standards:
        trials = _trials(problem.decisions.take(spans[j]), draws, by_task=problem.num_tasks > 1)
        experts[j] = _earnings(trials, rng)
    peers = _peers(list(experts.values()), rng) if len(experts) >= _CROWD else _Peers()
    found = {}
    for j, own in experts.items():
        random, best = rng.exponential(size=(2, len(own.unit))) * own.unit
        borrowed = peers.trials * own.unit
        usual = np.minimum(peers.mean + peers.sd * rng.standard_normal(len(own.unit)), 1)
        total = own.room + random + best + borrowed
        found[j] = (own.earned + best + borrowed * usual) / np.where(total > 0, total, np.nan)
    return found


def gain_of_shifts(
    table: Decisions, draws: Values, shifts: Float[np.ndarray, "n N K"]
) -> Float[np.ndarray, " n"]:
    """What it adds to a gain that the options' chances in these decisions move by `shifts`."""
    values = at_decisions(Values.earnings, draws, table)
    offered = np.isfinite(values)
    earned = (shifts * np.where(offered, values, 0.0)).sum(2) @ table.weights
    room = (values.max(2) - values.mean(2, where=offered)) @ table.weights
    return earned / np.where(room > 0, room, np.nan)


def _trials(table: Decisions, draws: Values, *, by_task: bool) -> _Trials:
    size = max(table.width, draws.theta.shape[-1]) if by_task else table.width
    most = max(1, _WORK // (len(draws) * size))
    first, set_of = table.sets()
    if len(first) > most:
        table = table.take(spread(table.num_rows, most))
        first, set_of = table.sets()
    values = at_decisions(Values.earnings, draws, table.take(first))
    offered = np.isfinite(values)
    average = np.where(offered, values, 0).sum(2) / offered.sum(2)

    # Equal choices from one set of options need only one column.
    distinct, column_of = np.unique(set_of * table.width + table.choice, return_inverse=True)
    sets, arms = np.divmod(distinct, table.width)
    counts = np.bincount(column_of, table.weights)
    earned = values[:, sets, arms] - average[:, sets]
    room = (values.max(2) - average)[:, sets]
    if not by_task:
        return _Trials(earned, room, counts)
    tasks, task_of = np.unique(table.task[first[sets]], return_inverse=True)

    def summed(columns: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(task_of, counts * draw) for draw in columns])

    return _Trials(summed(earned), summed(room), np.ones(len(tasks)))


def _earnings(trials: _Trials, rng: np.random.Generator) -> _Earnings:
    earned, room, counts = trials
    weights = rng.gamma(counts, size=earned.shape)
    unit = room @ counts / counts.sum()
    divisor = np.where(unit > 0, unit, 1.0)
    gain = earned @ counts / counts.sum() / divisor
    squares = ((earned - gain[:, None] * room) / divisor[:, None]) ** 2 @ counts
    return _Earnings(
        (weights * earned).sum(1), (weights * room).sum(1), unit, gain, squares, counts.sum()
    )


def _peers(experts: list[_Earnings], rng: np.random.Generator) -> _Peers:
    """From a normal hierarchy, with the sd between experts on a grid."""
    counts = np.array([x.trials for x in experts])
    observed = np.array([x.gain for x in experts]).T
    # Where nobody decided twice, all the scatter is taken to be within experts.
    squares = sum(x.squares for x in experts) + 2 * observed.var(1)
    within = (squares / (counts.sum() - len(counts) + 2)).clip(1e-6)
    scores = np.empty((len(_SPREADS), len(within)))
    means = np.empty_like(scores)
    for at, sd in enumerate(_SPREADS):
        weights = 1 / (sd**2 + within[:, None] / counts)
        precision = weights.sum(1)
        mean = (weights * observed).sum(1) / precision
        misfit = (weights * (observed - mean[:, None]) ** 2 - np.log(weights)).sum(1)
        scores[at] = -0.5 * (misfit + np.log(precision) + (sd / _SPREAD_PRIOR) ** 2)
        means[at] = mean + rng.standard_normal(len(mean)) / np.sqrt(precision)
    picked = (softmax(scores, axis=0).cumsum(0)[:-1] < rng.random(len(within))).sum(0)
    sds = _SPREADS[picked]
    return _Peers(means[picked, np.arange(len(picked))], sds, within / sds**2)
