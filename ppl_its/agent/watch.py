"""Noticing when new rewards stop looking like the ones that the agent has learned from.

Each reward gets a score z, its distance from the last draw's prediction in sds. Several bets are
made on z, each fair or worse whenever z has mean 0 and variance 1, whatever its distribution. An
alarm is raised when some stretch of rewards has won one of them far more than luck could (Page's
CUSUM, with the bets of Catoni 2012).
"""

import math
from typing import Any

import numpy as np

from ppl_its.inference.evidence import Evidence
from ppl_its.inference.rewards import GaussianRewards
from ppl_its.model.values import Values
from ppl_its.problem import Bandit, Rows

# Logs of winnings. Luck alone reaches the first about once in 10⁷ rewards, and the second keeps
# any one reward from raising an alarm unless it is off by `_WILD` sds.
_ALARM, _MOST = 16.0, 8.0
_WILD = 50.0


class Watch:
    """It changes no decision, and is not saved."""

    def __init__(self) -> None:
        self.alarms, self._winnings = 0, [0.0] * 5
        self._draw: dict[str, np.ndarray] | None = None
        self._known: Any = None  # the rewards that the draw was made from
        self._model: Any = None

    def expect(self, draw: dict[str, np.ndarray] | None, evidence: Evidence) -> None:
        self._draw, self._known = draw, evidence.rewards

    def check(self, bandit: Bandit, evidence: Evidence, rows: Rows) -> str | None:
        """A warning at the first, second, fourth, ... alarm. `evidence` already has the rows."""
        if self._draw is None or not len(rows.arms):
            return None
        family, alarm = evidence.model.family, None
        for z in self._scores(bandit, evidence, rows).tolist():
            # A rare sale or click wins a bold bet nothing, since the many zeros lose it again.
            gains = [_bet(z), _bet(-z), _bet(z, 0.2), _bet(-z, 0.2), math.log(0.5 + 0.5 * z * z)]
            if family.has_heavy_tails:
                gains[2:] = [0.0] * 3
            pairs = zip(self._winnings, gains, strict=True)
            self._winnings = [max(0.0, won + min(gain, _MOST)) for won, gain in pairs]
            if max(self._winnings) >= _ALARM or (family.is_conjugate and abs(z) > _WILD):
                alarm = alarm or ("above" if z > 0 else "below")
                self._winnings = [0.0] * len(gains)
        self.alarms += alarm is not None
        if alarm is None or self.alarms.bit_count() != 1:
            return None
        return (
            f"The latest rewards contradict what the agent has learned: they lie far {alarm} what "
            "it predicted. If their unit or the arms have changed, its decisions may stay wrong "
            "for a long time; build a new agent from rewards of one kind."
        )

    def _scores(self, bandit: Bandit, evidence: Evidence, rows: Rows) -> np.ndarray:
        assert self._draw is not None
        family, design = evidence.model.family, rows.design(bandit)
        draw = Values.of(family, {name: x[None] for name, x in self._draw.items()})
        sites = self._fixed(evidence) | self._draw
        value = design @ self._draw["theta"]
        mean, slope, sd = draw.moments(value, sites)
        if isinstance(self._known, GaussianRewards):
            gram = self._known.gram / sites["noise_sd"] ** 2
        else:
            features = self._known.features
            _, slopes, sds = draw.moments(features @ self._draw["theta"], sites)
            weights = np.nan_to_num(self._known.trials * (slopes / sds) ** 2)
            gram = (features.T * weights) @ features
        # The draw and the truth each stray from the posterior's mean, and alike for every reward
        # since the draw, so that error counts once for each of them.
        since = float(evidence.rewards.count - self._known.count)
        if bandit.is_independent:
            precision = gram.diagonal() + 1 / (sites["prior_scale"] ** 2 * sites["variances"])
            doubt = design**2 @ (1 / precision)
        else:
            precision = gram + sites["precision"] / sites["prior_scale"] ** 2
            doubt = (design * np.linalg.solve(precision, design.T).T).sum(1)
        return np.nan_to_num((rows.rewards - mean) / np.sqrt(sd**2 + 2 * since * slope**2 * doubt))

    def _fixed(self, evidence: Evidence) -> dict[str, Any]:
        """Copied out of JAX once for each model, since that costs more than the check does."""
        if self._model is not evidence.model:
            self._model = model = evidence.model
            root, whitener = np.asarray(model.prior_root), np.asarray(model.prior_whitener)
            self._numbers = {"variances": (root**2).sum(1), "precision": whitener.T @ whitener}
            for name in ("noise_sd", "prior_scale", "level"):
                self._numbers[name] = float(getattr(model.fixed, name))
        return self._numbers


def _bet(z: float, stake: float = 1.0) -> float:
    x = stake * z
    return math.copysign(math.log1p(abs(x) + 0.5 * x * x), x) - 0.5 * stake**2
