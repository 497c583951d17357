"""The experts' logs that an agent started from or was given later."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl_its.inference.fast.building import with_estimates
from ppl_its.problem import Bandit, Demonstrations, Expert, Problem
from ppl_its.problem.bandit import arm_labels


class LogBatch(NamedTuple):
    """The logs of one call."""

    name: str  # equal where two replicas were given the same logs
    time: float
    tick: float
    demos: tuple[Demonstrations, ...]
    ages: tuple[np.ndarray, ...] | None = None  # of each choice at that tick, if any is not 0
    # In the first batch: by name, the experts as their record in other tasks shows them.
    records: dict[Any, Expert] | None = None


def name_of(new: Problem, earlier: Sequence[LogBatch]) -> str:
    """A digest of the logs, and how often this agent has been given them before."""
    digest = hashlib.sha256()
    for j, (log, chosen) in enumerate(zip(new.demos, new.chosen, strict=True)):
        labels = np.array(arm_labels(new.bandit, new.options(j).shape[-2]), object)[chosen]
        sums = () if log.features is None else log.features[np.arange(len(log)), chosen].sum(1)
        numbers = np.concatenate([log.rewards, np.array(sums, np.float32)]).tolist()
        numbers += [] if log.counts is None else log.counts.tolist()
        digest.update(repr((log.name, labels.tolist(), numbers)).encode())
    stem = digest.hexdigest()[:16]
    return f"{stem}-{sum(batch.name.startswith(stem) for batch in earlier)}"


def joined(bandit: Bandit, batches: Sequence[LogBatch]) -> tuple[Problem, list[np.ndarray]]:
    """One log for each expert, and the tick of each choice. A known name is the same expert."""
    logs: dict[Any, list[Demonstrations]] = {}
    ticks: dict[Any, list[np.ndarray]] = {}
    for batch in batches:
        for j, log in enumerate(batch.demos):
            name = f"expert {len(logs)}" if log.name is None else log.name
            logs.setdefault(name, []).append(log)
            ages = np.zeros(len(log)) if batch.ages is None else batch.ages[j]
            ticks.setdefault(name, []).append(batch.tick - ages)
    demos = [_one_log(bandit, *parts) if len(parts) > 1 else parts[0] for parts in logs.values()]
    return with_estimates(Problem.of(bandit, demos)), list(map(np.concatenate, ticks.values()))


def _one_log(bandit: Bandit, *logs: Demonstrations) -> Demonstrations:
    columns: dict[str, Any] = {
        "arms": np.concatenate([log.arms.astype(object) for log in logs]),
        "rewards": np.concatenate([log.rewards for log in logs]),
        "rows": None,
    }
    if any(log.counts is not None for log in logs):
        columns["counts"] = np.concatenate([log.repeats for log in logs])
    logs_with_rows = [log for log in logs if len(log)] or list(logs)
    tables = [bandit.actions if x.features is None else x.features for x in logs_with_rows]
    width = bandit.num_arms or max(table.shape[-2] for table in tables)
    offers, features = [], []
    for log, table in zip(logs_with_rows, tables, strict=True):
        count = table.shape[-2]
        offers.append(np.zeros((len(log), width), bool))
        offers[-1][:, :count] = True if log.available is None else log.available
        if any(x.features is not None for x in logs_with_rows):
            features.append(np.zeros((len(log), width, bandit.dim)))
            features[-1][:, :count] = table
    available = np.concatenate(offers)
    columns["available"] = None if available.all() else available
    return replace(logs[0], **columns, features=np.concatenate(features) if features else None)
