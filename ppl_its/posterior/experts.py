"""What draws say about the experts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from ppl_its.posterior import pointwise
from ppl_its.posterior.tables import spread
from ppl_its.problem import Problem

# An expert is called a good or a poor guide when this sure that the gain is above or below a half.
_SURE = 0.8
_CELLS = 4_000_000
_MAX_DECISIONS = 200
_COLUMNS = ["decisions", "beta", "beta_low", "beta_high", "lam", "lam_low", "lam_high"]
_COLUMNS += ["prob_picks_best", "gain", "guide"]


def expert_table(
    problem: Problem, samples: Mapping[str, np.ndarray], *, rewarded: bool
) -> pd.DataFrame:
    """From draws (n, ...). Unless `rewarded`, θ only echoes the choices, so there is no gain."""
    rows = []
    for j, log in enumerate(problem.demos):
        row: dict[str, Any] = {"decisions": len(log)}
        draws = {}
        for name in ("beta", "lam"):
            given = getattr(log.expert, name)
            fixed = np.full(len(samples["theta"]), given if isinstance(given, float) else np.nan)
            draws[name] = samples[name][:, j] if name in samples else fixed
            points = np.quantile(draws[name], [0.5, 0.05, 0.95], method="nearest")
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), points, strict=True))
        row["prob_picks_best"] = np.nan
        if "belief" in samples and (len(log) or problem.bandit.actions is not None):
            weights = draws["beta"][:, None] * samples["belief"][:, j]
            weights = np.where(draws["lam"][:, None] == 0, 0.0, weights)
            row["prob_picks_best"] = _picks_best(problem, j, samples["theta"], weights)
        row |= {"gain": np.nan, "guide": "unclear"}
        if rewarded and len(log):
            row |= _guide(problem, j, samples["theta"])
        rows.append(row)
    return pd.DataFrame(rows, pd.Index(problem.expert_names, name="expert"), _COLUMNS)


def _picks_best(problem: Problem, j: int, theta: np.ndarray, weights: np.ndarray) -> float:
    """Averaged over the draws and over (a spread of) the decisions that the expert faced."""
    log, options = problem.demos[j], problem.options(j)
    changing = len(log) and (options.ndim == 3 or log.available is not None)
    count = min(len(log), _MAX_DECISIONS) if changing else 1
    every = max(1, len(theta) * count * options.shape[-2] // _CELLS)
    every = min(every, max(1, len(theta) // 200))
    chances = []
    for row in np.linspace(0, max(len(log) - 1, 0), count).astype(int):
        offered = options[row] if options.ndim == 3 else options
        if changing and log.available is not None:
            offered = offered[log.available[row]]
        values = theta[::every] @ offered.T
        best = values == values.max(1, keepdims=True)
        chances.append((softmax(weights[::every] @ offered.T, axis=1) * best).sum(1).mean())
    return float(np.mean(chances))


def _guide(problem: Problem, j: int, theta: np.ndarray) -> dict[str, Any]:
    """The gain is 0 if the logged choices paid like random ones, and 1 if like the best arm.

    The chance of picking the very best arm would wrong an expert who picks one nearly as good.
    """
    gains = _gains(problem, j, theta[spread(len(theta), 500)])
    low, gain, high = np.quantile(gains, [1 - _SURE, 0.5, _SURE])
    return {"gain": gain, "guide": "good" if low > 0.5 else "poor" if high < 0.5 else "unclear"}


def _gains(problem: Problem, j: int, theta: np.ndarray) -> np.ndarray:
    chosen, width = problem.chosen[j], problem.options(j).shape[-2]
    changing = pointwise.options_change(problem, j)
    most = max(1, 10_000_000 // (len(theta) * width)) if changing else 1
    rows = spread(len(chosen), most)
    values = pointwise.option_values(problem, j, theta, rows)
    offered = np.isfinite(values)
    values = np.where(offered, expit(values) if problem.bandit.reward == "bernoulli" else values, 0)
    if changing:
        taken = values[:, np.arange(len(rows)), chosen[rows]].mean(1)
    else:
        taken = values[:, 0] @ np.bincount(chosen, minlength=width) / len(chosen)
    average = (values.sum(2) / offered.sum(2)).mean(1)
    room = np.where(offered, values, -np.inf).max(2).mean(1) - average
    return (taken - average) / np.where(room > 0, room, np.nan)
