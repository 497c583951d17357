"""What a fit says at each of a log's decisions, and whether it is a fit to that log."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.inference.values import Values
from ppl_its.io import Log
from ppl_its.policies.batches import thompson_chances
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import among_best, at_decisions, slices
from ppl_its.problem import Decisions, Problem
from ppl_its.problem.table import Options

Fit: TypeAlias = Callable[..., Posterior]  # `fit_quietly`, with the user's options
Worth: TypeAlias = Callable[[Values, Options], np.ndarray]  # such as `Values.means`


def are_alike(draws: Values, table: Decisions) -> bool:
    """Whether each option has the same worth in all the decisions."""
    return draws.theta.ndim == 2 and not table.options_change


def pieces(worth: Worth, draws: Values, table: Decisions) -> Iterator[tuple[slice, np.ndarray]]:
    """Some of the decisions, and the `worth` (draws, decisions, K) of every option, offered or not.

    Where the decisions are all alike, one stands for them.
    """
    if are_alike(draws, table):
        yield slice(None), worth(draws, table.options)[:, None]
        return
    # Across tasks, each decision gets a θ of its own.
    width = table.width if draws.theta.ndim == 2 else max(table.width, draws.theta.shape[-1])
    table = table._replace(offered=None)
    for part in slices(table.num_rows, len(draws) * width):
        yield part, at_decisions(worth, draws, table.take(part))


def at_arms(piece: np.ndarray, arms: Int[np.ndarray, " n"]) -> Float[np.ndarray, "draws n"]:
    return np.take_along_axis(piece, arms[None, :, None], axis=2)[..., 0]


def chances_of_being_best(draws: Values, table: Decisions) -> Float[np.ndarray, "N K"]:
    """How often Thompson sampling would play each option."""
    offered = np.ones((table.num_rows, table.width), bool)
    if table.offered is not None:
        offered = np.asarray(table.offered)
    if draws.theta.ndim == 3:
        parts = pieces(Values.scores, draws, table)
        return np.vstack([among_best(np.where(offered[at], x, -np.inf)).mean(0) for at, x in parts])
    weights = np.full(len(draws), 1 / len(draws))
    if table.options_change:
        return thompson_chances(draws, weights, table.options, offered, 1)
    distinct, copy_of = np.unique(offered, axis=0, return_inverse=True)
    return thompson_chances(draws, weights, table.options, distinct, 1)[copy_of.ravel()]


def offered_in(log: Log) -> Bool[np.ndarray, "N K"]:
    available = log.decisions.options.available
    return np.ones((len(log), len(log.arms)), bool) if available is None else available


def table_rows(log: Log) -> Int[np.ndarray, " N"]:
    """Where each of a log's rows is in a problem's table, which has each expert's in turn."""
    return np.argsort(np.concatenate(log.decisions.by_expert()))


def check_fitted_to(log: Log, posterior: Posterior) -> None:
    """Refuse a `posterior` of other decisions, or of the same ones read in another way."""
    if not isinstance(posterior, Posterior):
        raise InputError(f"posterior must be what fit returns, not {type(posterior).__name__}")
    if not _is_of(log, posterior.problem):
        raise InputError("posterior must be a fit to this log's demos(); or leave it out")


def _is_of(log: Log, problem: Problem) -> bool:
    demos = log.demos()
    for at, own in enumerate(demos):  # A fit's features include those of its bandit's bends.
        if own.features is not None:
            demos[at] = replace(own, features=problem.bandit.expanded(np.asarray(own.features)))
    same_bandit = (problem.bandit.names, problem.bandit.costs) == (log.arms, log.costs)
    if not same_bandit or len(problem.demos) != len(demos):
        return False
    names = ["arms", "features", "available", "counts"]
    if len(log.tasks) > 1 or problem.tasks is not None:
        names.append("tasks")
    return all(
        np.array_equal(theirs.rewards, ours.rewards, equal_nan=True)
        and all(np.array_equal(getattr(theirs, name), getattr(ours, name)) for name in names)
        for theirs, ours in zip(problem.demos, demos, strict=True)
    )
