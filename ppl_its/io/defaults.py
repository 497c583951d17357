"""The default model for a log, whose answer does not depend on the log's units."""

import math
from typing import Any

import numpy as np

from ppl_its.errors import InputError
from ppl_its.io.coding import Coding
from ppl_its.model.rewards import family_of
from ppl_its.problem import checks


def default_model(
    coding: Coding,
    rewards: np.ndarray,
    reward: str,
    noise_sd: float | None,
    prior_mean: float | None,
    prior_sd: float | None,
    beta: float | None,
) -> tuple[dict[str, Any], list[str]]:
    """`Bandit`'s keywords for the prior and the noise, and the same in words."""
    import numpyro.distributions as dist  # Reading a log must not wait for JAX.

    noise_sd, prior_sd = _positive(noise_sd, "--noise-sd"), _positive(prior_sd, "--prior-sd")
    if prior_mean is not None:
        prior_mean = checks.number(prior_mean, "--prior-mean")
    seen, family = rewards[~np.isnan(rewards)], family_of(reward)
    if noise_sd is not None and not family.has_noise:
        raise InputError(
            f"the rewards are {str(family).removesuffix(' rewards')}, which have no noise sd; "
            "leave out --noise-sd, or use --reward gaussian"
        )
    words = [family.about] if len(seen) or not family.is_conjugate else []
    if not len(seen) and beta:
        # Clearly preferred options lie a few units of 1/β apart.
        words.append("No reward is recorded, so the given beta sets the values' scale.")
        prior_mean, scale = prior_mean or 0.0, 3 / abs(checks.number(beta, "--beta"))
        centre, width, varied = prior_mean, scale, False
    elif not len(seen):
        words.append(
            "No reward is recorded, so the values are on an arbitrary scale: "
            "only their order and the ratios of their differences come from the data."
        )
        prior_sd = prior_sd or 1.0
        prior_mean = prior_mean or 0.0
        centre, width, scale, varied = prior_mean, prior_sd, prior_sd, False
    else:
        centre, width, scale = family.defaults(seen)
        if not (varied := scale > 0):
            scale = prior_sd or noise_sd or abs(centre) or 1.0
            width = 2 * scale
            words.append(f"The rewards never vary, so {scale:.4g} stands in for their sd.")

    model: dict[str, Any] = {"reward": reward}
    if coding.is_independent:
        model["prior_mean"] = dist.Normal(centre, width) if prior_mean is None else prior_mean
        level = f"inferred, from a prior of {centre:.4g} ± {width:.4g}"
    else:
        # One inferred mean for every entry of θ would tie the coefficients to the rewards' level.
        level_is_known = prior_mean is not None
        mean, cov = coding.prior(centre if prior_mean is None else prior_mean, known=level_is_known)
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
    words.append(f"The mean of the arms' values is {level} (--prior-mean).")

    model["prior_scale"] = prior_sd or dist.LogNormal(math.log(scale), 1.0)
    words.append(f"The sd of the arms' values is {_said(prior_sd, scale)} (--prior-sd).")
    if family.has_noise:
        if not varied:  # Nothing identifies it, or equal rewards would drive it to 0.
            noise_sd = noise_sd or (scale / 2 if len(seen) else scale)
        model["noise_sd"] = noise_sd or dist.LogNormal(math.log(scale / 2), 1.5)
        if len(seen):
            words.append(f"The rewards' noise sd is {_said(noise_sd, scale / 2)} (--noise-sd).")
    return model, words


def _said(fixed: float | None, median: float) -> str:
    return f"fixed at {fixed:.4g}" if fixed else f"inferred, from a prior around {median:.4g}"


def _positive(value: float | None, flag: str) -> float | None:
    if value is None:
        return None
    if checks.number(value, flag) <= 0:
        raise InputError(f"{flag} must be above 0, not {value}")
    return float(value)
