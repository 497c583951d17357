"""The cold start: priors in the units of an agent's own rewards, where its log showed none.

A log's default priors are set by its rewards. Where it has none that vary, the agent sets them by
all the rewards that it has counted, and so in whatever order those came. The level, the spread and
the noise stay inferred. The choices keep their weight, since β and λ are relative to the spread.

The sampler needs priors of about the right size, which no one vague prior is for both 0.001 and a
million. Each new prior means building the target again. So the units are rounded.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from ppl_its.agent.arms import Arms, encoding_of
from ppl_its.io.coding import LEVEL_VARIANCE
from ppl_its.io.defaults import UNSEEN_SPREAD
from ppl_its.io.encoding import Encoding, LogBandit
from ppl_its.model.rewards.family import Family
from ppl_its.problem import Bandit, Demos, Expert, History, Problem, Rows, checks

# Beside `Bandit`'s keywords, two more things can have been guessed.
RECORD = "record"  # the scale of all that other tasks have shown
INTERCEPT = "intercept"  # that θ needs none, so the log's features lack the agent's first

# Narrower than a log's. If any arm might be far noisier than the rest, all would need more trials.
_NOISE_SPREADS = (0.1, 0.25)
_ENOUGH = 32  # rewards, to know their units
_MOST_FOR_A_RATE = 1000


class Tally(NamedTuple):
    """Of each arm's rewards. They all count in full, however old."""

    counts: Float[np.ndarray, " K"]
    means: Float[np.ndarray, " K"]
    squares: Float[np.ndarray, " K"]  # about the mean, which loses no digits far from 0

    @classmethod
    def empty(cls, num_arms: int) -> "Tally":
        return cls(*np.zeros((3, num_arms)))

    def add(self, rows: Rows) -> "Tally":
        def total(each: np.ndarray | float) -> Float[np.ndarray, " K"]:
            return np.bincount(rows.arms, weights * each, len(self.counts))

        weights = np.ones(len(rows.arms)) if rows.weights is None else np.asarray(rows.weights)
        counts = self.counts + total(1.0)
        shift = total(rows.rewards - self.means[rows.arms]) / counts.clip(1)
        means = self.means + shift
        squares = self.squares + self.counts * shift**2
        return Tally(counts, means, squares + total((rows.rewards - means[rows.arms]) ** 2))

    @property
    def centre(self) -> float:
        """Here and in `sd` the arms count alike, although an agent mostly plays one."""
        return float(self.means[self.counts > 0].mean())

    @property
    def sd(self) -> float:
        """0 if the rewards never vary."""
        means = self.means[self.counts > 0]
        within = self.squares.sum() / max(self.counts.sum() - len(means), 1)
        between = ((means - self.centre) ** 2).sum() / max(len(means) - 1, 1)
        sd = math.sqrt(within + between)
        return sd if sd > 1e-13 * abs(self.centre) else 0.0

    @property
    def shows_units(self) -> bool:
        return self.counts.sum() >= _ENOUGH and self.sd > 0


class Units(NamedTuple):
    """On the scale of a·θ. The defaults serve until the first reward."""

    centre: float = 0.0
    spread: float = 1.0
    noise: float = 1.0

    @classmethod
    def of(cls, tally: Tally | None, family: Family) -> "Units":
        if tally is None or not tally.counts.any():
            return cls()
        if not family.has_noise:  # Its link has no units, and only the level is unknown.
            count = min(int(tally.counts.sum()), _MOST_FOR_A_RATE)
            return cls(centre=round(family.defaults(np.full(count, tally.centre)).centre))
        noise = math.exp(round(math.log(tally.sd or abs(tally.centre) or 1.0)))
        spread = noise * (UNSEEN_SPREAD if np.count_nonzero(tally.counts) == 1 else 1)
        # The steps are irrational, so that no round reward lies where its last digit would decide.
        step = spread / math.sqrt(2)
        return cls(step * round(tally.centre / step), spread, noise)


def levelled(bandit: Bandit, demos: Demos, history: History | None) -> Problem | None:
    """With an intercept, if the log's θ lacks one and no expert has been described in that θ."""
    if not isinstance(bandit, LogBandit) or bandit.levelled is None:
        return None
    problem = Problem.of(bandit, demos, history)
    shapes = [x.belief_cov for x in problem.experts if x.belief_cov is not None]
    if any(x.lean is not None for x in problem.experts) or any(np.asarray(x).ndim for x in shapes):
        return None

    def coded(log: Any) -> Any:
        return log and replace(log, features=with_ones(log.features, bandit.dim + 1))

    return Problem.of(bandit.levelled, list(map(coded, problem.demos)), coded(problem.history))


