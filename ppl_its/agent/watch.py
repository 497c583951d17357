"""Noticing when new rewards stop looking like the ones that the agent has learned from.

Each reward gets a score z, its distance from a recent draw's prediction in sds. Several bets are
made on z, each fair or worse whenever z has mean 0 and variance 1, whatever its distribution. An
alarm is raised when some stretch of rewards has won one of them far more than luck could (Page's
CUSUM, with the bets of Catoni 2012).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_its.agent.memory import Memory
from ppl_its.inference.moments import mean_of
from ppl_its.inference.target import Target
from ppl_its.model import shapes
from ppl_its.model.parts import Part
from ppl_its.model.rewards.family import Family, Moments
from ppl_its.model.spec import Sample
from ppl_its.problem import Bandit, Rows
from ppl_its.runtime.arrays import AnyArray, widened
from ppl_its.runtime.diagonal import Diagonal, dense
from ppl_its.runtime.mapping import computed

# Logs of winnings. Luck alone reaches the first about once in 10⁷ rewards, and the second keeps
# any one reward from raising an alarm unless it is off by `_WILD` sds.
_ALARM = 16.0
_MOST = 8.0
_WILD = 50.0
_PIECE = 256  # values in one call of a compiled program


class _Expectation(NamedTuple):
    samples: Sample
    target: Target
    observed: int


class Watch:
    """It changes no decision, and is not saved."""

    def __init__(self) -> None:
        self._alarms = 0
        self._winnings = [0.0] * 5
        self.forget()

    def forget(self) -> None:
        self._expected: _Expectation | None = None
        self._played: _Expectation | None = None

    def expect(self, samples: Sample, memory: Memory, *, was_played: bool) -> None:
        """From the first of some draws (n, ...), which were made from what `memory` now knows.

        A draw that `was_played` overrates the arm that it chose, so the one before it is used.
        """
        now = _Expectation(samples, memory.knowledge.target, memory.observed)
        self._expected = (self._played or now) if was_played else now
        self._played = now if was_played else None

    def check(self, memory: Memory, rows: Rows) -> list[str]:
        """A warning at the first, second, fourth, ... alarm. `memory` already has the rows."""
        expected = self._expected
        if expected is None or expected.target.is_whole or not len(rows.arms):
            return []
        since = max(1, memory.observed - expected.observed)
        scores = _scores(expected, memory.problem.bandit, rows, since)
        alarms = [z for z in scores.tolist() if self._bet_on(z, expected.target.model.family)]
        if not alarms:
            return []
        self._alarms += 1
        if self._alarms.bit_count() != 1:
            return []
        side = "above" if alarms[0] > 0 else "below"
        return [
            f"The latest rewards contradict what the agent has learned: they lie far {side} what "
            "it predicted. If their unit or the arms have changed, its decisions may stay wrong "
            "for a long time. Give it a half_life, or build a new agent from rewards of one kind."
        ]

    def _bet_on(self, z: float, family: Family) -> bool:
        """Whether that raises an alarm."""
        # A rare sale or click wins a bold bet nothing, since the many zeros lose it again.
        gains = [*_bets(z, 1.0), *_bets(z, 0.2), math.log(0.5 + 0.5 * z * z)]
        if family.has_heavy_tails:
            gains[2:] = [0.0] * 3
        pairs = zip(self._winnings, gains, strict=True)
        self._winnings = [max(0.0, won + min(gain, _MOST)) for won, gain in pairs]
        is_alarm = max(self._winnings) >= _ALARM or (family.is_conjugate and abs(z) > _WILD)
        if is_alarm:
            self._winnings = [0.0] * len(gains)
        return is_alarm


def _scores(known: _Expectation, bandit: Bandit, rows: Rows, since: int) -> Float[AnyArray, " n"]:
    """Each reward's z, `since` rewards after the draw. None, unless the rewards follow a·θ."""
    model = known.target.model
    fixed = model.fixed
    sites = {"noise_sd": fixed.noise_sd, "prior_scale": fixed.prior_scale, "level": fixed.level}
    sites |= {name: x[0] for name, x in known.samples.items()}
    sites["noise_sd"] = sites.get("arm_noise", sites["noise_sd"])

    def of_a_pull(values: np.ndarray) -> np.ndarray:
        moments = _moments(model.family, values, sites)
        return (moments.slope / moments.sd) ** 2

    gram = known.target.rewards.information(np.asarray(sites["theta"]), of_a_pull)
    if gram is None:
        return np.zeros(0)
    mean, slope, sd = _moments(model.family, rows.means(bandit, sites["theta"]), sites)
    if "arm_noise" in sites:
        sd = sd[rows.arms]
    if (ratios := rows.on(bandit).noise_ratios) is not None:
        sd = sd * ratios

    # The variance of each a·θ under the rewards alone, and the part of it that they all share.
    whitener = model.prior_whitener
    scales = np.full(model.dim, sites["prior_scale"])
    if model.blocks is not None:
        scales *= np.exp(model.blocks @ np.log(sites["block_scale"]))
    if isinstance(gram, Diagonal) and isinstance(whitener, Diagonal) and rows.features is None:
        prior = (whitener.entries[rows.arms] / scales[rows.arms]) ** 2
        own = common = 1 / (gram.entries[rows.arms] + prior)
    else:
        design = rows.design(bandit)
        precision = dense(gram) + dense(whitener.T @ whitener) / np.outer(scales, scales)
        errors = np.linalg.solve(precision, design.T).T
        own = (design * errors).sum(1)
        common = design.mean(0) @ errors.mean(0)
    # The draw and the truth each stray from the posterior's mean. What the rewards since the draw
    # have in common of that error counts once for each of them.
    variance = sd**2 + 2 * slope**2 * (own + (since - 1) * common)
    return (rows.rewards - mean) / np.sqrt(variance + 1e-200)


def _moments(family: Family, values: AnyArray, sites: Mapping[str, AnyArray]) -> Moments:
    if family.part is None:
        return family.moments(np.asarray(values), sites)
    own = {name: sites[name] for name in family.part.names}
    starts = range(0, len(values), _PIECE)
    pieces = [widened(values[at : at + _PIECE], _PIECE, mode="edge") for at in starts]
    found = [computed(_own_moments, family.part, own, piece) for piece in pieces]
    return Moments(*np.concatenate(found, 1)[:, : len(values)])


def _own_moments(part: Part, own: Sample, values: Float[Array, " n"]) -> Float[Array, "3 n"]:
    def mean_at(values: Array) -> Array:
        return mean_of(part.given(own, values), values)

    mean, slope = jax.jvp(mean_at, (values,), (jnp.ones_like(values),))
    sd = jnp.broadcast_to(shapes.spread(part.given(own, values)), values.shape)
    return jnp.stack([mean, slope, sd])


def _bets(z: float, stake: float) -> tuple[float, float]:
    """The log winnings of a bet that z is above 0, and of one that it is below."""
    x = stake * z
    gain = math.copysign(math.log1p(abs(x) + 0.5 * x * x), x)
    price = 0.5 * stake * stake
    return gain - price, -gain - price
