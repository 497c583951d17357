"""A fit to a log: how to make one, whether a given one is, and what it says at each decision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from ppl_its.errors import InputError
from ppl_its.inference.values import Values
from ppl_its.io import Log
from ppl_its.policies.batches import thompson_chances
from ppl_its.posterior.fitting import fit_quietly
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import among_best, slices
from ppl_its.problem import Bandit, Demos, History, Problem
from ppl_its.problem.table import Options
from ppl_its.runtime.progress import Progress
from ppl_its.samplers.contract import Sampler

Worth: TypeAlias = Callable[[Values, Options], np.ndarray]  # such as `Values.means`


@dataclass(frozen=True)
class Fitting:
    """The options of `fit`."""

    sampler: str | Sampler = "nuts"
    num_draws: int = 1000
    num_chains: int = 4
    seed: int = 0
    model: Callable[..., None] | None = None
    progress: Progress = None

    def fit(
        self,
        bandit: Bandit,
        demos: Demos,
        history: History | None = None,
        *,
        keeps_errors: bool = False,
    ) -> Posterior:
        """This does not warn."""
        return fit_quietly(bandit, demos, history, keeps_errors=keeps_errors, **vars(self))

    def like(self, posterior: Posterior) -> "Fitting":
        """For further fits of the same model."""
        return self if self.model is not None else replace(self, model=posterior.target.user_model)


@dataclass(frozen=True)
class Offers:
    """What was on offer at N decisions, in the terms of some fit."""

    options: Options
    offered: Bool[np.ndarray, "N K"]
    tasks: Int[np.ndarray, " N"] | None = None  # places on the fit's axis of tasks, if it has one

    @classmethod
    def of(cls, log: Log, problem: Problem) -> "Offers":
        """At each row of a log, for the problem of its `demos()`."""
        table = problem.decisions.take(table_rows(log))
        return cls(table.options, offered_in(log), None if problem.tasks is None else table.task)

    def __len__(self) -> int:
        return len(self.offered)

    @property
    def are_alike(self) -> bool:
        """Whether each option has the same worth in all the decisions."""
        return self.tasks is None and self.options.ndim == 2

    def take(self, rows: Int[np.ndarray, " n"] | slice) -> "Offers":
        options = self.options[rows] if self.options.ndim == 3 else self.options
        return Offers(options, self.offered[rows], None if self.tasks is None else self.tasks[rows])

    def pieces(
        self, draws: Values, worth: Worth
    ) -> Iterator[tuple[slice, Float[np.ndarray, "S n K"]]]:
        """Some of the decisions, and their options' `worth`.

        Where the decisions are all alike, one stands for them.
        """
        if self.are_alike:
            yield slice(None), worth(draws, self.options)[:, None]
            return
        width = self.offered.shape[1]
        if self.tasks is not None:
            width = max(width, self.options.shape[-1])  # Each decision gets a θ of its own.
        for part in slices(len(self), len(draws) * width):
            some = self.take(part)
            own = draws if some.tasks is None else draws.of_tasks(some.tasks)
            yield part, worth(own, some.options)

    def chances_of_being_best(self, draws: Values) -> Float[np.ndarray, "N K"]:
        """How often Thompson sampling would play each option."""
        if self.tasks is not None:
            chances = np.empty(self.offered.shape)
            for part, scores in self.pieces(draws, Values.scores):
                chances[part] = among_best(np.where(self.offered[part], scores, -np.inf)).mean(0)
            return chances
        weights = np.full(len(draws), 1 / len(draws))
        if self.options.ndim == 3:
            return thompson_chances(draws, weights, self.options, self.offered, 1)
        distinct, copy_of = np.unique(self.offered, axis=0, return_inverse=True)
        return thompson_chances(draws, weights, self.options, distinct, 1)[copy_of.ravel()]


def offered_in(log: Log) -> Bool[np.ndarray, "N K"]:
    available = log.decisions.options.available
    return np.ones((len(log), len(log.arms)), bool) if available is None else available


def table_rows(log: Log) -> Int[np.ndarray, " N"]:
    """Where each of a log's rows is in a problem's table, which has each expert's in turn."""
    return np.argsort(np.concatenate(log.decisions.by_expert()))


def at_arms(
    worth: Float[np.ndarray, "S n K"], arms: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "S n"]:
    """From one of `Offers.pieces`."""
    return np.take_along_axis(worth, arms[None, :, None], axis=2)[..., 0]


def check_fitted_to(log: Log, posterior: Posterior) -> None:
    """Refuse a `posterior` of other decisions, or of the same ones read in another way."""
    if not isinstance(posterior, Posterior):
        raise InputError(f"posterior must be what fit returns, not {type(posterior).__name__}")
    if not _is_of(log, posterior.problem):
        raise InputError("posterior must be a fit to this log's demos(); or leave it out")


def _is_of(log: Log, problem: Problem) -> bool:
    demos = log.demos()
    if (problem.bandit.names, problem.bandit.costs) != (log.arms, log.costs):
        return False
    if len(problem.demos) != len(demos):
        return False
    has_tasks = len(log.tasks) > 1 or problem.tasks is not None
    return all(
        np.array_equal(theirs.rewards, ours.rewards, equal_nan=True)
        and np.array_equal(theirs.arms, ours.arms)
        and np.array_equal(theirs.features, ours.features)
        and np.array_equal(theirs.available, ours.available)
        and np.array_equal(theirs.counts, ours.counts)
        and (not has_tasks or np.array_equal(theirs.tasks, ours.tasks))
        for theirs, ours in zip(problem.demos, demos, strict=True)
    )
