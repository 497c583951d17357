"""What draws of θ say about the arms."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.model.arm_values import OwnArmMeans, Values
from ppl_its.problem import Bandit, Problem, checks
from ppl_its.problem.bandit import arm_labels
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.text import quoted

CELLS = 4_000_000
_MAX_DECISIONS = 20


def slices(count: int, width: int) -> Iterator[slice]:
    """Cut `count` rows of `width` numbers into pieces that fit in memory."""
    step = max(1, CELLS // max(width, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def spread(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` positions. They are random, since a log can be periodic."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def scores(draws: Values, options: Any) -> np.ndarray:
    """(n, K): numbers in the order of the options' mean rewards, and equal for equal options."""
    if isinstance(options, Diagonal) or isinstance(draws, OwnArmMeans):
        return draws.scores(draws.linear(options))
    distinct, copy_of = np.unique(options, axis=0, return_inverse=True)
    return draws.scores(draws.linear(distinct))[:, copy_of]


def among_best(values: np.ndarray, top: int = 1) -> np.ndarray:
    """(..., K): 1 for the `top` largest values, and else 0. Ties share their places equally."""
    last = np.partition(values, -top, axis=-1)[..., -top, None]
    above, tied = values > last, values == last
    return above + tied * ((top - above.sum(-1, keepdims=True)) / tied.sum(-1, keepdims=True))


def prob_best(draws: Values, options: Any, offered: np.ndarray, top: int = 1) -> np.ndarray:
    """(K,): each option's chance of being among the `top` best on offer."""
    total = np.zeros(len(options))
    for part in slices(len(draws), len(options)):
        total += among_best(np.where(offered, scores(draws[part], options), -np.inf), top).sum(0)
    return total / len(draws)


def arm_table(
    bandit: Bandit, draws: Values, options: Any, offered: np.ndarray, interval: float
) -> pd.DataFrame:
    """Each option's mean reward (a click rate, for clicks) and its chance of being best."""

    def linear(part: slice) -> np.ndarray:
        return (
            draws.theta[:, part] if isinstance(options, Diagonal) else draws.linear(options[part])
        )

    pieces = slices(len(options), len(draws))
    parts = [describe(draws.means(linear(part)), interval) for part in pieces]
    table = pd.concat(parts).assign(prob_best=prob_best(draws, options, offered))
    return table.set_axis(pd.Index(arm_labels(bandit, len(options)), name="arm"))[offered]


def option_values(
    problem: Problem,
    j: int,
    draws: Values,
    rows: np.ndarray,
    worth: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """(draws, rows, K): the `worth` of a·θ at some of expert j's decisions; −∞ if not on offer."""
    options, available = problem.options(j), problem.demos[j].available
    if options.ndim == 3:
        values = worth(draws.linear(options[rows]))
    else:
        values = worth(draws.linear(problem.bandit.options))[:, None]
    values = np.broadcast_to(values, (len(draws), len(rows), options.shape[-2]))
    return values if available is None else np.where(available[rows], values, -np.inf)


def decisions(problem: Problem) -> list[np.ndarray]:
    """The distinct options (K, d) of each decision over which chances of being best are averaged.

    That is the arms, or where features change, an even spread of the logged decisions.
    """
    logs = [log for log in (*problem.demos, problem.history) if log is not None]
    logs = [log for log in logs if log.features is not None and log.features.ndim == 3]
    starts = np.cumsum([0, *map(len, logs)])
    found = []
    for row in np.linspace(0, starts[-1] - 1, min(starts[-1], _MAX_DECISIONS)).astype(int):
        at = np.searchsorted(starts, row, side="right") - 1
        options, offered = logs[at].features[row - starts[at]], getattr(logs[at], "available", None)
        found.append(options if offered is None else options[offered[row - starts[at]]])
    if not found and problem.bandit.is_independent:
        return [problem.bandit.options] * (problem.bandit.dim > 1)
    if not found and problem.bandit.actions is not None:
        found = [problem.bandit.actions]
    return [options for x in found if len(options := np.unique(x, axis=0)) > 1]


def arm_name(problem: Problem, arm: int) -> str:
    """As a sentence calls it."""
    label = arm_labels(problem.bandit, arm + 1)[arm]
    return quoted(label) if isinstance(label, str) else f"arm {label}"


def ends(interval: float) -> list[float]:
    """The quantile levels of a central interval."""
    if not 0 < checks.number(interval, "interval") < 1:
        raise InputError(f"interval must lie between 0 and 1, not {interval}")
    return [(1 - interval) / 2, (1 + interval) / 2]


def describe(values: np.ndarray, interval: float) -> pd.DataFrame:
    """The mean, sd and central interval of each column of draws."""
    low, high = np.quantile(values, ends(interval), axis=0)
    return pd.DataFrame({"mean": values.mean(0), "sd": values.std(0), "low": low, "high": high})
