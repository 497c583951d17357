"""What an agent for one task starts from, where its log has several."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import Log
from ppl_its.posterior.task_fitting import fit_record
from ppl_its.problem import Bandit, Demonstrations, Expert, Problem
from ppl_its.problem.bandit import theta_labels
from ppl_its.problem.names import task_name
from ppl_its.runtime.text import listed


def start_of(
    log: Log, task: Any, bandit: Bandit, demos: list[Demonstrations], seed: int
) -> tuple[Bandit, list[Demonstrations], dict[Any, Expert], tuple[str, ...]]:
    """The task's prior and its own logs, every expert by their record, and doubts about that.

    The record is fitted to the other tasks, so that no row counts twice.
    """
    if task is None:
        if len(log.tasks) > 1:
            raise InputError(
                f"name the agent's task: task= one of {listed(log.tasks)}, or a new one"
            )
        return bandit, demos, {}, ()
    name = task_name(task)
    if not log.tasks:
        raise InputError("this log has no tasks; read it with task_column=, or leave task out")
    if twins := [x for x in log.tasks if x.casefold() == name.casefold() and name not in log.tasks]:
        raise InputError(
            f"the log has no task {name!r}, but has {listed(twins)}; use that spelling"
        )
    if log.tasks == (name,):
        return bandit, demos, {}, ()
    problem = replace(Problem.of(bandit, demos, across_tasks=True), demos=tuple(demos))
    own = [np.flatnonzero(x.tasks == name) for x in demos]
    others = [np.flatnonzero(x.tasks != name) for x in demos]
    record = fit_record(bandit, problem.with_decisions(others).demos, seed, progress=None)
    bandit, experts = record.carry_over()
    logs = [x for x in problem.with_decisions(own).demos if len(x)]
    logs = [replace(x, expert=experts.get(x.name, x.expert), tasks=None) for x in logs]
    return bandit, logs, experts, record.diagnostics.problems


def for_arms(experts: Mapping[Any, Expert], first: Bandit, now: Bandit) -> dict[Any, Expert]:
    """Experts of the `first` bandit, with no lean towards the arms that were added since."""

    def widened(lean: np.ndarray) -> np.ndarray:
        labelled = pd.Series(lean, theta_labels(first))
        return labelled.reindex(theta_labels(now), fill_value=0.0).to_numpy()

    return {
        k: x if x.lean is None else replace(x, lean=widened(x.lean)) for k, x in experts.items()
    }
