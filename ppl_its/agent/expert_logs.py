"""The experts' logs that an agent started from or was given later, and their other tasks."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.inference.targets import with_estimates
from ppl_its.io import Log
from ppl_its.posterior.fitting import fit_quietly
from ppl_its.problem import Bandit, Demonstrations, Expert, Problem
from ppl_its.problem.bandit import arm_labels, theta_labels
from ppl_its.problem.names import Name, task_name
from ppl_its.runtime.text import listed


class LogBatch(NamedTuple):
    """The logs of one call."""

    name: str  # equal where two replicas were given the same logs
    time: float
    tick: float
    demos: tuple[Demonstrations, ...]
    ages: tuple[np.ndarray, ...] | None = None  # of each choice at that tick, if any is not 0
    # In the first batch: by name, the experts as their record in other tasks shows them.
    records: dict[Hashable, Expert] | None = None


class Start(NamedTuple):
    """What an agent for one task starts from."""

    bandit: Bandit
    demos: list[Demonstrations]
    records: dict[Hashable, Expert] | None = None
    doubts: tuple[str, ...] = ()  # about the fit behind those


def name_of(new: Problem, earlier: Sequence[LogBatch]) -> str:
    """A digest of the logs, and how often this agent has been given them before."""
    digest = hashlib.sha256()
    for log, chosen in zip(new.demos, new.chosen, strict=True):
        labels = np.array(arm_labels(new.bandit, _width(new.bandit, log)), object)[chosen]
        sums = () if log.features is None else log.features[np.arange(len(log)), chosen].sum(1)
        numbers = np.concatenate([log.rewards, np.array(sums, np.float32)]).tolist()
        if log.counts is not None:
            numbers += log.counts.tolist()
        digest.update(repr((log.name, labels.tolist(), numbers)).encode())
    stem = digest.hexdigest()[:16]
    return f"{stem}-{sum(batch.name.startswith(stem) for batch in earlier)}"


def joined(
    bandit: Bandit, batches: Sequence[LogBatch]
) -> tuple[Problem, list[Float[np.ndarray, " N"]]]:
    """One log for each expert, and the tick of each choice. A known name is the same expert."""
    logs: dict[Name, list[Demonstrations]] = {}
    ticks: dict[Name, list[np.ndarray]] = {}
    for batch in batches:
        for j, log in enumerate(batch.demos):
            name = f"expert {len(logs)}" if log.name is None else log.name
            logs.setdefault(name, []).append(log)
            ages = np.zeros(len(log)) if batch.ages is None else batch.ages[j]
            ticks.setdefault(name, []).append(batch.tick - ages)
    demos = [_one_log(bandit, parts) for parts in logs.values()]
    return with_estimates(Problem.of(bandit, demos)), list(map(np.concatenate, ticks.values()))


def start_of(
    log: Log, task: object, bandit: Bandit, demos: list[Demonstrations], seed: int
) -> Start:
    """The task's prior and its own logs, and every expert by their record.

    The record is fitted to the other tasks, so that no row counts twice.
    """
    if task is None:
        if len(log.tasks) > 1:
            raise InputError(
                f"name the agent's task: task= one of {listed(log.tasks)}, or a new one"
            )
        return Start(bandit, demos)
    name = _checked_task(log, task)
    if log.tasks == (name,):
        return Start(bandit, demos)
    problem = replace(Problem.of(bandit, demos), demos=tuple(demos))
    own = problem.with_decisions([np.flatnonzero(x.tasks == name) for x in demos])
    others = problem.with_decisions([np.flatnonzero(x.tasks != name) for x in demos])
    record = fit_quietly(bandit, others.demos, seed=seed, is_record=True)
    bandit, experts = record.carry_over()
    logs = [
        replace(x, expert=experts.get(x.name, x.expert), tasks=None) for x in own.demos if len(x)
    ]
    return Start(bandit, logs, experts or None, record.diagnostics.problems)


def for_arms(
    experts: Mapping[Hashable, Expert], first: Bandit, now: Bandit
) -> dict[Hashable, Expert]:
    """Experts of the `first` bandit, with no lean towards the arms that were added since."""

    def widened(expert: Expert) -> Expert:
        if expert.lean is None:
            return expert
        lean = pd.Series(np.asarray(expert.lean), theta_labels(first))
        return replace(expert, lean=lean.reindex(theta_labels(now), fill_value=0.0).to_numpy())

    return {name: widened(expert) for name, expert in experts.items()}


def _checked_task(log: Log, task: object) -> str:
    name = task_name(task)
    if not log.tasks:
        raise InputError("this log has no tasks; read it with task_column=, or leave task out")
    twins = [x for x in log.tasks if x.casefold() == name.casefold()]
    if twins and name not in twins:
        raise InputError(
            f"the log has no task {name!r}, but has {listed(twins)}; use that spelling"
        )
    return name


def _width(bandit: Bandit, log: Demonstrations) -> int:
    """The options in each of a log's decisions."""
    return (bandit.num_arms or 1) if log.features is None else log.features.shape[1]


def _one_log(bandit: Bandit, logs: list[Demonstrations]) -> Demonstrations:
    first = logs[0]
    logs = [log for log in logs if len(log)]
    if len(logs) < 2:
        return replace(logs[0], expert=first.expert, name=first.name) if logs else first
    size = sum(map(len, logs))
    width = max(_width(bandit, log) for log in logs)
    available = np.zeros((size, width), bool)
    features = None
    if any(log.features is not None for log in logs):
        features = np.zeros((size, width, bandit.dim))
    start = 0
    for log in logs:
        own = np.s_[start : start + len(log), : _width(bandit, log)]
        available[own] = True if log.available is None else log.available
        if features is not None:
            features[own] = bandit.actions if log.features is None else log.features
        start += len(log)
    is_counted = any(log.counts is not None for log in logs)
    return Demonstrations(
        np.concatenate([log.arms.astype(object) for log in logs]),
        np.concatenate([log.rewards for log in logs]),
        expert=first.expert,
        name=first.name,
        available=None if available.all() else available,
        features=features,
        counts=np.concatenate([log.repeats for log in logs]) if is_counted else None,
    )
