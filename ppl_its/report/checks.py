"""Posterior predictive checks: the log beside replicas of it that the fitted model draws.

Large logs are checked on a random sample of their rows, the same one for the log and the replicas.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ppl_its.posterior import predictive
from ppl_its.posterior.result import Posterior
from ppl_its.posterior.tables import spread
from ppl_its.problem import Decisions, Rows
from ppl_its.problem.names import POLICY
from ppl_its.report.segments import sample_of

REPLICAS = 400
_MAX_ROWS = 20_000
_MAX_EXPERTS = 500
_WORK = 100_000_000  # replicas × decisions × options


class Check(NamedTuple):
    # `rows`, `observed`, and the replicas' `low`, `middle` and `high` (5%, 50% and 95%).
    table: pd.DataFrame
    rows: int  # how many were checked
    total: int
    outcomes: Float[np.ndarray, "1+replicas rows"]  # the log's, and then each replica's

    @property
    def outside(self) -> pd.Series:
        return (self.table.observed < self.table.low) | (self.table.observed > self.table.high)


def check_choices(posterior: Posterior) -> Check | None:
    """Each arm's share of each expert's decisions, indexed by (expert, arm).

    None if the log has no expert, or the model no choices.
    """
    problem = posterior.problem
    table, names = problem.decisions, problem.expert_names
    people = np.flatnonzero([name != POLICY for name in names])
    if not len(people):
        return None
    total = sum(problem.demos[j].size for j in people)
    people = people[spread(len(people), _MAX_EXPERTS)]
    cost = problem.width if table.options_change or table.offered is not None else 1
    most = np.clip(_WORK // (REPLICAS * cost * len(people)), 50, _MAX_ROWS)
    spans = table.spans(len(names))
    every = np.arange(table.num_rows)
    counts = table.weights
    kept = np.concatenate([sample_of(every[spans[j]], counts, most) for j in people])
    some = table.take(kept)
    replicas = _replicas(posterior, some, None).get("choices")
    if replicas is None or replicas.shape[1:] not in (kept.shape, every.shape):
        return None
    choices = np.vstack([np.asarray(some.choice), _at(replicas, kept)])
    parts = {}
    for j in people:
        own = choices[:, some.expert == j]
        shares = np.stack([np.bincount(x, minlength=problem.width) for x in own]) / own.shape[1]
        part = _compared(shares, pd.Index(problem.bandit.names)).assign(rows=own.shape[1])
        # An arm that neither the expert nor the replicas take says nothing about the fit.
        parts[names[j]] = part[(part.observed > 0) | (part.high > 0)]
    return Check(pd.concat(parts), choices.shape[1], total, choices)


def check_rewards(posterior: Posterior) -> Check | None:
    """Each pulled arm's mean reward. None if the log or the model has no rewards."""
    problem = posterior.problem
    observed = posterior.target.observed(problem)
    if "rewards" not in observed or not np.array_equal(observed["rewards"], problem.rows.rewards):
        return None
    every = np.arange(len(problem.rows.arms))
    weights = np.ones(len(every)) if problem.rows.weights is None else problem.rows.weights
    kept = sample_of(every, weights, _MAX_ROWS)
    rows = problem.rows.take(kept)
    rewards = np.vstack([rows.rewards, _at(_replicas(posterior, None, rows)["rewards"], kept)])
    arms, arm_of, counts = np.unique(rows.arms, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(arm_of, x) / counts for x in rewards])
    table = _compared(means, pd.Index(problem.bandit.names)[arms])
    return Check(table.assign(rows=counts), len(kept), problem.rows.size, rewards)


def _replicas(
    posterior: Posterior, decisions: Decisions | None, pulls: Rows | None
) -> dict[str, np.ndarray]:
    kept = spread(len(posterior.values), REPLICAS)
    draws = {name: x[kept] for name, x in posterior.complete_draws.draws.items()}
    rng = np.random.default_rng(posterior.seed)
    return predictive.predictions(posterior.target, draws, decisions, pulls, rng).replicas


def _at(replicas: np.ndarray, kept: Int[np.ndarray, " m"]) -> Float[np.ndarray, "replicas m"]:
    """A whole model that reads the log by itself replicates every row, whichever are asked for."""
    return replicas if replicas.shape[1] == len(kept) else replicas[:, kept]


def _compared(values: Float[np.ndarray, "1+replicas n"], index: pd.Index) -> pd.DataFrame:
    low, middle, high = np.quantile(values[1:], [0.05, 0.5, 0.95], axis=0, method="nearest")
    return pd.DataFrame({"observed": values[0], "low": low, "middle": middle, "high": high}, index)
