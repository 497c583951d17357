"""Posterior predictive checks: the log beside replicas of it that the fitted model draws.

Large logs are checked on a random sample of their rows, the same one for the log and the replicas.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.evaluation.option_values import with_beliefs
from ppl_its.inference.fast.choice_counts import count_choices
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.model.spec import ModelSpec
from ppl_its.posterior import predictive
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import spread
from ppl_its.problem import Rows
from ppl_its.problem.names import POLICY

REPLICAS = 400
MAX_ROWS = 20_000
_WORK = 100_000_000


class Check(NamedTuple):
    # `rows`, `observed`, and the replicas' `low`, `middle` and `high` (5%, 50% and 95%).
    table: pd.DataFrame
    rows: int  # how many were checked
    total: int

    @property
    def outside(self) -> pd.Series:
        return (self.table.observed < self.table.low) | (self.table.observed > self.table.high)


def check_choices(posterior: Posterior) -> Check:
    """Each arm's share of each expert's decisions, indexed by (expert, arm)."""
    problem = posterior.problem.written_out(or_sample=True)
    model, names = _model(posterior), problem.bandit.names
    samples = with_beliefs(posterior, _thinned(posterior))[0]
    kept = []
    for j, log in enumerate(problem.demos):
        cost = len(names) if problem.options_change(j) else 1
        most = min(MAX_ROWS, _WORK // (REPLICAS * cost * len(problem.demos)))
        kept.append(spread(len(log), max(most, 50)))
    some, rng = problem.with_decisions(kept), np.random.default_rng(posterior.seed)
    every = predictive.choices(
        model, count_choices(some), np.concatenate(some.chosen), samples, rng
    )
    each = np.split(every.replica, np.cumsum(list(map(len, kept)))[:-1], axis=1)
    parts = {}
    for name, chosen, replicas in zip(problem.expert_names, some.chosen, each, strict=True):
        counts = np.stack([np.bincount(x, minlength=len(names)) for x in (chosen, *replicas)])
        part = _compared(counts / len(chosen), pd.Index(names)).assign(rows=len(chosen))
        # An arm that neither the expert nor the replicas take says nothing about the fit.
        parts[name] = part[(part.observed > 0) | (part.high > 0)]
    people = [j for j, name in enumerate(problem.expert_names) if name != POLICY]
    total = sum(posterior.problem.demos[j].size for j in people)
    parts.pop(POLICY, None)
    return Check(pd.concat(parts), sum(len(kept[j]) for j in people), total)


def check_rewards(posterior: Posterior) -> tuple[Check, np.ndarray]:
    """Each pulled arm's mean reward, and the rewards themselves: the log's first, then replicas."""
    problem = posterior.problem.written_out(or_sample=True)
    kept = spread(len(problem.rows.arms), MAX_ROWS)
    rows = Rows._make(None if column is None else column[kept] for column in problem.rows)
    rng = np.random.default_rng(posterior.seed)
    replicas = predictive.rewards(
        _model(posterior), problem.bandit, rows, _thinned(posterior), rng
    ).replica
    rewards = np.vstack([rows.rewards, replicas])
    arms, arm_of, counts = np.unique(rows.arms, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(arm_of, x) / counts for x in rewards])
    table = _compared(means, pd.Index([problem.bandit.names[arm] for arm in arms]))
    return Check(table.assign(rows=counts), len(kept), posterior.problem.rows.size), rewards


def _model(posterior: Posterior) -> ModelSpec:
    assert isinstance(posterior.target, Evidence)
    return posterior.target.model


def _thinned(posterior: Posterior) -> dict[str, np.ndarray]:
    kept = spread(len(posterior.draws["theta"]), REPLICAS)
    return {name: x[kept] for name, x in posterior.draws.items()}


def _compared(values: np.ndarray, index: pd.Index) -> pd.DataFrame:
    low, middle, high = np.quantile(values[1:], [0.05, 0.5, 0.95], axis=0, method="nearest")
    return pd.DataFrame({"observed": values[0], "low": low, "middle": middle, "high": high}, index)
