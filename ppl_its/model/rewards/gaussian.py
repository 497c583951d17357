"""The paper's rewards: N(a·θ, noise_sd²)."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import stdtr

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import FALSE_ALARMS, Family, Fitted, Misfit, outlier

_HEAVY_TAILS = (
    "The rewards have heavy tails, with a kurtosis of {:.3g} where a Gaussian has 3. Each arm's "
    "estimate still follows its average, which is what it earns, but the interval can be too "
    "narrow until its rare rewards have been seen many times."
)


class GaussianFamily(Family):
    name = "gaussian"
    about = "Rewards are Gaussian, with the same noise for every arm (--reward)."
    has_noise = log_concave = is_conjugate = True

    def distribution(self, value: Array, parameters: Parameters) -> Any:
        return dist.Normal(value, parameters.noise_sd)

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        rewards, residuals = fitted.rewards, fitted.rewards - fitted.value
        slack = 1 - fitted.variance / fitted.parameters.noise_sd**2  # 1 less the leverage
        freedom, total = slack.sum(), residuals @ residuals
        if freedom < 4 or total <= 1e-20 * (rewards @ rewards):
            return None
        if other := _other_family(rewards):
            return [(other, None)]
        (rows,) = np.nonzero(slack > 0.01)
        squares = residuals[rows] ** 2 / slack[rows]
        # The worst residual, in sds of all the others, follows Student's t.
        worst = squares.max() * (freedom - 1) / max(total - squares.max(), 1e-15 * total)
        chance = 2 * len(rows) * stdtr(freedom - 1, -np.sqrt(worst))
        # In a long log, one that barely moves the noise sd does no harm.
        if chance < FALSE_ALARMS and worst > max(25, freedom / 20):
            return [outlier(rewards, rows[squares.argmax()])]
        if freedom >= 20 and (kurtosis := (squares**2).mean() / squares.mean() ** 2) > 4.5:
            from scipy.stats import kurtosistest  # It is slow to import, and seldom needed.

            scores = residuals[rows] / np.sqrt(slack[rows])
            if kurtosistest(scores, alternative="greater").pvalue < FALSE_ALARMS:
                return [(_HEAVY_TAILS.format(kurtosis), None)]
        return []


def _other_family(rewards: np.ndarray) -> str | None:
    """A Gaussian has no floor at which rewards pile up."""
    zeros, rest = (rewards == 0).mean(), rewards[rewards != 0]
    if len(rewards) < 30 or zeros < 0.3 or (rest < 0).any():
        return None
    lead = f"The rewards are not Gaussian: {zeros:.0%} are 0, and the rest"
    if np.isin(rest, (1, 2)).all():  # Such as grades of 0, 1 and 2.
        return None
    if (rest % 1 == 0).all() and rest.min() == 1:
        return f"{lead} look like counts. Use reward='negative_binomial', or reward='poisson'."
    return f"{lead} are positive. Use reward='revenue'."
