"""Judging an approximation q by the ratios p/q at its own draws (Yao et al. 2018)."""

import math
from collections.abc import Mapping

import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.special import logsumexp, softmax

_MIN_DRAWS = 100
# Log ratios closer than this differ only by rounding and by the solver's tolerance.
_EQUAL = 1e-4
# A ratio below this share of the mean marks a draw that the posterior all but rules out.
_STRAY, _MAX_STRAY_SHARE = 0.01, 0.1


class JudgedByRatios:
    """The diagnostics of a sampler whose `info` holds each draw's `log_ratio`."""

    def summarise(self, stats: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {"pareto_k": pareto_k(stats["log_ratio"])}

    def diagnose(self, stats: Mapping[str, np.ndarray]) -> list[str]:
        ratios = np.ravel(stats["log_ratio"])
        if not np.isfinite(ratios).any() or np.isnan(ratios).any():
            return ["The density is undefined at some of its draws. Use sampler='nuts'."]
        if doubts := judge_weights(ratios, "the Gaussian approximation"):
            return doubts
        # k looks only at the largest ratios, and so cannot see draws that lie beyond a wall.
        stray = np.mean(ratios < logsumexp(ratios) + math.log(_STRAY / len(ratios)))
        if stray > _MAX_STRAY_SHARE and len(ratios) >= _MIN_DRAWS:
            return [
                f"{stray:.0%} of the Gaussian approximation's draws fall where the posterior has "
                "almost no mass. Use sampler='nuts', or 'elliptical' for an almost greedy expert."
            ]
        return []


def judge_weights(log_weights: np.ndarray, proposal: str = "the proposal") -> list[str]:
    """A warning if k̂ is above min(1 − 1/log₁₀ S, 0.7), for S draws (Vehtari et al. 2024)."""
    limit = min(1 - 1 / math.log10(max(np.size(log_weights), _MIN_DRAWS)), 0.7)
    k = pareto_k(log_weights)
    if k > limit:
        return [
            f"Pareto k is {k:.2f}, above {limit:.2g}: {proposal} misses part of the posterior. "
            "Use sampler='nuts'."
        ]
    return []


def log_standard_normal(noise: Array) -> Array:
    return -0.5 * ((noise**2).sum() + noise.size * math.log(2 * math.pi))


def pareto_k(log_ratios: np.ndarray) -> float:
    """The shape k̂ of the ratios' upper tail: 0 if they are equal, and NaN if they are too few.

    This is the estimate of Zhang and Stephens (2009) with the prior of Vehtari et al. (2024).
    NumPyro's public routine takes a model and a guide, and ArviZ takes seconds to import.
    """
    ordered = np.sort(np.ravel(log_ratios))
    if len(ordered) < _MIN_DRAWS or not np.isfinite(ordered[-1]):
        return math.nan
    size = math.ceil(min(len(ordered) / 5, 3 * math.sqrt(len(ordered))))
    top = ordered[-size - 1 :] - ordered[-1]
    if top[0] > -_EQUAL:
        return 0.0
    cutoff = max(top[0], math.log(np.finfo(float).tiny) / 2)
    excess = np.exp(cutoff) * np.expm1(top[top > cutoff] - cutoff)
    return math.inf if len(excess) < 5 else _shape_of(excess)


def _shape_of(excess: Float[np.ndarray, " n"]) -> float:
    """Of a generalised Pareto distribution, from its draws in rising order."""
    count = len(excess)
    candidates = 30 + math.isqrt(count)
    spread = 1 - np.sqrt(candidates / (np.arange(candidates) + 0.5))
    rates = 1 / excess[-1] + spread / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    rate = softmax(count * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float((np.log1p(-rate * excess).sum() + 10 * 0.5) / (count + 10))
