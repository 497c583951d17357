"""Giving a learner people's newer decisions."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppl_its.agent.knowledge import Knowledge
from ppl_its.inference.fast.building import with_estimates
from ppl_its.problem import Bandit, Demonstrations, Problem


def with_choices(known: Knowledge, new: Problem) -> Knowledge:
    """With the choices of `new`, but not its rewards. A known name stays the same expert."""
    old, bandit = known.problem, known.problem.bandit
    logs, weights = list(old.demos), [known.fade * x for x in known.weights]
    for log in new.demos:
        if log.name is not None and log.name in old.expert_names:
            at = old.expert_names.index(log.name)
            logs[at] = _joined(bandit, logs[at], log)
            weights[at] = np.append(weights[at], np.ones(len(log)))
        else:
            logs.append(log)
            weights.append(np.ones(len(log)))
    problem = with_estimates(Problem.of(bandit, logs))
    return Knowledge.of(problem, known.evidence.rewards, tuple(weights), 1.0, known.observed)


def _joined(bandit: Bandit, *logs: Demonstrations) -> Demonstrations:
    columns: dict[str, Any] = {
        "arms": np.concatenate([log.arms.astype(object) for log in logs]),
        "rewards": np.concatenate([log.rewards for log in logs]),
        "rows": None,
    }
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
