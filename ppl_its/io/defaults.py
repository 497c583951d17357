"""The default model for a log, whose answer does not depend on the log's units."""

import math
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.io.arm_noise import arm_noise
from ppl_its.io.coding import Coding
from ppl_its.io.layouts import Decisions
from ppl_its.model.rewards import family_of
from ppl_its.problem import Rows, checks
from ppl_its.problem.logs import written_out
from ppl_its.runtime.text import counted, quoted

# The rewards of one arm show only the noise, and the arms may differ by this many times as much.
# With more arms their sd is a better guide, and the factor falls towards 1.
_UNSEEN_SPREAD = 20.0
_MOST_REWARDS = 1_000_000  # of those in counted rows, to set the priors by
_FEW_ARMS, _MOST_GAP = 2, 20
_MOST_NOISE = 1000.0  # in sds of the rewards: room for an agent's later ones


def default_model(
    coding: Coding,
    data: Decisions,
    reward: str,
    noise_sd: float | None,
    prior_mean: float | None,
    prior_sd: float | None,
    beta: float | None,
) -> tuple[dict[str, Any], list[str]]:
    """`Bandit`'s keywords for the prior and the noise, and the same in words."""
    import numpyro.distributions as dist  # Reading a log must not wait for JAX.

    noise_sd, prior_sd = _positive(noise_sd, "`noise_sd`"), _positive(prior_sd, "`prior_sd`")
    if prior_mean is not None:
        prior_mean = checks.number(prior_mean, "`prior_mean`")
    (recorded,) = np.nonzero(~np.isnan(data.rewards))
    pulled, family, counts = data.chosen[recorded], family_of(reward), data.counts[recorded]
    seen = data.rewards[recorded][written_out(counts, _MOST_REWARDS)]
    if noise_sd is not None and not family.has_noise:
        raise InputError(
            f"the rewards are {str(family).removesuffix(' rewards')}, which have no noise sd; "
            "leave out `noise_sd`, or use `reward='gaussian'`"
        )
    words = [family.about] if len(seen) or not family.is_conjugate else []
    if not len(seen) and beta:
        # Clearly preferred options lie a few units of 1/β apart.
        words.append("No reward is recorded, so the given beta sets the values' scale.")
        prior_mean, scale = prior_mean or 0.0, 3 / abs(checks.number(beta, "`beta`"))
        centre, width = prior_mean, scale
    elif not len(seen):
        words.append(
            "No reward is recorded, so the values are on an arbitrary scale: "
            "only their order and the ratios of their differences come from the data."
        )
        prior_sd = prior_sd or 1.0
        prior_mean = prior_mean or 0.0
        centre, width, scale = prior_mean, prior_sd, prior_sd
    else:
        centre, width, scale = family.defaults(seen)
        if not scale > 0:
            scale = prior_sd or noise_sd or abs(centre) or 1.0
            width = 2 * scale
            words.append(f"The rewards never vary, so {scale:.4g} stands in for their sd.")

    spread, tried = scale, len(np.unique(pulled))
    if coding.constants and prior_sd is None and 0 < tried < max(2, len(coding.arms)):
        if family.has_noise:  # Other families' priors are not taken from the rewards' sd.
            doubt = 1 + (_UNSEEN_SPREAD - 1) / tried**2
            spread, width = doubt * scale, doubt * width
        if tried <= _FEW_ARMS:
            words.append(
                f"With rewards for only {counted(tried, 'arm')}, the log cannot show how far arms "
                "differ, so the interval of an arm without rewards rests on a wide guess."
            )

    floor, noise = _noise_floor(seen, scale) if family.has_noise and len(seen) else 0.0, None
    # Pooled over tasks, an arm's rewards and choices say little of its noise or of its being new.
    is_one_task = data.tasks is None or len(set(data.tasks)) == 1
    if family.is_conjugate and noise_sd is None and len(seen) and is_one_task:
        features = coding.encode(data.options)[recorded, pulled] if coding.is_contextual else None
        noise = arm_noise(
            Rows(pulled, data.rewards[recorded], features, 1.0 * counts),
            len(coding.arms),
            max(floor, 1e-7 * scale),
        )
    variances = noise.prior_variances if noise and prior_sd is None else 1.0

    model: dict[str, Any] = {"reward": reward}
    if coding.is_independent:
        if len(seen) and prior_sd is None and data.options.available is None and is_one_task:
            variances = variances * _unchosen_variances(data, len(coding.arms))
        model["prior_cov"] = variances
        model["prior_mean"] = dist.Normal(centre, width) if prior_mean is None else prior_mean
        level = f"inferred, from a prior of {centre:.4g} ± {width:.4g}"
    else:
        # One inferred mean for every entry of θ would tie the coefficients to the rewards' level.
        known = prior_mean is not None
        mean, cov = coding.prior(
            centre if prior_mean is None else prior_mean, variances, known=known
        )
        model |= {"prior_mean": mean, "prior_cov": cov, "feature_names": coding.names()}
        level = f"inferred, from a wide prior around {centre:.4g}"
        terms = ["a constant of its own"] * coding.constants + ["an intercept"] * coding.intercept
        terms += ["its centred features times shared coefficients"] * bool(coding.features)
        terms += ["the centred context times coefficients of its own"] * bool(coding.context)
        words.append(
            f"An arm's value is {' plus '.join(terms)}. "
            "Each coefficient's prior is scaled to its column, so units do not matter."
            + " A context may also move all arms alike."
            * bool(coding.context)
        )
    if prior_mean is not None:
        level = f"{prior_mean:.4g} a priori"
    if not coding.levels:
        level = "0, since choices alone cannot tell it"
    words.append(f"The mean of the arms' values is {level} (`prior_mean`).")

    model["prior_scale"] = prior_sd or dist.LogNormal(math.log(spread), 1.0)
    words.append(f"The sd of the arms' values is {_said(prior_sd, spread)} (`prior_sd`).")
    if not is_one_task:
        words.append(
            "Each task has its own values. What the tasks have in common is inferred"
            + ", and so is each one's level" * checks.is_prior(model["prior_mean"])
            + ". Every arm is taken to be on offer in every task (`available_column`)"
            * (data.options.available is None)
            + "."
        )
    if not family.has_noise:
        return model, words
    if noise_sd or not len(seen):
        model["noise_sd"], said = noise_sd or scale, _said(noise_sd, scale)
    elif noise:
        # Without the lower end, the noise sd would shrink until the widening was undone.
        model["noise_sd"] = dist.LogUniform(noise.sd, _MOST_NOISE * scale)
        model["noise_ratios"], sds = noise.ratios, noise.sd * noise.ratios
        ends = [f"{sds[k]:.4g} for {quoted(coding.arms[k])}" for k in (sds.argmin(), sds.argmax())]
        said = (
            "each arm's own, since they are skewed or differ in scatter: "
            f"from {' to '.join(ends)}, with room for rare rewards that the log has missed"
        )
    elif floor:
        model["noise_sd"] = dist.LogUniform(floor, _MOST_NOISE * scale)
        said = f"the same for all arms, inferred, and at least {floor:.4g} since rewards tie"
    else:
        model["noise_sd"] = dist.LogNormal(math.log(scale / 2), 1.5)
        said = f"the same for all arms and {_said(None, scale / 2)}"
    return model, words + [f"The rewards' noise sd is {said} (`noise_sd`)."] * bool(len(seen))


