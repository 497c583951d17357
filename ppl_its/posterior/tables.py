"""What draws of θ say about the arms, in one task or in each of several."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.inference.values import Values
from ppl_its.problem import Bandit, Problem, checks
from ppl_its.problem.bandit import arm_labels
from ppl_its.problem.table import Decisions, Options
from ppl_its.problem.tasks import Tasks
from ppl_its.runtime.arrays import AnyArray
from ppl_its.runtime.diagonal import Diagonal
from ppl_its.runtime.mapping import CELLS
from ppl_its.runtime.text import quoted

_MAX_OCCASIONS = 20


def slices(count: int, width: int) -> Iterator[slice]:
    """Cut `count` rows of `width` numbers into pieces that fit in memory."""
    step = max(1, CELLS // max(width, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def spread(count: int, most: int) -> Int[np.ndarray, " n"]:
    """At most `most` of `count` positions. They are random, since a log can be periodic."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def among_best(values: Float[np.ndarray, "... K"], top: int = 1) -> Float[np.ndarray, "... K"]:
    """1 for the `top` largest values, and else 0. Ties share their places equally."""
    last = np.partition(values, -top, axis=-1)[..., -top, None]
    above = values > last
    tied = values == last
    return above + tied * ((top - above.sum(-1, keepdims=True)) / tied.sum(-1, keepdims=True))


def prob_best(
    draws: Values, options: Options, offered: Bool[np.ndarray, "*#T K"], top: int = 1
) -> Float[np.ndarray, "*T K"]:
    """Each option's chance of being among the `top` best on offer."""
    total = np.zeros((*draws.theta.shape[1:-1], len(options)))
    for part in slices(len(draws), total.size):
        total += among_best(np.where(offered, draws[part].scores(options), -np.inf), top).sum(0)
    return total / len(draws)


def arm_table(
    bandit: Bandit,
    draws: Values,
    options: Options,
    offered: Bool[np.ndarray, "*T K"],
    interval: float,
    tasks: Tasks | None = None,
) -> pd.DataFrame:
    """Each offered option's mean reward (a click rate, for clicks) and its chance of being best."""
    index = labelled(tasks, arm=arm_labels(bandit, len(options)))
    rows = np.arange(len(index)).reshape(-1, len(options))
    # Independent arms have no more means than θ has entries, so they need no pieces.
    pieces = [slice(None)]
    if not isinstance(options, Diagonal):
        pieces = list(slices(len(options), len(draws) * len(rows)))
    parts = []
    for part in pieces:
        means = draws.means(options if len(pieces) == 1 else options[part])
        parts.append(describe(means, interval).set_axis(rows[:, part].ravel()))
    table = pd.concat(parts).sort_index().set_axis(index)
    table["prob_best"] = prob_best(draws, options, offered).ravel()
    return table[offered.ravel()]


def task_arms(problem: Problem) -> Bool[np.ndarray, "T K"]:
    """The arms that were ever on offer in each task. Where nobody chose, all are."""
    table = problem.decisions
    found = np.zeros((problem.num_tasks, problem.width), bool)
    if table.offered is not None:
        np.logical_or.at(found, table.task, table.offered)
    found[~found.any(1)] = True
    found[tasks_of_pulls(problem), problem.rows.arms] = True
    return found


def tasks_of_pulls(problem: Problem) -> Int[np.ndarray, " n"]:
    rows = problem.rows
    return np.zeros(len(rows.arms), int) if rows.tasks is None else np.asarray(rows.tasks)


def in_tasks(draws: Values, tasks: Int[AnyArray, " N"]) -> Values:
    """With a θ for each of some rows. That of a lone task serves them all, and is not copied."""
    return draws.of_tasks(np.asarray(tasks)) if draws.theta.ndim == 3 else draws


def at_decisions(
    worth: Callable[[Values, Options], np.ndarray], draws: Values, table: Decisions
) -> Float[np.ndarray, "n N K"]:
    """What each option is `worth` in its decision's task; −∞ if it was not on offer."""
    values = worth(in_tasks(draws, table.task), table.options)
    values = values.reshape(len(draws), -1, table.width)
    values = np.broadcast_to(values, (len(draws), table.num_rows, table.width))
    return values if table.offered is None else np.where(table.offered, values, -np.inf)


class Occasion(NamedTuple):
    """The distinct options of one decision."""

    task: int
    options: Options


def decisions(problem: Problem) -> list[Occasion]:
    """Those over which chances of being best are averaged.

    That is the arms in an even spread of the tasks, or where features change, an even spread of the
    logged decisions.
    """
    options = problem.bandit.options
    if options is None:
        found = [Occasion(task, np.unique(x, axis=0)) for task, x in _logged_options(problem)]
    else:
        distinct = options if isinstance(options, Diagonal) else np.unique(options, axis=0)
        found = [Occasion(task, distinct) for task in _evenly(problem.num_tasks)]
    return [occasion for occasion in found if len(occasion.options) > 1]


def _logged_options(problem: Problem) -> Iterator[Occasion]:
    table = problem.decisions
    history = problem.history
    pulls = np.zeros((0, 1, 1))
    if history is not None and history.features is not None and history.features.ndim == 3:
        pulls = history.features
    tasks = np.zeros(len(pulls), int)
    if problem.tasks is not None and history is not None and history.tasks is not None:
        tasks = problem.tasks.positions(history.tasks)
    for row in _evenly(table.num_rows + len(pulls)):
        if row < table.num_rows:
            offered = slice(None) if table.offered is None else table.offered[row]
            yield Occasion(int(table.task[row]), table.options[row][offered])
        else:
            yield Occasion(int(tasks[row - table.num_rows]), pulls[row - table.num_rows])


def _evenly(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _MAX_OCCASIONS)).astype(int).tolist()


def arm_name(problem: Problem, arm: int) -> str:
    """As a sentence calls it."""
    label = arm_labels(problem.bandit, arm + 1)[arm]
    return quoted(label) if isinstance(label, str) else f"arm {label}"


def labelled(tasks: Tasks | None, **labels: Iterable[Hashable]) -> pd.Index:
    """An index of one kind of label, within each task if there are several."""
    if tasks is not None:
        return pairs(task=tasks.names, **labels)
    ((name, values),) = labels.items()
    return pd.Index(list(values), name=name)


def pairs(**labels: Iterable[Hashable]) -> pd.MultiIndex:
    """Every pair, with levels in the given order. Sorted anew, they would slow each look-up."""
    first, second = (pd.Index(list(values)) for values in labels.values())
    codes = np.divmod(np.arange(len(first) * len(second)), len(second))
    return pd.MultiIndex([first, second], codes, names=list(labels))


def ends(interval: float) -> list[float]:
    """The quantile levels of a central interval."""
    if not 0 < checks.number(interval, "interval") < 1:
        raise InputError(f"interval must lie between 0 and 1, not {interval}")
    return [(1 - interval) / 2, (1 + interval) / 2]


def describe(values: Float[np.ndarray, "n ..."], interval: float) -> pd.DataFrame:
    """The `mean`, `sd`, `low` and `high` of each entry of the draws, with a row for each."""
    columns = values.reshape(len(values), -1)
    figures = np.empty((4, columns.shape[1]))
    levels = ends(interval)
    for part in slices(columns.shape[1], len(columns)):
        some = columns[:, part]
        figures[:, part] = some.mean(0), some.std(0), *np.quantile(some, levels, axis=0)
    return pd.DataFrame(figures.T, columns=["mean", "sd", "low", "high"])
