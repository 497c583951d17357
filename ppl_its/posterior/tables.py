"""What draws of θ say about the arms and the experts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from ppl_its.errors import InputError
from ppl_its.problem import Bandit, Problem, checks
from ppl_its.problem.bandit import arm_labels

_CELLS = 4_000_000
_MAX_DECISIONS = 200


def slices(count: int, width: int) -> Iterator[slice]:
    """Cut `count` rows of `width` numbers into pieces that fit in memory."""
    step = max(1, _CELLS // max(width, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def prob_best(
    theta: np.ndarray, options: np.ndarray, offered: np.ndarray, top: int = 1
) -> np.ndarray:
    """(K,): each option's chance of being among the `top` best on offer, from draws (n, d).

    Options with the same features tie, and share their chance equally.
    """
    total = np.zeros(len(options))
    distinct, copy_of = np.unique(options, axis=0, return_inverse=True)
    for part in slices(len(theta), len(options)):
        values = np.where(offered, (theta[part] @ distinct.T)[:, copy_of], -np.inf)
        last = np.partition(values, -top, axis=1)[:, -top, None]
        above, tied = values > last, values == last
        places = top - above.sum(1, keepdims=True)
        total += (above + tied * places / tied.sum(1, keepdims=True)).sum(0)
    return total / len(theta)


def arm_table(
    bandit: Bandit, theta: np.ndarray, options: np.ndarray, offered: np.ndarray, interval: float
) -> pd.DataFrame:
    """Each option's mean reward (a click rate, for clicks) and its chance of being best."""
    if not 0 < checks.number(interval, "interval") < 1:
        raise InputError(f"interval must lie between 0 and 1, not {interval}")
    parts = []
    for part in slices(len(options), len(theta)):
        values = theta @ options[part].T
        parts.append(describe(expit(values) if bandit.reward == "bernoulli" else values, interval))
    table = pd.concat(parts).assign(prob_best=prob_best(theta, options, offered))
    return table.set_axis(pd.Index(arm_labels(bandit, len(options)), name="arm"))[offered]


def describe(values: np.ndarray, interval: float) -> pd.DataFrame:
    """The mean, sd and central interval of each column of draws."""
    low, high = np.quantile(values, [(1 - interval) / 2, (1 + interval) / 2], axis=0)
    return pd.DataFrame({"mean": values.mean(0), "sd": values.std(0), "low": low, "high": high})


def expert_table(problem: Problem, samples: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Each expert's competence and chance of picking the best option, from draws (n, ...)."""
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
        rows.append(row)
    columns = ["decisions", "beta", "beta_low", "beta_high", "lam", "lam_low", "lam_high"]
    index = pd.Index(problem.expert_names, name="expert")
    return pd.DataFrame(rows, index=index, columns=[*columns, "prob_picks_best"])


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
