"""The paper's rewards: N(a·θ, noise_sd²)."""

from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, Int
from scipy.special import fdtrc, stdtr

from ppl_its.model.parameters import Parameters
from ppl_its.model.rewards.family import (
    FALSE_ALARMS,
    Family,
    Fitted,
    Misfit,
    outlier,
)

_HEAVY_TAILS = (
    "The rewards have heavy tails, with a kurtosis of {:.3g} where a Gaussian has 3. Each arm's "
    "estimate still follows its average, which is what it earns, but the interval can be too "
    "narrow until its rare rewards have been seen many times."
)
_NOISY_ARM = (
    "The rewards of {{arm}} scatter about their fitted values with an sd of {:.3g}, where the fit "
    "assumes {:.3g}, so its interval is too narrow. Either it is noisier than the others, or the "
    "model cannot follow its value. A log's own model gives each arm its noise, unless `noise_sd` "
    "is given or the arms are too many; a Bandit does if it has a noise_spread, or noise_ratios."
)


class GaussianFamily(Family):
    name = "gaussian"
    about = "Rewards are Gaussian, so an arm's estimate follows its average (`reward`)."
    has_noise = log_concave = is_conjugate = True

    def distribution(self, value: Array, parameters: Parameters) -> dist.Distribution:
        return dist.Normal(value, parameters.noise_sd)

    def misfits(self, fitted: Fitted) -> list[Misfit] | None:
        rewards = fitted.rewards
        errors = rewards - fitted.value
        assumed = np.broadcast_to(fitted.noise_sd, rewards.shape)
        slack = 1 - fitted.variance / assumed**2
        if slack.sum() < 4 or errors @ errors <= 1e-20 * (rewards @ rewards):
            return None
        if other := _other_family(rewards):
            return [Misfit(other)]
        # Rewards without noise leave only the fit's own small errors, whose shape says nothing.
        if ((errors / assumed) ** 2).sum() < 0.01 * slack.sum():
            return None
        (rows,) = np.nonzero(slack > 0.01)
        _, arms = np.unique(fitted.arms[rows], return_inverse=True)
        residuals = _Residuals(rows, arms, errors[rows], assumed[rows], slack[rows])
        found = (
            _outlier(residuals, fitted)
            or _noisy_arm(residuals)
            or _heavy_tails(residuals, by_arm=fitted.noise_ratios is not None)
        )
        return [found] if found else []


class _Residuals(NamedTuple):
    """Of the rewards that do not fix their own fitted values."""

    rows: Int[np.ndarray, " n"]  # among all the rewards
    arms: Int[np.ndarray, " n"]  # numbered without gaps
    errors: Float[np.ndarray, " n"]
    assumed_sd: Float[np.ndarray, " n"]
    slack: Float[np.ndarray, " n"]  # 1 less the leverage, which is each one's degrees of freedom

    def by_arm(self) -> tuple[Float[np.ndarray, " K"], Float[np.ndarray, " K"]]:
        """Each arm's sum of squares in assumed variances, and its degrees of freedom."""
        squares = np.bincount(self.arms, (self.errors / self.assumed_sd) ** 2)
        return squares, np.bincount(self.arms, self.slack)


def _outlier(residuals: _Residuals, fitted: Fitted) -> Misfit | None:
    """The worst residual, if it stands out from all others, and from its peers' too.

    Those are its task's if the tasks differ in scale, and else its arm's.
    """
    worst = int((residuals.errors**2 / residuals.slack).argmax())
    everywhere = (residuals.errors, np.ones(len(residuals.rows), bool))
    peers = residuals.arms if fitted.tasks is None else fitted.tasks[residuals.rows]
    among_peers = (residuals.errors / residuals.assumed_sd, peers == peers[worst])
    for errors, among in (everywhere, among_peers):
        squares = errors**2 / residuals.slack
        total = (errors[among] ** 2).sum()
        freedom = residuals.slack[among].sum() - 1
        if freedom < 0.5:  # Two rewards cannot tell which of them is off.
            continue
        # In sds of the others, it follows Student's t.
        score = squares[worst] * freedom / max(total - squares[worst], 1e-15 * total)
        chance = 2 * among.sum() * stdtr(freedom, -np.sqrt(score))
        # In a long log, one that barely moves the noise sd does no harm.
        if chance > FALSE_ALARMS or score < max(25, freedom / 20):
            return None
    return outlier(fitted.rewards, residuals.rows[worst])


def _noisy_arm(residuals: _Residuals) -> Misfit | None:
    """An F test of each arm's variance against that of all the others."""
    squares, freedom = residuals.by_arm()
    variance = squares / freedom
    others_freedom = (freedom.sum() - freedom).clip(1e-9)
    others_variance = (squares.sum() - squares) / others_freedom
    excess = variance / others_variance.clip(1e-300)
    chances = np.where((variance > 2) & (excess > 4), fdtrc(freedom, others_freedom, excess), 1.0)
    if not len(chances) * chances.min() < FALSE_ALARMS:
        return None
    arm = chances.argmin()
    first = np.argmax(residuals.arms == arm)
    assumed = residuals.assumed_sd[first]
    sentence = _NOISY_ARM.format(np.sqrt(variance[arm]) * assumed, assumed)
    return Misfit(sentence, int(residuals.rows[first]))


def _heavy_tails(residuals: _Residuals, *, by_arm: bool) -> Misfit | None:
    """`by_arm` scales each arm by its own scatter, since ratios of noise are wide on purpose."""
    scores = residuals.errors / residuals.assumed_sd / np.sqrt(residuals.slack)
    if by_arm:
        squares, freedom = residuals.by_arm()
        variance = (squares / freedom)[residuals.arms]
        scatters = variance > 1e-12
        scores = scores[scatters] / np.sqrt(variance[scatters])
    if min(residuals.slack.sum(), len(scores)) < 20:
        return None
    kurtosis = (scores**4).mean() / (scores**2).mean() ** 2
    if kurtosis > 4.5:
        from scipy.stats import kurtosistest  # It is slow to import, and seldom needed.

        if kurtosistest(scores, alternative="greater").pvalue < FALSE_ALARMS:
            return Misfit(_HEAVY_TAILS.format(kurtosis))
    return None


def _other_family(rewards: Float[np.ndarray, " n"]) -> str | None:
    """A Gaussian has no floor at which rewards pile up."""
    zeros = (rewards == 0).mean()
    rest = rewards[rewards != 0]
    if len(rewards) < 30 or zeros < 0.3 or (rest < 0).any():
        return None
    lead = f"The rewards are not Gaussian: {zeros:.0%} are 0, and the rest"
    if np.isin(rest, (1, 2)).all():  # Such as grades of 0, 1 and 2.
        return None
    if (rest % 1 == 0).all() and rest.min() == 1:
        return f"{lead} look like counts. Use reward='negative_binomial', or reward='poisson'."
    return f"{lead} are positive. Use reward='revenue'."
