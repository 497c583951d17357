"""A policy's value from logged rewards: the estimators and their intervals, in plain NumPy.

Each estimate is a mean over decisions of base + slope × reward. With w = π(a) / p(a) for the logged
arm a, and the model's mean reward q:

    logged  r                      snips  Σ w r / Σ w
    model   Σₖ π(k) q(k)           dr     Σₖ π(k) q(k) + w (r − q(a))      (Dudík et al. 2011)
    ips     w r

In an agent's journal the weights w are adaptive ones (Hadad et al. 2021).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import ndtri, stdtrit

_RECENT = 3  # pulls, from which an arm's present chance is judged


class Scored(NamedTuple):
    """N decisions under S posterior draws."""

    rewards: Float[np.ndarray, " N"]
    weights: Float[np.ndarray, "#S N"]  # one row if the propensities are known
    taken: Float[np.ndarray, "S N"]  # the model's mean reward of the logged arm
    direct: Float[np.ndarray, "S N"]  # the same of the policy
    noise: Float[np.ndarray, " N"]  # the model's variance of each reward
    counts: Float[np.ndarray, " N"]  # how many alike decisions each stands for
    # From 0 to 1: how far a cross-fitted policy still moves with the rewards of the other folds.
    unsettled: float = 0.0
    is_adaptive: bool = False  # whether a learner collected some of the rewards

    def mean(self, x: Float[np.ndarray, "*S N"]) -> Float[np.ndarray, "*S"]:
        return x @ self.counts / self.counts.sum()

    def variance(self, x: Float[np.ndarray, " N"]) -> float:
        return float(self.mean((x - self.mean(x)) ** 2))


class _Estimator(NamedTuple):
    base: Float[np.ndarray, " N"] | float
    slope: Float[np.ndarray, " N"] | float
    draws: Float[np.ndarray, " S"] | float = 0.0  # the estimate under each of the posterior's
    is_weighted: bool = True


def effective_size(weights: Float[np.ndarray, " N"], counts: Float[np.ndarray, " N"]) -> float:
    """Kish's: the number of equally weighted rows that would be as precise."""
    return float((weights @ counts) ** 2 / (weights**2 @ counts)) if weights.any() else 0.0


def estimates(scored: Scored, level: float, *, lift: bool = False) -> pd.DataFrame:
    """Each estimator's `value`, or its `lift` over the logged one, with `low`, `high` and `ess`.

    `level` is the interval's upper quantile. The interval adds the variance of sampling these
    decisions to the variance of the estimate across the posterior's draws.
    """
    r = scored.rewards
    q = scored.taken.mean(0)
    w = scored.weights.mean(0)  # The mean of 1/p is one over the chance without that choice itself.
    count = float(scored.counts.sum())
    size = effective_size(w, scored.counts)
    rows = {}
    for name, (base, slope, draws, is_weighted) in _estimators(scored, q, w).items():
        # Each fold's rewards shape the other folds' policies, which can double the lift's variance.
        folded = scored.unsettled * scored.mean((slope - 1) ** 2 * scored.noise)
        if lift and name == "model":
            base = base - q
            draws = draws - scored.mean(scored.taken)
        elif lift:
            slope = slope - 1
        scores = base + slope * r
        # A few heavy rows whose rewards happen to be alike would make the scores' own too small.
        expected = scored.variance(base + slope * q) + scored.mean(slope**2 * scored.noise)
        variance = max(scored.variance(scores), expected) + (folded if is_weighted else 0.0)
        ess = size if is_weighted else count
        sampling = stdtrit(max(ess - 1, 1), level) * np.sqrt(variance / max(count - 1, 1))
        half = np.hypot(sampling, ndtri(level) * np.std(draws))
        if name == "ips" and not size:
            half = np.inf
        value = moved = float(scored.mean(scores))
        if name == "model" and size:
            # The model's own interval knows nothing of its prior's pull, or of what it leaves out.
            # Its weighted residuals measure both, so it reaches as far as they would move it.
            moved += float(scored.mean(w * (r - q)) / scored.mean(w))
        rows[name] = (value, min(value, moved) - half, max(value, moved) + half, ess)
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high", "ess"])
    if scored.is_adaptive:
        # A model takes an arm's rewards as they come, though their number follows their luck.
        table.loc["model", "low"] = table.low[["model", "dr"]].min()
        table.loc["model", "high"] = table.high[["model", "dr"]].max()
    return table.rename_axis("estimator")


def _estimators(
    scored: Scored, q: Float[np.ndarray, " N"], w: Float[np.ndarray, " N"]
) -> dict[str, _Estimator]:
    r = scored.rewards
    direct = scored.direct.mean(0)
    model_draws = scored.mean(scored.direct)
    ips_draws = scored.mean(scored.weights * r)
    corrections = scored.mean(scored.weights * (r - scored.taken))
    with np.errstate(invalid="ignore", divide="ignore"):  # The weights may all be 0.
        share = w / scored.mean(w)
        snips_draws = ips_draws / scored.mean(scored.weights)
    return {
        "logged": _Estimator(0.0, 1.0, is_weighted=False),
        "model": _Estimator(direct, 0.0, model_draws, is_weighted=False),
        "ips": _Estimator(0.0, w, ips_draws),
        "snips": _Estimator(scored.mean(share * r) * (1 - share), share, snips_draws),
        "dr": _Estimator(direct - w * q, w, model_draws + corrections),
    }


def steadied(
    weights: Float[np.ndarray, " N"],
    chosen: Int[np.ndarray, " N"],
    chances: Float[np.ndarray, "N K"],
) -> Float[np.ndarray, " N"]:
    """Hadad et al.'s adaptive weights, for decisions in the order in which a learner made them.

    Each arm's weights are multiplied by h, the root of its chance at the time, and divided by the
    mean of h. Every step then adds about as much variance as any other, however the arm's luck
    changed its chance, and so the estimate's error is nearly normal.

    That chance is judged by how long the arm's latest pulls took. The row's own propensity will not
    do: it also follows the context, and would tilt the estimate to where the arm is at its best.
    """
    steps = np.arange(len(chosen))
    result = weights.copy()
    for arm in np.unique(chosen[weights > 0]):
        (pulls,) = np.nonzero(chosen == arm)
        earlier = pulls.searchsorted(steps)
        recent = np.minimum(earlier, _RECENT)
        since = np.append(-1, pulls)[earlier - recent]  # the pull before the recent ones
        h = np.sqrt((recent + 1) / (steps - since + 1))
        result[pulls] *= h[pulls] / np.average(h, weights=chances[:, arm])
    return result


def balanced(
    weights: Float[np.ndarray, " N"],
    chosen: Int[np.ndarray, " N"],
    chances: Float[np.ndarray, "N K"],
) -> Float[np.ndarray, " N"]:
    """Scaled so that each arm's add up to the policy's plays of it, as they do in expectation.

    They fall far short of that for an arm that a learner has given up.
    """
    totals = np.bincount(chosen, weights)[chosen]
    return weights * chances.sum(0)[chosen] / np.where(totals > 0, totals, 1)
