"""Rewards that plainly contradict the prior or the noise sd, as dollars do N(0, I)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.stats import chi2

from ppl_its.inference.evidence import Evidence
from ppl_its.inference.rewards import ClickRewards

# A conflict must be both this unlikely and this large a factor in sd, so that neither bad luck in
# a small log nor a slight misfit in a huge one raises it.
_P_VALUE = 1e-5
_FACTOR = 2.0


def find_conflicts(evidence: Evidence, samples: Mapping[str, np.ndarray]) -> tuple[str, ...]:
    """Sentences of warning. Inferred parameters are taken at their posterior medians."""
    rewards: Any = evidence.rewards
    if not np.sum(rewards.trials if isinstance(rewards, ClickRewards) else rewards.count):
        return ()
    noise_sd, mean, scale = (
        float(np.median(samples[name]) if name in samples else getattr(evidence.fixed, name))
        for name in ("noise_sd", "prior_mean", "prior_scale")
    )
    root, mean_vector = scale * np.asarray(evidence.prior_root), evidence.prior_mean + mean
    found = []
    if isinstance(rewards, ClickRewards):
        if not rewards.per_arm:
            return ()
        # Each arm's empirical logit is roughly Gaussian about a·θ.
        ones, zeros = rewards.clicks + 0.5, rewards.trials - rewards.clicks + 0.5
        weights = np.where(rewards.trials > 0, ones * zeros / (ones + zeros), 0.0)
        design = np.asarray(rewards.features)
        gram = (design.T * weights) @ design
        slope = design.T @ (weights * (np.log(ones / zeros) - design @ mean_vector))
    else:
        found += _noise_conflict(rewards, noise_sd)
        gram = np.asarray(rewards.gram) / noise_sd**2
        slope = rewards.moment / noise_sd**2 - gram @ (mean_vector - rewards.origin)

    # Under the prior, the slope along each direction that the rewards see has a known variance.
    values, vectors = np.linalg.eigh(root.T @ gram @ root)
    seen = values > 1e-12 * values.max()
    scores = (vectors.T @ root.T @ slope)[seen] ** 2 / (values * (1 + values))[seen]
    if seen.any() and too_large(scores.sum(), seen.sum()):
        found.append(
            f"The rewards contradict the prior: they lie {np.sqrt(scores.mean()):.3g} sds from "
            "what it expects. Give prior_mean and prior_cov in the rewards' units, or infer "
            "prior_mean and prior_scale."
        )
    return tuple(found)


def _noise_conflict(rewards: Any, noise_sd: float) -> list[str]:
    units = np.sqrt(np.where(np.diag(rewards.gram) > 0, np.diag(rewards.gram), 1.0))
    values, vectors = np.linalg.eigh(rewards.gram / np.outer(units, units))
    seen = values > 1e-11
    explained = ((vectors.T @ (rewards.moment / units))[seen] ** 2 / values[seen]).sum()
    freedom = float(rewards.count - seen.sum())
    squares = max(float(rewards.sum_squares - explained), 0.0)
    if freedom < 1:
        return []
    score = squares / noise_sd**2
    too_small = chi2.cdf(score, freedom) < _P_VALUE and score < freedom / _FACTOR**2
    if not (too_small or too_large(score, freedom)):
        return []
    return [
        f"The rewards contradict noise_sd = {noise_sd:.3g}: they scatter with an sd of "
        f"{np.sqrt(squares / freedom):.3g}. Give noise_sd in the rewards' units, or infer it."
    ]


def too_large(score: float, freedom: float) -> bool:
    """Whether a χ² statistic shows a conflict."""
    return bool(chi2.sf(score, freedom) < _P_VALUE and score > _FACTOR**2 * freedom)
