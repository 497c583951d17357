"""What draws say about the experts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from ppl_its.posterior import pointwise
from ppl_its.posterior.tables import CELLS, ends, spread
from ppl_its.problem import Problem

# An expert is called a good or a poor guide when this sure that the gain is above or below a half.
_SURE = 0.8
_MAX_DECISIONS = 200
_COLUMNS = ["decisions", "beta", "beta_low", "beta_high", "lam", "lam_low", "lam_high"]
_COLUMNS += ["prob_picks_best", "gain", "gain_low", "gain_high", "guide"]


def expert_table(
    problem: Problem, samples: Mapping[str, np.ndarray], interval: float, *, rewarded: bool
) -> pd.DataFrame:
    """From draws (n, ...). Unless `rewarded`, θ only echoes the choices, so there is no gain."""
    levels, rows = [0.5, *ends(interval)], []
    for j, log in enumerate(problem.demos):
        row: dict[str, Any] = {"decisions": len(log)}
        draws = {}
        for name in ("beta", "lam"):
            given = getattr(log.expert, name)
            fixed = np.full(len(samples["theta"]), given if isinstance(given, float) else np.nan)
            draws[name] = samples[name][:, j] if name in samples else fixed
            row |= _named(name, np.quantile(draws[name], levels, method="nearest"))
        row["prob_picks_best"] = np.nan
        if "belief" in samples and len(log):
            weights = draws["beta"][:, None] * samples["belief"][:, j]
            weights = np.where(draws["lam"][:, None] == 0, 0.0, weights)
            row["prob_picks_best"] = _picks_best(problem, j, samples["theta"], weights)
        row |= _named("gain", [np.nan] * 3) | {"guide": "unclear"}
        if rewarded and len(log):
            row |= _guide(problem, j, samples["theta"], levels)
        rows.append(row)
    return pd.DataFrame(rows, pd.Index(problem.expert_names, name="expert"), _COLUMNS)


def _picks_best(problem: Problem, j: int, theta: np.ndarray, weights: np.ndarray) -> float:
    """Averaged over the draws and over (a spread of) the decisions that the expert faced."""
    log, options = problem.demos[j], problem.options(j)
    count = min(len(log), _MAX_DECISIONS) if pointwise.options_change(problem, j) else 1
    every = max(1, len(theta) * count * options.shape[-2] // CELLS)
    every = min(every, max(1, len(theta) // 200))
    chances = []
    for row in np.linspace(0, len(log) - 1, count).astype(int):
        offered = options[row] if options.ndim == 3 else options
        if log.available is not None:
            offered = offered[log.available[row]]
        values = theta[::every] @ offered.T
        best = values == values.max(1, keepdims=True)
        chances.append((softmax(weights[::every] @ offered.T, axis=1) * best).sum(1).mean())
    return float(np.mean(chances))


def _guide(problem: Problem, j: int, theta: np.ndarray, levels: list[float]) -> dict[str, Any]:
    """The gain is 0 for choices that pay like random ones, and 1 for those that pay like the best.

    The chance of picking the very best arm would wrong an expert who picks one nearly as good.
    """
    gains = _gains(problem, j, theta[spread(len(theta), 500)])
    low, high, *points = np.quantile(gains, [1 - _SURE, _SURE, *levels])
    guide = "good" if low > 0.5 else "poor" if high < 0.5 else "unclear"
    return _named("gain", points) | {"guide": guide}


def _gains(problem: Problem, j: int, theta: np.ndarray) -> np.ndarray:
    """One gain for each θ, with the logged decisions weighted by the Bayesian bootstrap.

    Two imagined decisions, one random and one the best, keep a short log from looking certain.
    """
    chosen, width = problem.chosen[j], problem.options(j).shape[-2]
    if pointwise.options_change(problem, j):
        rows = spread(len(chosen), max(1, 10_000_000 // (len(theta) * width)))
        at, arms, counts = np.arange(len(rows)), chosen[rows], np.ones_like(rows)
    else:  # One row stands for all.
        arms, counts = np.unique(chosen, return_counts=True)
        rows, at = np.zeros(1, int), np.zeros(len(arms), int)
    values = pointwise.option_values(problem, j, theta, rows)
    offered = np.isfinite(values)
    values = np.where(offered, expit(values) if problem.bandit.reward == "bernoulli" else values, 0)
    average = (values.sum(2) / offered.sum(2))[:, at]
    earned = values[:, at, arms] - average
    room = np.where(offered, values, -np.inf).max(2)[:, at] - average

    rng = np.random.default_rng(0)
    weights = rng.gamma(counts, size=earned.shape)
    random, best = rng.exponential(size=(2, len(theta))) * room.mean(1)
    total = (weights * room).sum(1) + random + best
    return ((weights * earned).sum(1) + best) / np.where(total > 0, total, np.nan)


def _named(name: str, points: Any) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), points, strict=True))
