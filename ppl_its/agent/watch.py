"""Noticing when new rewards stop looking like the ones that the agent has learned from.

Each reward gets a score z, its distance from a recent draw's prediction in sds. Several bets are
made on z, each fair or worse whenever z has mean 0 and variance 1, whatever its distribution. An
alarm is raised when some stretch of rewards has won one of them far more than luck could (Page's
CUSUM, with the bets of Catoni 2012).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ppl_its.agent.memory import Memory
from ppl_its.inference.fast.evidence import Evidence
from ppl_its.inference.fast.reward_statistics import GaussianRewards, RewardRows, added
from ppl_its.model.arm_values import Values
from ppl_its.problem import Bandit, Rows
from ppl_its.problem.bandit import noise_ratios
from ppl_its.runtime.diagonal import Diagonal, dense

# Logs of winnings. Luck alone reaches the first about once in 10⁷ rewards, and the second keeps
# any one reward from raising an alarm unless it is off by `_WILD` sds.
_ALARM, _MOST = 16.0, 8.0
_WILD = 50.0


class _Expectation(NamedTuple):
    samples: dict[str, Any]
    evidence: Evidence
    observed: int


class Watch:
    """It changes no decision, and is not saved."""

    def __init__(self) -> None:
        self.alarms, self._winnings = 0, [0.0] * 5
        self.forget()

    def forget(self) -> None:
        self._expected: _Expectation | None = None
        self._played: _Expectation | None = None

    def expect(self, samples: dict[str, Any], memory: Memory, *, was_played: bool) -> None:
        """From the first of some draws (n, ...), which were made from what `memory` now knows.

        A draw that `was_played` overrates the arm that it chose, so the one before it is used.
        """
        now = _Expectation(samples, memory.knowledge.evidence, memory.observed)
        self._expected, self._played = (self._played or now, now) if was_played else (now, None)

    def check(self, memory: Memory, rows: Rows) -> list[str]:
        """A warning at the first, second, fourth, ... alarm. `memory` already has the rows."""
        if self._expected is None or not len(rows.arms):
            return []
        family, alarm = self._expected.evidence.model.family, None
        since = max(1, memory.observed - self._expected.observed)
        for z in _scores(self._expected, memory.problem.bandit, rows, since).tolist():
            # A rare sale or click wins a bold bet nothing, since the many zeros lose it again.
            gains = [*_bets(z, 1.0), *_bets(z, 0.2), math.log(0.5 + 0.5 * z * z)]
            if family.has_heavy_tails:
                gains[2:] = [0.0] * 3
            pairs = zip(self._winnings, gains, strict=True)
            self._winnings = [max(0.0, won + min(gain, _MOST)) for won, gain in pairs]
            if max(self._winnings) >= _ALARM or (family.is_conjugate and abs(z) > _WILD):
                alarm = alarm or ("above" if z > 0 else "below")
                self._winnings = [0.0] * len(gains)
        self.alarms += alarm is not None
        if alarm is None or self.alarms.bit_count() != 1:
            return []
        return [
            f"The latest rewards contradict what the agent has learned: they lie far {alarm} what "
            "it predicted. If their unit or the arms have changed, its decisions may stay wrong "
            "for a long time. Give it a half_life, or build a new agent from rewards of one kind."
        ]


def _scores(known: _Expectation, bandit: Bandit, rows: Rows, since: int) -> np.ndarray:
    """Each reward's z, `since` rewards after the draw."""
    model, rewards, samples = known.evidence.model, known.evidence.rewards, known.samples
    draw = Values.of(model.family, {name: x[:1] for name, x in samples.items()})
    sites = {name: getattr(model.fixed, name) for name in ("noise_sd", "prior_scale", "level")}
    sites |= {name: x[0] for name, x in samples.items()}
    theta, whitener = sites["theta"], model.prior_whitener
    mean, slope, sd = draw.moments(rows.means(bandit, theta), sites)
    if (ratios := noise_ratios(bandit, rows.arms)) is not None:
        sd = sd * ratios
    if isinstance(rewards, GaussianRewards):
        gram, noise = rewards.products, sites["noise_sd"] ** 2
    else:
        gram, noise = _information(rewards, draw, sites), 1.0
    if isinstance(gram, Diagonal) and isinstance(whitener, Diagonal) and rows.features is None:
        precision = gram.entries[rows.arms] / noise
        theta_variance = 1 / (precision + (whitener.entries[rows.arms] / sites["prior_scale"]) ** 2)
        common = theta_variance
    else:
        design = rows.design(bandit)
        precision = dense(gram) / noise + dense(whitener.T @ whitener) / sites["prior_scale"] ** 2
        errors = np.linalg.solve(precision, design.T).T
        theta_variance, common = (design * errors).sum(1), design.mean(0) @ errors.mean(0)
    # The draw and the truth each stray from the posterior's mean. What the rewards since the draw
    # have in common of that error counts once for each of them.
    variance = sd**2 + 2 * slope**2 * (theta_variance + (since - 1) * common)
    return (rows.rewards - mean) / np.sqrt(variance + 1e-200)


def _information(rewards: RewardRows, draw: Values, sites: dict[str, Any]) -> Any:
    design, theta = rewards.design, sites["theta"]
    arms = getattr(design, "columns", slice(None))
    _, slopes, sds = draw.moments(theta[arms] if rewards.is_separable else design @ theta, sites)
    weights = np.nan_to_num(rewards.trials * (slopes / sds) ** 2)
    if rewards.is_separable:
        gram: Any = Diagonal(np.bincount(np.arange(len(theta))[arms], weights, len(theta)))
    else:
        gram = (design.T * weights) @ design
    return added(gram, rewards.folded.in_theta.products) if rewards.folded else gram


def _bets(z: float, stake: float) -> tuple[float, float]:
    """The log winnings of a bet that z is above 0, and of one that it is below."""
    x, price = stake * z, 0.5 * stake * stake
    gain = math.copysign(math.log1p(abs(x) + 0.5 * x * x), x)
    return gain - price, -gain - price
