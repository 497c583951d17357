"""A policy's value from logged rewards: the estimators and their intervals, in plain NumPy.

Each estimate is a mean over decisions of base + slope × reward. With w = π(a) / p(a) for the logged
arm a, and the model's mean reward q:

    logged  r                      snips  Σ w r / Σ w
    model   Σₖ π(k) q(k)           dr     Σₖ π(k) q(k) + w (r − q(a))      (Dudík et al. 2011)
    ips     w r
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

NAMES = ("logged", "model", "ips", "snips", "dr")


class Scored(NamedTuple):
    """N decisions under S posterior draws."""

    rewards: np.ndarray  # (N,)
    weights: np.ndarray  # (S, N), or (1, N) if the propensities are known
    taken: np.ndarray  # (S, N): the model's mean reward of the logged arm
    direct: np.ndarray  # (S, N): the same of the policy
    noise: np.ndarray  # (N,): the model's variance of each reward
    # From 0 to 1: how far a cross-fitted policy still moves with the rewards of the other folds.
    unsettled: float = 0.0
    counts: np.ndarray | None = None  # (N,): how many alike decisions each stands for


def effective_size(weights: np.ndarray, counts: np.ndarray) -> float:
    """Kish's: the number of equally weighted rows that would be as precise."""
    return float((weights @ counts) ** 2 / (weights**2 @ counts)) if weights.any() else 0.0


def estimates(scored: Scored, level: float, *, lift: bool = False) -> pd.DataFrame:
    """Each estimator's `value`, or its `lift` over the logged one, with `low`, `high` and `ess`.

    `level` is the interval's upper quantile. The interval adds the variance of sampling these
    decisions to the variance of the estimate across the posterior's draws.
    """
    counts = np.ones(len(scored.rewards)) if scored.counts is None else scored.counts
    r, count = scored.rewards, int(counts.sum())

    def mean(x: np.ndarray) -> Any:
        return np.average(x, axis=-1, weights=counts)

    def variance(x: np.ndarray) -> Any:
        return mean((x - mean(x)) ** 2)

    # The posterior mean of 1/p is one over the chance predicted without that choice itself.
    w, q, direct = (x.mean(0) for x in (scored.weights, scored.taken, scored.direct))
    size, zero = effective_size(w, counts), np.zeros(len(r))
    with np.errstate(invalid="ignore", divide="ignore"):
        share, snips = w / mean(w), mean(w * r) / mean(w)
        snips_draws = mean(scored.weights * r) / mean(scored.weights)
    model_draws = mean(scored.direct)
    corrections = mean(scored.weights * (r - scored.taken))
    terms = {
        "logged": (zero, zero + 1, zero[:1]),
        "model": (direct, zero, model_draws),
        "ips": (zero, w, mean(scored.weights * r)),
        "snips": (snips * (1 - share), share, snips_draws),
        "dr": (direct - w * q, w, model_draws + corrections),
    }
    rows = {}
    for name, (base, slope, draws) in terms.items():
        weighted = name not in ("logged", "model")
        # Each fold's rewards shape the other folds' policies, which can double the lift's variance.
        folded = weighted * scored.unsettled * mean((slope - 1) ** 2 * scored.noise)
        if lift and name == "model":
            base, draws = base - q, draws - mean(scored.taken)
        elif lift:
            slope = slope - 1
        scores = base + slope * r
        # A few heavy rows whose rewards happen to be alike would make the first far too small.
        expected = variance(base + slope * q) + mean(slope**2 * scored.noise)
        sampling = (max(variance(scores), expected) + folded) / max(count - 1, 1)
        ess = size if weighted else float(count)
        half = np.hypot(
            stdtrit(max(ess - 1, 1), level) * np.sqrt(sampling), ndtri(level) * np.std(draws)
        )
        if name == "ips" and not size:
            half = np.inf
        value = mean(scores)
        # The model's own interval knows nothing of its prior's pull, or of what it leaves out. Its
        # weighted residuals measure both, so the interval reaches as far as they would move it.
        moved = value + (mean(share * (r - q)) if name == "model" and size else 0.0)
        rows[name] = (value, min(value, moved) - half, max(value, moved) + half, ess)
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high", "ess"])
    return table.rename_axis("estimator")