def _unchosen_variances(data: Decisions, count: int) -> np.ndarray:
    """(K,): factors on the prior, for an arm that nobody chose though every other was chosen often.

    The experts may shun it, or it may be new to them. The choices alone would make it surely bad.
    """
    choices = np.bincount(data.chosen, data.counts, count)
    others = choices[choices > 0]
    return np.where(choices > 0, 1.0, 1 + min(others.min() - 1, _MOST_GAP) * (1 - 1 / len(others)))


def _noise_floor(rewards: np.ndarray, scale: float) -> float:
    """Ties would drive the noise sd to 0, though they show only that it is within a rounding step.

    This is the sd of such rounding, up to a quarter of `scale`; or 0 if few rewards tie.
    """
    values, counts = np.unique(rewards, return_counts=True)
    if len(values) == 1:
        return scale / 2
    if len(values) > 0.75 * len(rewards):
        return 0.0
    steps = np.diff(values)[(counts[1:] > 1) | (counts[:-1] > 1)]
    return float(np.clip(steps.min() / math.sqrt(12), scale / 1e4, scale / 4))


def _said(fixed: float | None, median: float) -> str:
    return f"fixed at {fixed:.4g}" if fixed else f"inferred, from a prior around {median:.4g}"


def _positive(value: float | None, name: str) -> float | None:
    return None if value is None else checks.positive_or_prior(checks.number(value, name), name)
