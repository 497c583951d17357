"""Rewards that plainly contradict the prior or the noise sd, as dollars do N(0, I)."""

import numpy as np
from jaxtyping import Float
from scipy.special import betaln, chdtr, chdtrc

from ppl_its.inference.rewards_alone import RewardsAlone, fit_rewards
from ppl_its.inference.target import Target
from ppl_its.model.rewards.family import Fitted
from ppl_its.model.spec import ModelSpec

# A conflict must be both this unlikely and this large a factor in sd, so that neither bad luck in
# a small log nor a slight misfit in a huge one raises it.
_P_VALUE = 1e-5
_FACTOR = 2.0
NO_NOISE = "The rewards have no noise"


def find_conflicts(target: Target, alone: RewardsAlone | None = None) -> list[str]:
    """Sentences of warning. By default the rewards are fitted at the parameters' prior medians."""
    alone = alone or fit_rewards(target)
    if alone is None:
        return []
    model = target.model
    found = []
    if model.family.is_conjugate:
        found += _with_the_noise(model, alone, float(target.rewards.count))
    if model.prior is None:  # A part may have any tails.
        found += _with_the_prior(model, alone)
    return found


def _with_the_prior(model: ModelSpec, alone: RewardsAlone) -> list[str]:
    # Under the prior, the slope along each direction that the rewards see has a known variance.
    curvatures, basis = alone.directions()
    seen = curvatures > 1e-12 * curvatures.max()
    slopes = alone.slope_at(alone.prior_mean) @ basis
    scores = slopes[seen] ** 2 / (curvatures * (1 + curvatures))[seen]
    if seen.any() and too_large(scores.sum(), seen.sum()) and _beyond_picking(scores, len(seen)):
        return [
            f"The rewards contradict the prior: they lie {np.sqrt(scores.mean()):.3g} sds from "
            f"what it expects. Give prior_mean and prior_cov in {model.family.unit}, or infer "
            "prior_mean and prior_scale."
        ]
    return []


def _beyond_picking(scores: Float[np.ndarray, " n"], dim: int) -> bool:
    """Whether no pick of so many directions among `dim` should score this high.

    Experts and agents play the best arms, and the best of thousands lie far out in the prior.
    """
    count = len(scores)
    mean = scores.mean()
    log_picks = -np.log(dim + 1) - betaln(count + 1, dim - count + 1)
    return bool(count / 2 * (mean - 1 - np.log(mean)) > log_picks)  # Chernoff's bound


def _with_the_noise(model: ModelSpec, alone: RewardsAlone, count: float) -> list[str]:
    noise_sd = float(alone.parameters.noise_sd)
    best = alone.least_squares()
    explained = noise_sd**2 * ((alone.slope @ best.root) ** 2).sum()
    squares = max(alone.squares - explained, 0.0)
    freedom = count - best.rank
    # Rounding leaves a little, in proportion to the rewards' size.
    size = noise_sd**2 * (best.theta @ alone.gram @ best.theta)
    if freedom < 3 or squares > 1e-13 * alone.squares + 1e-24 * size:
        return _with_the_scatter(model, noise_sd, squares, freedom)

    is_inferred = "noise_sd" in model.shared.centres
    spread = noise_sd * np.sqrt(alone.directions()[0].sum() / count)  # of a·θ, under the prior
    is_served = _has_floor(model) if is_inferred else noise_sd <= spread / 20
    if is_served:
        return []
    return [
        f"{NO_NOISE}: the same pull always paid the same. A noise sd of 0 cannot be "
        f"{'inferred' if is_inferred else 'sampled'}, so give a small one, such as "
        f"noise_sd={spread / 100:.1g}."
    ]


def residual_conflicts(model: ModelSpec, fitted: Fitted) -> list[str]:
    """With the noise sd, for rewards that have no fit alone."""
    if not model.family.is_conjugate:
        return []
    noise_sd = float(fitted.parameters.noise_sd)
    ratios = 1.0 if fitted.noise_ratios is None else fitted.noise_ratios
    squares = (((fitted.rewards - fitted.value) / ratios) ** 2).sum()
    leverage = fitted.variance / (noise_sd * ratios) ** 2
    return _with_the_scatter(model, noise_sd, squares, (1 - leverage).sum())


def _with_the_scatter(
    model: ModelSpec, noise_sd: float, squares: float, freedom: float
) -> list[str]:
    """Between the noise sd and the residuals' sum of `squares`."""
    if freedom < 1:
        return []
    score = squares / noise_sd**2
    too_small = chdtr(freedom, score) < _P_VALUE and score < freedom / _FACTOR**2
    # Keeping the noise sd above the scatter is what a floor is for, and so are missed rewards.
    is_held_up = _has_floor(model) or model.missed_squares is not None
    if not (too_large(score, freedom) or (too_small and not is_held_up)):
        return []
    advice = "Give noise_sd in the rewards' units, or infer it."
    if "noise_sd" in model.shared.centres:
        advice = "Widen its prior."
    return [
        f"The rewards contradict noise_sd = {noise_sd:.3g}: they scatter with an sd of "
        f"{np.sqrt(squares / freedom):.3g}. {advice}"
    ]


def _has_floor(model: ModelSpec) -> bool:
    """Whether the noise sd has a prior that keeps it away from 0."""
    if "noise_sd" not in model.shared.priors:
        return False
    support = model.shared.priors["noise_sd"].distribution().support
    return bool(getattr(support, "lower_bound", 0) > 0)


def too_large(score: float, freedom: float) -> bool:
    """Whether a χ² statistic shows a conflict."""
    return bool(chdtrc(freedom, score) < _P_VALUE and score > _FACTOR**2 * freedom)