def with_ones(features: Any, dim: int) -> Any:
    """Features in the log's own coding, for `dim` plain ones that begin with the intercept."""
    if isinstance(features, list) and features:
        if not np.isscalar(features[0]):
            return [with_ones(each, dim) for each in features]
        return [1.0, *features] if len(features) == dim - 1 else features
    if isinstance(features, np.ndarray) and features.shape[-1:] == (dim - 1,):
        return np.insert(features, 0, 1.0, axis=-1)
    return features


def guessed_in(bandit: Bandit) -> frozenset[str]:
    return bandit.guessed if isinstance(bandit, LogBandit) else frozenset()


def opening(bandit: Bandit) -> Bandit:
    """With a prior in place of each guess, for rewards near 0 with an sd near 1."""
    guessed = guessed_in(bandit)
    changes: dict[str, Any] = {}
    if "noise_sd" in guessed:
        # Its density falls fast towards 0, where rewards that tie would drive the noise. A
        # heavier tail above would have the agent go back to arms that are plainly poor.
        changes["noise_sd"] = dist.InverseGamma(2.0, 2 / 3)
    if {"noise_sd", "noise_spread"} <= guessed:
        changes["noise_spread"] = dist.LogUniform(*_NOISE_SPREADS)
        changes["missed_rewards"] = None
    if "prior_scale" in guessed:
        scale = bandit.prior_scale if RECORD in guessed else 1.0
        changes["prior_scale"] = dist.LogNormal(math.log(scale), 0.7)
    if "prior_mean" in guessed and bandit.is_independent and RECORD not in guessed:
        changes["prior_mean"] = dist.Normal(0.0, 1.0)
    elif "prior_mean" in guessed:
        level = _level(bandit, encoding_of(bandit))
        changes["prior_mean"] = bandit.prior_mean if RECORD in guessed else 0.0
        if bandit.prior_cov[0, 0] < LEVEL_VARIANCE:  # A log with a reward has that already.
            changes["prior_cov"] = bandit.prior_cov + LEVEL_VARIANCE * np.outer(level, level)
    return bandit.replace(**changes) if changes else bandit


def in_units(problem: Problem, arms: Arms, guessed: frozenset[str], units: Units) -> Problem:
    """For a problem whose bandit came from `opening`."""
    bandit = problem.bandit
    changes: dict[str, Any] = {}
    if "noise_sd" in guessed:
        changes["noise_sd"] = _times(bandit.noise_sd, units.noise)
    if "prior_scale" in guessed:
        changes["prior_scale"] = _times(bandit.prior_scale, units.spread)
    if "prior_mean" in guessed and checks.is_prior(bandit.prior_mean):
        changes["prior_mean"] = dist.Normal(units.centre, units.spread)
    elif "prior_mean" in guessed:
        level = _level(bandit, arms.encoding)
        changes["prior_mean"] = units.spread * bandit.prior_mean + units.centre * level
    demos = problem.demos
    if RECORD in guessed:
        demos = tuple(replace(x, expert=_carried(x.expert, units.spread)) for x in demos)
    return replace(problem, bandit=bandit.replace(**changes), demos=demos)


def _level(bandit: Bandit, encoding: Encoding | None) -> Float[np.ndarray, " d"]:
    """The change of θ that adds 1 to every option's value."""
    return 1.0 * (np.arange(bandit.dim) < (encoding.coding.levels if encoding else bandit.dim))


def _carried(expert: Expert, spread: float) -> Expert:
    """Of what `carry_over` gives, only β and the lean have units."""
    lean = None if expert.lean is None else spread * np.asarray(expert.lean)
    return replace(expert, beta=_times(expert.beta, 1 / spread), lean=lean)


def _times(setting: Any, factor: float) -> Any:
    """One of our own priors, for a quantity that is so many times as large."""
    if isinstance(setting, dist.LogNormal):
        return dist.LogNormal(setting.loc + math.log(factor), setting.scale)
    if isinstance(setting, dist.Normal):
        return dist.Normal(setting.loc * factor, setting.scale * factor)
    if isinstance(setting, dist.InverseGamma):
        return dist.InverseGamma(setting.concentration, setting.rate * factor)
    return setting
