"""Posterior predictive checks: the log beside replicas of it that the fitted model draws.

Large logs are checked on a random sample of their rows, the same one for the log and the replicas.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.posterior import pointwise
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import spread
from ppl_its.problem import Rows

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
    problem, samples = posterior._problem, _thinned(posterior)
    names, rng = problem.bandit.names, np.random.default_rng(posterior._seed)
    parts, checked = {}, 0
    for j, (name, chosen) in enumerate(zip(problem.expert_names, problem.chosen, strict=True)):
        cost = len(names) if pointwise.options_change(problem, j) else 1
        most = min(MAX_ROWS, _WORK // (REPLICAS * cost * len(problem.demos)))
        rows = spread(len(chosen), max(most, 50))
        weights = pointwise.choice_weights(posterior._evidence, samples, j)  # type: ignore[arg-type]
        replicas = pointwise.choices(problem, j, weights, rows, rng).replica
        counts = np.stack([np.bincount(x, minlength=len(names)) for x in (chosen[rows], *replicas)])
        part = _compared(counts / len(rows), pd.Index(names)).assign(rows=len(rows))
        # An arm that neither the expert nor the replicas take says nothing about the fit.
        parts[name] = part[(part.observed > 0) | (part.high > 0)]
        checked += len(rows)
    return Check(pd.concat(parts), checked, sum(map(len, problem.chosen)))


def check_rewards(posterior: Posterior) -> tuple[Check, np.ndarray]:
    """Each pulled arm's mean reward, and the rewards themselves: the log's first, then replicas."""
    problem = posterior._problem
    kept = spread(len(problem.rows.arms), MAX_ROWS)
    rows = Rows._make(None if column is None else column[kept] for column in problem.rows)
    replicas = pointwise.rewards(
        problem.bandit,
        posterior._evidence,  # type: ignore[arg-type]
        _thinned(posterior),
        rows,
        np.random.default_rng(posterior._seed),
    ).replica
    rewards = np.vstack([rows.rewards, replicas])
    arms, arm_of, counts = np.unique(rows.arms, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(arm_of, x) / counts for x in rewards])
    table = _compared(means, pd.Index([problem.bandit.names[arm] for arm in arms]))
    return Check(table.assign(rows=counts), len(kept), len(problem.rows.arms)), rewards


def _thinned(posterior: Posterior) -> dict[str, np.ndarray]:
    kept = spread(len(posterior._flat["theta"]), REPLICAS)
    return {name: x[kept] for name, x in posterior._flat.items()}


def _compared(values: np.ndarray, index: pd.Index) -> pd.DataFrame:
    low, middle, high = np.quantile(values[1:], [0.05, 0.5, 0.95], axis=0, method="nearest")
    return pd.DataFrame({"observed": values[0], "low": low, "middle": middle, "high": high}, index)
