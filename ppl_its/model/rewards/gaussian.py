"""The paper's rewards: N(a·θ, noise_sd²)."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import fdtrc, stdtr

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import FALSE_ALARMS, Family, Fitted, Misfit, outlier

_HEAVY_TAILS = (
    "The rewards have heavy tails, with a kurtosis of {:.3g} where a Gaussian has 3. Each arm's "
    "estimate still follows its average, which is what it earns, but the interval can be too "
    "narrow until its rare rewards have been seen many times."
)
_NOISY_ARM = (
    "The rewards of {{arm}} scatter with an sd of {:.3g}, where the fit assumes {:.3g}, so its "
    "interval is too narrow. A log's own model gives each arm its noise if the log has these "
    "rewards and `noise_sd` is left out; a Bandit takes it as noise_ratios."
)


class GaussianFamily(Family):
    name = "gaussian"
    about = "Rewards are Gaussian, so an arm's estimate follows its average (`reward`)."
    has_noise = log_concave = is_conjugate = True

    def distribution(self, value: Array, parameters: Parameters) -> Any:
        return dist.Normal(value, parameters.noise_sd)

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        rewards, residuals = fitted.rewards, fitted.rewards - fitted.value
        assumed = fitted.parameters.of_pulls(fitted.noise_ratios).noise_sd * np.ones(len(rewards))
        slack = 1 - fitted.variance / assumed**2  # 1 less the leverage
        if slack.sum() < 4 or residuals @ residuals <= 1e-20 * (rewards @ rewards):
            return None
        if other := _other_family(rewards):
            return [(other, None)]
        (rows,) = np.nonzero(slack > 0.01)
        residuals, slack, assumed = residuals[rows], slack[rows], assumed[rows]
        arms = np.unique(fitted.arms[rows], return_inverse=True)[1]
        if (worst := _outlier(residuals, slack, arms)) is not None:
            return [outlier(rewards, rows[worst])]

        scores, freedom = residuals / assumed, np.bincount(arms, slack)
        squares = np.bincount(arms, scores**2)
        own, left = squares / freedom, (freedom.sum() - freedom).clip(1e-9)
        excess = own / ((squares.sum() - squares) / left).clip(1e-300)
        chances = np.where((own > 2) & (excess > 4), fdtrc(freedom, left, excess), 1.0)
        if len(chances) * chances.min() < FALSE_ALARMS:
            at = int(np.argmax(arms == chances.argmin()))
            sds = np.sqrt(own[arms[at]]) * assumed[at], assumed[at]
            return [(_NOISY_ARM.format(*sds), int(rows[at]))]

        scores = scores / np.sqrt(slack)
        if fitted.noise_ratios is not None:  # They are wide on purpose, some more than others.
            scores = (scores / np.sqrt(own.clip(1e-12))[arms])[own[arms] > 1e-12]
        enough = min(slack.sum(), len(scores)) >= 20
        if enough and (kurtosis := (scores**4).mean() / (scores**2).mean() ** 2) > 4.5:
            from scipy.stats import kurtosistest  # It is slow to import, and seldom needed.

            if kurtosistest(scores, alternative="greater").pvalue < FALSE_ALARMS:
                return [(_HEAVY_TAILS.format(kurtosis), None)]
        return []


def _outlier(residuals: np.ndarray, slack: np.ndarray, arms: np.ndarray) -> int | None:
    """The worst residual, if it stands out from all others, and from those of its own arm too."""
    squares = residuals**2 / slack
    worst = int(squares.argmax())
    for among in (np.ones(len(arms), bool), arms == arms[worst]):
        total, freedom = (residuals[among] ** 2).sum(), slack[among].sum() - 1
        if freedom < 0.5:  # Two rewards cannot tell which of them is off.
            continue
        # In sds of the others, it follows Student's t.
        score = squares[worst] * freedom / max(total - squares[worst], 1e-15 * total)
        chance = 2 * among.sum() * stdtr(freedom, -np.sqrt(score))
        # In a long log, one that barely moves the noise sd does no harm.
        if chance > FALSE_ALARMS or score < max(25, freedom / 20):
            return None
    return worst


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
