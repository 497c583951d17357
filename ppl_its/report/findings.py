"""What a fit of a log says about its arms and its experts, for the terminal and the page alike."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ppl_its.evaluation.option_values import chances_of_being_best, pieces
from ppl_its.evaluation.target_policy import offered_in
from ppl_its.io import Log
from ppl_its.model.arm_values import Values
from ppl_its.model.rewards.family import Family
from ppl_its.posterior import tables
from ppl_its.posterior.preferences import ranks
from ppl_its.posterior.result import Posterior
from ppl_its.problem.names import POLICY
from ppl_its.report.segments import Segments, sample_of
from ppl_its.report.words import Unit, percent
from ppl_its.runtime.text import counted, listed, quoted, worded

INTERVAL = 0.9
_WORK = 200_000_000
_FIRST = ("noise_sd", "prior_mean", "prior_scale")


@dataclass(frozen=True)
class Findings:
    log: Log
    posterior: Posterior
    arms: pd.DataFrame  # in the bandit's order
    experts: pd.DataFrame
    coefficients: pd.DataFrame | None  # None where θ is simply the arms' values
    parameters: pd.DataFrame  # the inferred numbers that belong to no expert
    segments: Segments | None

    @classmethod
    def of(cls, log: Log, posterior: Posterior) -> "Findings":
        return cls(
            log,
            posterior,
            arm_table(log, posterior),
            posterior.experts().drop(POLICY, errors="ignore"),
            None if posterior.problem.bandit.is_independent else posterior.coefficients(),
            parameter_table(posterior),
            Segments.of(log, posterior, INTERVAL),
        )

    @property
    def contextual(self) -> bool:
        return self.posterior.problem.bandit.actions is None

    @property
    def rewarded(self) -> bool:
        return bool(len(self.posterior.problem.rows.arms))

    @property
    def has_preferences(self) -> bool:
        return "prob_preferred" in self.arms

    @property
    def family(self) -> Family:
        return self.posterior.problem.bandit.family

    def worded(self, sentence: str) -> str:
        return worded(sentence, self.family.sign < 0)

    @property
    def noun(self) -> str:
        """What the arms' `mean` is the mean of."""
        return self.worded(self.family.noun) if self.rewarded else "value"

    @property
    def quantity(self) -> str:
        lower = " (lower is better)" * (self.family.sign < 0)
        return self.noun + lower + ", averaged over the logged decisions" * self.contextual

    @property
    def ranked(self) -> pd.DataFrame:
        """The contenders by their chance; then the rest by mean, as their chances are noise."""
        if self.has_preferences:
            places = self.arms.rank_low + self.arms.rank_high
            return self.arms.iloc[np.lexsort((places, -self.arms.prob_preferred.round(2)))]
        chance = self.arms.prob_best
        contends = chance >= min(0.01, chance.max() / 2)
        return self.arms.iloc[
            np.lexsort((-self.family.sign * self.arms["mean"], -chance * contends))
        ]

    @property
    def unit(self) -> Unit:
        if self.segments is None or not self.rewarded:
            return Unit(1.0, "", np.nan)
        step = max(self.segments.overall["sd"], self.arms.sd.min())
        return Unit(100.0, "%", step) if self.family.is_rate else Unit(1.0, "", step)

    def about_lift(self) -> list[str]:
        if self.segments is None or not self.rewarded:
            return []
        whole, unit, worst = self.segments.overall, self.unit, self.segments.shortfalls
        whose = "the experts' choices" if len(self.experts) else "the logged choices"
        lift, least = ("lift", whole.low) if self.family.sign > 0 else ("change", -whole.high)
        sentences = [
            f"By the model, taking the best arm at each decision would move the "
            f"{self.noun} from {unit(whole.logged)} under {whose} to "
            f"{unit(whole.logged + whole['mean'])}: a {lift} of {unit.gain(whole['mean'])}"
            f"{unit.of_gains} (90% interval {unit.gain(whole.low)} to {unit.gain(whole.high)})."
        ]
        if least <= 0:
            sentences.append("So the log does not show that there is anything to gain.")
        elif len(worst):
            (column, level), row = worst.index[0], worst.iloc[0]
            sentences.append(
                f"Most is left on the table where {column} is {quoted(level)}: "
                f"{unit.gain(row['mean'])}{unit.of_gains} in each of "
                f"{counted(row.decisions, 'decision')}."
            )
        return sentences

    def about_arms(self) -> str:
        if self.has_preferences:
            lead = "The arm that these people most likely prefer is"
            if self.contextual:
                lead = "The arm that these people prefer depends on the decision. Most often it is"
            return f"{lead} {_leaders(self.ranked.prob_preferred)}."
        if self.contextual:
            lead = "The best arm depends on the decision. Most often it is"
        else:
            lead = "The arm most likely to be the best is"
        return f"{lead} {_leaders(self.ranked.prob_best)}."

    def about_preferences(self) -> list[str]:
        if not self.has_preferences:
            return []
        return [
            "Chance preferred and rank (a 90% interval, with 1 first) describe the taste of the "
            "people in this log, each counted once. More choices make them surer.",
            f"Chance best is about what would really pay most: {_leaders(self.ranked.prob_best)}. "
            "It also allows that these people are mistaken, which only rewards could show, so "
            "more choices do not make it sure.",
        ]

    def about_experts(self) -> list[str]:
        if not len(self.experts):
            return []
        if not self.rewarded:
            return self._about_agreement()
        guide = self.experts.guide
        words = {
            "good": ("a good guide", "good guides", "more than half"),
            "fair": ("a fair guide", "fair guides", "some, but less than half,"),
            "poor": ("a poor guide", "poor guides", "less than a quarter"),
        }
        sentences = [
            f"{listed(names)} {f'is {one}' if len(names) == 1 else f'are {many}'}: their choices "
            f"gain {share} of what the best arm gains over a random pick."
            for kind, (one, many, share) in words.items()
            if len(names := guide.index[guide == kind])
        ]
        if len(names := guide.index[guide == "unclear"]):
            sentences.append(f"The log does not show clearly whether to follow {listed(names)}.")
        return sentences

    def _about_agreement(self) -> list[str]:
        sentences = ["With no rewards in the log, nothing shows whether the experts choose well."]
        if self.experts.gain.isna().all():
            return sentences
        sentences.append(
            "So each is rated against the crowd: a gain of 100% means always taking what the "
            "others prefer, and 0% is like choosing at random."
        )
        words = {"good": "Close to", "fair": "Partly with", "poor": "Far from"}
        return sentences + [
            f"{words[kind]} the crowd: {listed(names)}."
            for kind in words
            if len(names := self.experts.index[self.experts.guide == kind])
        ]

    def about_fit(self) -> str:
        problem, (chains, draws) = self.posterior.problem, self.posterior.theta.shape[:2]
        who = [counted(len(self.experts), "expert")] * bool(len(self.experts))
        who += ["a policy"] * (POLICY in problem.expert_names)
        return (
            f"{counted(sum(log.size for log in problem.demos), 'decision')} by "
            f"{' and '.join(who)} among {self._sizes()}, with "
            f"{counted(problem.rows.size, self.worded('reward'))}. Sampler: "
            f"{self.posterior.sampler}, {counted(chains, 'chain')} of {counted(draws, 'draw')}."
        )

    def _sizes(self) -> str:
        return counted(len(self.arms), "arm")


