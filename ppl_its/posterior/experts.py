"""What draws say about the experts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.inference.custom import ModelEvidence
from ppl_its.inference.evidence import Evidence
from ppl_its.model.values import Values
from ppl_its.posterior.picks import picks_best
from ppl_its.posterior.tables import ends, option_values, spread
from ppl_its.problem import Problem
from ppl_its.problem.expert import groups_of

# An expert is called a good or a poor guide when this sure that the gain is above or below a half.
_SURE = 0.8
_COLUMNS = ["decisions", "beta", "beta_low", "beta_high", "lam", "lam_low", "lam_high"]
_COLUMNS += ["prob_picks_best", "gain", "gain_low", "gain_high", "guide"]


def expert_table(
    problem: Problem,
    evidence: Evidence | ModelEvidence,
    samples: Mapping[str, np.ndarray],
    values: Values,
    interval: float,
) -> pd.DataFrame:
    """From draws (n, ...). Without rewards θ only echoes the choices, so there is no gain."""
    levels, rows = [0.5, *ends(interval)], []
    # An agent's own rewards are only in its evidence, and a user's model has only the rows.
    rewarded = len(problem.rows.arms) or (isinstance(evidence, Evidence) and evidence.rewards.count)
    group_of = {
        j: g for g, members in enumerate(groups_of(problem.experts).values()) for j in members
    }
    extra = [k for k in ("bias", "lapse") if any(getattr(x, k) != 0 for x in problem.experts)]
    chances = picks_best(problem, evidence, samples, values)
    for j, log in enumerate(problem.demos):
        row: dict[str, Any] = {"decisions": len(log), "prob_picks_best": chances[j]}
        for name in ("beta", "lam", *extra):
            given, column = getattr(log.expert, name), group_of.get(j) if name == "bias" else j
            draws = np.array([given if isinstance(given, float) else np.nan])
            if name in samples and (name in ("beta", "lam") or not isinstance(given, float)):
                draws = samples[name][:, column]
            row |= _named(name, np.quantile(draws, levels, method="nearest"))
        if log.expert.belief is not None:
            row |= _named("lam", [np.nan] * 3)
        row |= _named("gain", [np.nan] * 3) | {"guide": "unclear"}
        if rewarded and len(log):
            row |= _guide(problem, j, values, levels)
        rows.append(row)
    columns = _COLUMNS + [column for name in extra for column in _named(name, levels)]
    return pd.DataFrame(rows, pd.Index(problem.expert_names, name="expert"), columns)


def _guide(problem: Problem, j: int, draws: Values, levels: list[float]) -> dict[str, Any]:
    """The gain is 0 for choices that pay like random ones, and 1 for those that pay like the best.

    The chance of picking the very best arm would wrong an expert who picks one nearly as good.
    """
    gains = _gains(problem, j, draws[spread(len(draws), 500)])
    low, high, *points = np.quantile(gains, [1 - _SURE, _SURE, *levels])
    guide = "good" if low > 0.5 else "poor" if high < 0.5 else "unclear"
    return _named("gain", points) | {"guide": guide}


def _gains(problem: Problem, j: int, draws: Values) -> np.ndarray:
    """One gain for each θ, with the logged decisions weighted by the Bayesian bootstrap.

    Two imagined decisions, one random and one the best, keep a short log from looking certain.
    """
    chosen, width = problem.chosen[j], problem.options(j).shape[-2]
    if problem.options_change(j):
        rows = spread(len(chosen), max(1, 10_000_000 // (len(draws) * width)))
        at, arms, counts = np.arange(len(rows)), chosen[rows], np.ones_like(rows)
    else:  # One row stands for all.
        arms, counts = np.unique(chosen, return_counts=True)
        rows, at = np.zeros(1, int), np.zeros(len(arms), int)
    values = option_values(problem, j, draws, rows, draws.means)
    offered = np.isfinite(values)
    values = np.where(offered, values, 0)
    average = (values.sum(2) / offered.sum(2))[:, at]
    earned = values[:, at, arms] - average
    room = np.where(offered, values, -np.inf).max(2)[:, at] - average

    rng = np.random.default_rng(0)
    weights = rng.gamma(counts, size=earned.shape)
    random, best = rng.exponential(size=(2, len(draws))) * room.mean(1)
    total = (weights * room).sum(1) + random + best
    return ((weights * earned).sum(1) + best) / np.where(total > 0, total, np.nan)


def _named(name: str, points: Any) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), points, strict=True))
