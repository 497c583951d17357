"""The experts' logs that an agent started from or was given later, and their other tasks."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_its.agent.book import keys_of, objects
from ppl_its.agent.units import RECORD, guessed_in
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
    ids: tuple[np.ndarray, ...] | None = None  # of the rows behind each log, if the table had any
    # In the first batch: the agent's task, and by name the experts as the others show them.
    task: str | None = None
    records: dict[Hashable, Expert] | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.demos))

    def only(self, masks: Sequence[np.ndarray], bandit: Bandit) -> "LogBatch":
        """These rows of each log, without the logs that are left empty."""
        rows = list(map(np.flatnonzero, masks))
        problem = replace(Problem.of(bandit, self.demos), demos=self.demos).with_decisions(rows)
        kept = [j for j, at in enumerate(rows) if len(at)]
        return self._replace(
            demos=tuple(problem.demos[j] for j in kept),
            ids=self.ids and tuple(self.ids[j][rows[j]] for j in kept),
        )

    def of_task(self, task: str, bandit: Bandit) -> "LogBatch":
        """Its rows, and those that name none."""
        if all(log.tasks is None for log in self.demos):
            return self
        masks = [np.ones(len(x), bool) if x.tasks is None else _named(x, task) for x in self.demos]
        own = self.only(masks, bandit)
        return own._replace(demos=tuple(replace(log, tasks=None) for log in own.demos))

    def unseen(self, earlier: Sequence["LogBatch"], bandit: Bandit) -> "LogBatch":
        """Without the rows whose ids came before.

        If any such id comes with another arm, each table numbers its rows anew, and all are news.
        """
        if self.ids is None:
            return self
        known: dict[tuple[object, str], set[object]] = {}
        for batch in earlier:
            for log, ids in zip(batch.demos, batch.ids or (), strict=False):
                for name, arm in zip(ids, log.arms, strict=True):
                    known.setdefault((log.name, name), set()).add(arm)
        masks = []
        for log, ids in zip(self.demos, self.ids, strict=True):
            before = [known.get((log.name, name)) for name in ids]
            if any(arms and arm not in arms for arms, arm in zip(before, log.arms, strict=True)):
                return self
            masks.append(np.array([arms is None for arms in before], bool))
        return self.only(masks, bandit)


class Opening(NamedTuple):
    """What an agent for one task starts from."""

    bandit: Bandit
    logs: LogBatch
    doubts: tuple[str, ...] = ()  # about the fit of the other tasks


def batch_of(log: Log, demos: Sequence[Demonstrations]) -> LogBatch:
    """`demos` are the log's own."""
    data = log.decisions
    ids = None
    if data.ids is not None:
        ids = tuple(objects(keys_of(data.ids[rows].tolist())) for rows in data.by_expert())
    return LogBatch("first", 0.0, 0.0, tuple(demos), ids=ids)


def name_of(new: Problem, earlier: Sequence[LogBatch], ids: Sequence[np.ndarray] | None) -> str:
    """A digest of the logs, and how often this agent has been given them before."""
    digest = hashlib.sha256()
    for log, chosen in zip(new.demos, new.chosen, strict=True):
        labels = np.array(arm_labels(new.bandit, _width(new.bandit, log)), object)[chosen]
        sums = () if log.features is None else log.features[np.arange(len(log)), chosen].sum(1)
        numbers = np.concatenate([log.rewards, np.array(sums, np.float32)]).tolist()
        if log.counts is not None:
            numbers += log.counts.tolist()
        digest.update(repr((log.name, labels.tolist(), numbers)).encode())
    for own in ids or ():
        digest.update(repr(own.tolist()).encode())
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


def start_of(log: Log, task: object, known: Mapping[str, Any], expert: Any, seed: int) -> Opening:
    """The task's prior and its own logs, and every expert by their record.

    The record is fitted to the other tasks, so that no row counts twice. `known` are the keywords
    of `Log.bandit`.
    """
    bandit = log.bandit(**known)
    demos = log.demos(expert)
    batch = batch_of(log, demos)
    if task is None:
        if len(log.tasks) > 1:
            raise InputError(
                f"name the agent's task: task= one of {listed(log.tasks)}, or a new one"
            )
        return Opening(bandit, batch._replace(task=next(iter(log.tasks), None)))
    name = _checked_task(log, task)
    batch = batch._replace(task=name)
    if log.tasks == (name,):
        return Opening(bandit, batch)
    problem = replace(Problem.of(bandit, demos), demos=tuple(demos))
    others = problem.with_decisions([np.flatnonzero(~_named(x, name)) for x in demos])
    record = fit_quietly(bandit, others.demos, seed=seed, is_record=True)
    own = batch.of_task(name, bandit)
    guessed = guessed_in(bandit)
    is_default = expert is None and all(known[x] is None for x in known.keys() - {"curves"})
    bandit, experts = record.carry_over()
    if np.isnan(log.decisions.rewards).all() and is_default:
        bandit = bandit.replace(guessed=guessed | {RECORD})
    logs = tuple(replace(x, expert=experts.get(x.name, x.expert)) for x in own.demos)
    own = own._replace(demos=logs, records=experts or None)
    return Opening(bandit, own, record.diagnostics.problems)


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


def _named(log: Demonstrations, task: str) -> np.ndarray:
    """Which of its rows are that task's."""
    codes, names = pd.factorize(np.asarray(log.tasks))
    return np.array([task_name(name) == task for name in names], bool)[codes]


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
        features = np.zeros((size, width, bandit.num_features))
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
