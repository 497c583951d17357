"""Rewards that plainly contradict the prior or the noise sd, as dollars do N(0, I)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import betaln, chdtr, chdtrc

from ppl_its.inference.fast.armwise_frame import fit_parabola
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.newton import find_mode
from ppl_its.inference.fast.padding import more_experts, padded
from ppl_its.inference.fast.reward_statistics import GaussianRewards, equilibrated
from ppl_its.runtime.compiling import compiled, float64, to_numpy
from ppl_its.runtime.diagonal import Diagonal, spectrum

# A conflict must be both this unlikely and this large a factor in sd, so that neither bad luck in
# a small log nor a slight misfit in a huge one raises it.
_P_VALUE = 1e-5
_FACTOR = 2.0
NO_NOISE = "The rewards have no noise"


class Summary(NamedTuple):
    """The evidence at one value of the parameters."""

    parameters: Any
    greediness: Any  # (J,)
    # The rewards' log-likelihood as a parabola, fitted at the mode that they give alone.
    theta: Any
    slope: Any
    gram: Any  # a `Diagonal` where the arms are separable


@float64
def summarise(evidence: Evidence, sample: Mapping[str, np.ndarray] | None = None) -> Summary:
    """At the parameters in `sample`, or at their prior medians."""
    sized, personal = padded(evidence), ("beta", "lam", "lapse")
    count, dim = evidence.model.num_experts, evidence.dim
    if sample is not None:
        sample = {name: x for name, x in sample.items() if name != "shared_error"}
        own = {name: sample[name] for name in personal if name in sample}
        sample |= more_experts(own, sized.model.num_experts - count)
    found = to_numpy(compiled(_summary, None, sized, sample)(sized, sample))
    parameters = found.parameters._replace(
        **{name: getattr(found.parameters, name)[:count] for name in personal}
    )
    parabola = jax.tree.map(lambda x: x[(slice(dim),) * x.ndim], found[2:])
    return Summary(parameters, found.greediness[:count], *parabola)


def _summary(_: None, evidence: Evidence, sample: Any) -> Summary:
    parameters = evidence.typical if sample is None else evidence.parameters(sample)
    if evidence.is_separable:
        theta, slope, bends = fit_parabola(evidence, parameters)[:3]
        return Summary(parameters, evidence.greediness(parameters), theta, slope, Diagonal(bends))
    sketch = evidence.approximate_conditional(parameters)
    theta = sketch.centre.theta
    if sketch.rewards is not None:
        theta = find_mode(sketch.without_experts(), tolerance=1e-4).point.theta
    rewards = evidence.outcomes(parameters).expand(theta)
    return Summary(parameters, evidence.greediness(parameters), theta, *rewards)


def find_conflicts(evidence: Evidence, summary: Summary) -> tuple[str, ...]:
    """Sentences of warning."""
    model, parameters, found = evidence.model, summary.parameters, []
    if not evidence.rewards.count:
        return ()
    if isinstance(evidence.rewards, GaussianRewards):
        found += _noise_conflict(evidence, parameters)
    if model.prior is not None:  # A part may have any tails.
        return tuple(found)
    root, gram = jax.tree.map(lambda x: parameters.prior_scale * x, model.prior_root), summary.gram
    gap = summary.theta - np.asarray(model.prior_mean) - parameters.prior_mean
    slope = summary.slope + gram @ gap

    # Under the prior, the slope along each direction that the rewards see has a known variance.
    values, vectors = spectrum(root.T @ gram @ root)
    seen = values > 1e-12 * values.max()
    scores = (slope @ root @ vectors)[seen] ** 2 / (values * (1 + values))[seen]
    if seen.any() and too_large(scores.sum(), seen.sum()) and _beyond_picking(scores, len(seen)):
        found.append(
            f"The rewards contradict the prior: they lie {np.sqrt(scores.mean()):.3g} sds from "
            f"what it expects. Give prior_mean and prior_cov in {model.family.unit}, or infer "
            "prior_mean and prior_scale."
        )
    return tuple(found)


def _beyond_picking(scores: np.ndarray, dim: int) -> bool:
    """Whether no pick of so many directions among `dim` should score this high.

    Experts and agents play the best arms, and the best of thousands lie far out in the prior.
    """
    count, mean = len(scores), scores.mean()
    log_picks = -np.log(dim + 1) - betaln(count + 1, dim - count + 1)
    return bool(count / 2 * (mean - 1 - np.log(mean)) > log_picks)  # Chernoff's bound


def _noise_conflict(evidence: Evidence, parameters: Any) -> list[str]:
    rewards, noise_sd = jax.tree.map(np.asarray, evidence.rewards), float(parameters.noise_sd)
    values, vectors = equilibrated(rewards.products)
    seen = values > 1e-11
    explained = ((rewards.moment @ vectors)[seen] ** 2 / values[seen]).sum()
    freedom = float(rewards.count - seen.sum())
    squares = max(float(rewards.sum_squares - explained), 0.0)
    if freedom < 1:
        return []
    inferred, root = "noise_sd" in evidence.inferred, evidence.model.prior_root
    variance = (root.T @ rewards.products @ root).diagonal().sum() / rewards.count
    spread = parameters.prior_scale * np.sqrt(variance)
    # Rounding leaves a little, in proportion to the rewards' size.
    size = rewards.origin @ rewards.products @ rewards.origin
    if freedom >= 3 and squares <= 1e-13 * rewards.sum_squares + 1e-24 * size:
        if _has_floor(evidence) if inferred else noise_sd <= spread / 20:
            return []
        return [
            f"{NO_NOISE}: the same pull always paid the same. A noise sd of 0 cannot be "
            f"{'inferred' if inferred else 'sampled'}, so give a small one, such as "
            f"noise_sd={spread / 100:.1g}."
        ]
    score = squares / noise_sd**2
    too_small = chdtr(freedom, score) < _P_VALUE and score < freedom / _FACTOR**2
    too_small = too_small and not (
        inferred and _has_floor(evidence)
    )  # That is what a floor is for.
    if not (too_small or too_large(score, freedom)):
        return []
    advice = "Widen its prior." if inferred else "Give noise_sd in the rewards' units, or infer it."
    return [
        f"The rewards contradict noise_sd = {noise_sd:.3g}: they scatter with an sd of "
        f"{np.sqrt(squares / freedom):.3g}. {advice}"
    ]


def _has_floor(evidence: Evidence) -> bool:
    """Whether the prior of the noise sd keeps it away from 0."""
    support = evidence.model.shared.priors["noise_sd"].distribution().support
    return bool(getattr(support, "lower_bound", 0) > 0)


def too_large(score: float, freedom: float) -> bool:
    """Whether a χ² statistic shows a conflict."""
    return bool(chdtrc(freedom, score) < _P_VALUE and score > _FACTOR**2 * freedom)