def parameter_table(posterior: Posterior) -> pd.DataFrame:
    """The inferred numbers that belong to no expert."""
    own = [k for k, x in posterior.draws.items() if x.ndim == 1 and k not in _FIRST]
    shared = {k: posterior.draws[k] for k in (*_FIRST, *own) if k in posterior.draws}
    values = np.reshape(list(shared.values()), (-1, len(posterior.values)))
    names = pd.Index([k.replace("prior_scale", "prior_sd") for k in shared], name="parameter")
    return tables.describe(values.T, INTERVAL).set_axis(names)


def _leaders(chances: pd.Series) -> str:
    top = chances.nlargest(2)
    return ", then ".join(f"{listed([name])} ({percent(x)})" for name, x in top.items() if x)


def arm_table(log: Log, posterior: Posterior) -> pd.DataFrame:
    """`Posterior.summary()`; where features change, averaged over the log's decisions.

    An arm's mean and rank are then taken over the decisions that offered it, and its chances over
    them all.
    """
    bandit, draws = posterior.problem.bandit, posterior.values
    if bandit.actions is not None:
        return posterior.summary(interval=INTERVAL)
    offered, most = offered_in(log), max(200, _WORK // (len(draws) * len(log.arms)))
    rows = sample_of(log, np.arange(len(log)), most)
    rows = np.append(rows, offered.argmax(0)[~offered[rows].any(0)])  # No arm may be missed.
    features, offered = log.encoding.features(log.decisions.options.take(rows)), offered[rows]

    def averaged(draws: Values) -> tuple[np.ndarray, np.ndarray]:
        parts = pieces(draws, bandit, features, draws.means)
        total = sum((means * offered[at]).sum(1) for at, means in parts)
        chances = chances_of_being_best(draws, bandit, features, offered).mean(0)
        return total / np.where(offered.any(0), offered.sum(0), np.nan), chances

    values, chances = averaged(draws)
    table = tables.describe(values, INTERVAL).assign(prob_best=chances)
    if (crowd := posterior.crowd) is not None:
        values, chances = averaged(crowd.values())
        table = table.assign(prob_preferred=chances, **ranks(values, INTERVAL))
    return table.set_axis(pd.Index(bandit.names, name="arm"))
