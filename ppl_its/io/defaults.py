"""The default model for a log, whose answer does not depend on the log's units."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jaxtyping import Float

from ppl_its.errors import InputError
from ppl_its.io.arm_noise import (
    NOISE_SPREADS,
    TASK_SPREADS,
    ArmNoise,
    arm_noise,
    can_tell_noises,
    task_units,
)
from ppl_its.io.bends import bends_of
from ppl_its.io.encoding import Encoding
from ppl_its.io.layouts import LoggedChoices
from ppl_its.model.rewards import family_of
from ppl_its.model.rewards.family import Defaults
from ppl_its.problem import Rows, checks
from ppl_its.problem.logs import written_out
from ppl_its.runtime.text import counted, quoted

# The rewards of one arm show only the noise, and the arms may differ by this many times as much.
# With more arms their sd is a better guide, and the factor falls towards 1.
UNSEEN_SPREAD = 20.0
_MOST_REWARDS = 1_000_000  # of those in counted rows, to set the priors by
_FEW_ARMS, _MOST_GAP = 2, 20
_MOST_NOISE = 1000.0  # in sds of the rewards: room for an agent's later ones
_UNEXPLAINED = 0.2  # in sds of the rewards
_LEAST_DRIFT = 0.02  # the least sd of the periods' levels, over the arms' typical one


@dataclass
class DefaultModel:
    """`Bandit`'s `keywords` for the prior and the noise, and the same in `words`."""

    encoding: Encoding  # It gains the bends.
    data: LoggedChoices
    reward: str
    curves: bool | None = None
    # What the user knows.
    noise_sd: float | None = None
    prior_mean: float | None = None
    prior_sd: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        if self.curves not in (None, True, False):
            raise InputError(f"`curves` must be True or False, not {self.curves!r}")
        self.curves = self.prior_sd is None if self.curves is None else self.curves
        self.coding = self.encoding.coding
        self.noise_sd = _positive(self.noise_sd, "`noise_sd`")
        self.prior_sd = _positive(self.prior_sd, "`prior_sd`")
        if self.prior_mean is not None:
            self.prior_mean = checks.number(self.prior_mean, "`prior_mean`")
        self.family = family_of(self.reward)
        if self.noise_sd is not None and not self.family.has_noise:
            raise InputError(
                f"the rewards are {str(self.family).removesuffix(' rewards')}, which have no noise "
                "sd; leave out `noise_sd`, or use `reward='gaussian'`"
            )
        self.paid = self.data.take(np.flatnonzero(~np.isnan(self.data.rewards)))
        self.sample = written_out(self.paid.counts, _MOST_REWARDS)
        self.seen = self.paid.rewards[self.sample]
        self.is_one_task = self.data.tasks is None or len(set(self.data.tasks)) == 1
        self.keywords: dict[str, Any] = {"reward": self.reward}
        self.words = [self.family.about] if len(self.seen) or not self.family.is_conjugate else []

        self.guessed = self._guessed()
        self.units = self._task_units()
        typical = self._typical() if len(self.seen) else self._without_rewards()
        arms = self._widened(typical)
        about_bends: list[str] = []
        if self.curves:
            self.encoding = replace(
                self.encoding, bends=bends_of(self.coding, self.data, about_bends)
            )
        floor = self._noise_floor(typical.scale)
        if "noise_sd" in self.guessed and self._tells_noises():
            self.guessed |= {"noise_spread"}
        noise = self._arm_noise(floor, typical.scale)
        self._set_prior(arms, self._variances(noise), self._drift(typical.scale))
        self.words += about_bends
        if not self.is_one_task:
            self._describe_tasks()
        if self.family.has_noise:
            self._set_noise(typical.scale, floor, noise)

    def _guessed(self) -> frozenset[str]:
        """The keywords whose defaults are arbitrary, since no reward shows their units."""
        has_noise = self.family.has_noise
        shows_units = len(self.seen) and (np.ptp(self.seen) > 0 or not has_noise)
        if shows_units or not self.coding.levels:
            return frozenset()
        is_open = {
            "prior_mean": self.prior_mean is None,
            "prior_scale": self.prior_sd is None and (len(self.seen) or not self.beta),
            "noise_sd": self.noise_sd is None and has_noise,
        }
        return frozenset(name for name in is_open if is_open[name])

    def _task_units(self) -> Float[np.ndarray, " n"] | None:
        """For each reward. None unless the tasks' scales are to be inferred."""
        is_open = self.noise_sd is None and self.prior_sd is None and self.family.has_noise
        if self.is_one_task or self.paid.tasks is None or not (is_open and len(self.seen)):
            return None
        return task_units(self.paid.rewards, pd.factorize(self.paid.tasks)[0])

    def _typical(self) -> Defaults:
        typical = self.family.defaults(self.seen)
        if self.units is not None:  # The priors are those of a task of the usual scale.
            units = self.units[self.sample]
            centre = float(np.average(self.seen, weights=units**-2))
            typical = self.family.defaults((self.seen - centre) / units)
            typical = typical._replace(centre=centre + typical.centre)
        if typical.scale > 0:
            return typical
        scale = self.prior_sd or self.noise_sd or abs(typical.centre) or 1.0
        self.words.append(f"The rewards never vary, so {scale:.4g} stands in for their sd.")
        return Defaults(typical.centre, 2 * scale, scale)

    def _without_rewards(self) -> Defaults:
        self.prior_mean = self.prior_mean or 0.0
        if self.beta:  # Clearly preferred options lie a few units of 1/β apart.
            self.words.append("No reward is recorded, so the given beta sets the values' scale.")
            scale = 3 / abs(checks.number(self.beta, "`beta`"))
        else:
            self.words.append(
                "No reward is recorded, so the values are on an arbitrary scale: "
                "only their order and the ratios of their differences come from the data."
            )
            scale = self.prior_sd = self.prior_sd or 1.0
        return Defaults(self.prior_mean, scale, scale)

    def _widened(self, typical: Defaults) -> Defaults:
        """Where some arms have no rewards, those of the others understate how far arms differ."""
        tried = len(np.unique(self.paid.chosen))
        is_partial = 0 < tried < max(2, len(self.coding.arms))
        if not (is_partial and self.coding.constants and self.prior_sd is None):
            return typical
        if tried <= _FEW_ARMS:
            self.words.append(
                f"With rewards for only {counted(tried, 'arm')}, the log cannot show how far arms "
                "differ, so the interval of an arm without rewards rests on a wide guess."
            )
        # Other families' priors are not taken from the rewards' sd.
        doubt = 1 + (UNSEEN_SPREAD - 1) / tried**2 if self.family.has_noise else 1
        return Defaults(typical.centre, doubt * typical.width, doubt * typical.scale)

    def _noise_floor(self, scale: float) -> float:
        """The sd of the rewards' rounding, where they tie, which would drive the noise sd to 0."""
        values, counts = np.unique(self.seen, return_counts=True)
        if len(values) == 1:
            return scale / 2
        # The two rewards that stand for an average are no ties, unless they are one.
        has_spread = self.data.schema.has_averages and len(values) > len(set(self.paid.rows))
        is_exact = self._repeats_agree()
        if has_spread or not (is_exact or 0 < len(values) <= 0.75 * len(self.seen)):
            return 0.0
        steps = np.diff(values)[(counts[1:] > 1) | (counts[:-1] > 1)]
        # Where arms share remainders, the noise must also stand for what that leaves unexplained.
        least = _UNEXPLAINED if is_exact and self.encoding.bends.shares_remainders else 1e-4
        return float(np.clip(steps.min() / math.sqrt(12), least * scale, scale / 4))

    def _repeats_agree(self) -> bool:
        """Whether arms were tried again, and always paid the same, as from a table of results."""
        by_arm = pd.Series(self.seen).groupby(self.paid.chosen[self.sample])
        return len(self.seen) - by_arm.ngroups >= 2 and bool((by_arm.nunique() == 1).all())

    def _tells_noises(self) -> bool:
        is_open = self.family.is_conjugate and self.noise_sd is None
        return is_open and can_tell_noises(self.encoding, is_one_task=self.is_one_task)

    def _arm_noise(self, floor: float, scale: float) -> ArmNoise | None:
        """None where all arms are to have one noise."""
        paid = self.paid
        if not (len(self.seen) and self._tells_noises()):
            return None
        features = None
        if self.coding.is_contextual or self.coding.periods:
            features = self.coding.encode(paid.options)[range(len(paid.chosen)), paid.chosen]
        tasks = None if paid.tasks is None else pd.factorize(paid.tasks)[0]
        rewards = paid.rewards if self.units is None else paid.rewards / self.units
        rows = Rows(paid.chosen, rewards, features, 1.0 * paid.counts, tasks=tasks)
        return arm_noise(rows, len(self.coding.arms), floor, scale)

    def _variances(self, noise: ArmNoise | None) -> Float[np.ndarray, " K"] | float:
        """Factors on the prior, for a noisy arm, and for one that nobody chose.

        The experts may shun that one, or it may be new to them. The choices alone would make it
        surely bad. Pooled over tasks, they say little of its being new.
        """
        if self.prior_sd is not None or not len(self.seen):
            return 1.0
        variances = noise.prior_variances if noise else 1.0
        has_columns = self.coding.features or self.coding.context
        if has_columns or self.data.options.available is not None or not self.is_one_task:
            return variances
        choices = np.bincount(self.data.chosen, self.data.counts, len(self.coding.arms))
        others = choices[choices > 0]
        unchosen = 1 + min(others.min() - 1, _MOST_GAP) * (1 - 1 / len(others))
        return variances * np.where(choices > 0, 1.0, unchosen)

    def _drift(self, scale: float) -> float:
        """The sd of the periods' levels, as their own rewards show it."""
        if not self.coding.periods or self.paid.options.periods is None:
            return 0.0
        by_period = pd.Series(self.seen).groupby(self.paid.options.periods[self.sample])
        levels = by_period.transform(lambda x: self.family.defaults(x.to_numpy()).centre)
        return max(float(levels.std(ddof=0)), _LEAST_DRIFT * scale)

    def _set_prior(self, arms: Defaults, variances: np.ndarray | float, drift: float) -> None:
        coding = self.coding
        is_known = self.prior_mean is not None
        centre = arms.centre if self.prior_mean is None else self.prior_mean
        if coding.is_independent:
            mean = centre if is_known else dist.Normal(centre, arms.width)
            self.keywords |= {"prior_mean": mean, "prior_cov": variances}
            level = f"inferred, from a prior of {centre:.4g} ± {arms.width:.4g}"
        else:
            # One inferred mean for every entry of θ would tie the coefficients to the level.
            periods = (drift / (self.prior_sd or arms.scale)) ** 2
            self.keywords |= self.encoding.prior(centre, variances, periods, known=is_known)
            level = f"inferred, from a wide prior around {centre:.4g}"
            self._describe_terms(drift)
        if not coding.levels:
            level = "0, since choices alone cannot tell it"
        elif is_known:
            level = f"{centre:.4g} a priori"
        self.words.append(f"The mean of the arms' values is {level} (`prior_mean`).")
        self.keywords["prior_scale"] = self.prior_sd or dist.LogNormal(math.log(arms.scale), 1.0)
        spread = _said(self.prior_sd, arms.scale)
        self.words.append(f"The sd of the arms' values is {spread} (`prior_sd`).")

    def _describe_terms(self, drift: float) -> None:
        coding = self.coding
        terms = {
            "a constant of its own": coding.constants,
            "an intercept": coding.intercept,
            "its centred features times shared coefficients": coding.features,
            "the centred context times coefficients of its own": coding.context,
        }
        if coding.features or coding.context:
            self.words.append(
                f"An arm's value is {' plus '.join(filter(terms.get, terms))}. Each coefficient's "
                "prior is scaled to its column, so units do not matter."
                + (" A context may also move all arms alike." if coding.context else "")
            )
        if coding.periods:
            self.words.append(
                f"Each of the {len(coding.periods.levels):,} periods under "
                f"{quoted(coding.periods.name)} has a level that all arms share, with a prior sd "
                f"around {drift:.2g}. An arm's value is for an average period (`period_column`)."
            )

    def _describe_tasks(self) -> None:
        sentence = "Each task has its own values. What the tasks have in common is inferred"
        if checks.is_prior(self.keywords["prior_mean"]):
            sentence += ", and so is each one's level"
        if self.units is not None:
            self.keywords["task_spread"] = dist.LogUniform(*TASK_SPREADS)
            sentence += ". So is each one's scale, which multiplies its noise and its values' gaps"
        if self.data.options.available is None:
            sentence += ". Every arm is taken to be on offer in every task (`available_column`)"
        self.words.append(f"{sentence}.")

    def _set_noise(self, scale: float, floor: float, noise: ArmNoise | None) -> None:
        if self.noise_sd or not len(self.seen):
            self.keywords["noise_sd"] = self.noise_sd or scale
            said = _said(self.noise_sd, scale)
        elif floor:
            self.keywords["noise_sd"] = dist.LogUniform(floor, _MOST_NOISE * scale)
            said = f"inferred, and at least {floor:.4g} since rewards tie"
        else:
            self.keywords["noise_sd"] = dist.LogNormal(math.log(scale / 2), 1.5)
            said = _said(None, scale / 2)
        if noise:
            self.keywords["noise_spread"] = dist.LogUniform(*NOISE_SPREADS)
            self.keywords["missed_rewards"] = noise.missed
            said = (
                "each arm's own, with room for rare rewards that the log has missed. How far the "
                f"arms differ in it is inferred, and their usual noise sd is {said}"
            )
        elif not self.noise_sd:
            said = f"the same for all arms and {said}"
        if len(self.seen):
            self.words.append(f"The rewards' noise sd is {said} (`noise_sd`).")


def _said(fixed: float | None, median: float) -> str:
    return f"fixed at {fixed:.4g}" if fixed else f"inferred, from a prior around {median:.4g}"


def _positive(value: float | None, name: str) -> float | None:
    return None if value is None else checks.positive_or_prior(checks.number(value, name), name)
