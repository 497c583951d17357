"""What a fit of a log says about its arms and its experts, for the terminal and the page alike."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from ppl_its.evaluation.fits import Worth, chances_of_being_best, offered_in, pieces, table_rows
from ppl_its.inference.values import Values
from ppl_its.io import Log
from ppl_its.model.rewards.family import Family
from ppl_its.posterior import tables
from ppl_its.posterior.preferences import ranks
from ppl_its.posterior.result import Posterior, TaskPosterior
from ppl_its.problem import Decisions
from ppl_its.problem.names import POLICY
from ppl_its.report import words
from ppl_its.report.segments import Segments, sample_of
from ppl_its.report.words import SURE, Unit
from ppl_its.runtime.text import counted, listed, percent, quoted, worded

INTERVAL = 0.9
_WORK = 200_000_000  # draws × decisions × arms
_FIRST = ("noise_sd", "prior_mean", "prior_scale")
# For each verdict on an expert: what one and several such are, and the share that they gain.
_GUIDES = {
    "good": ("is a good guide", "are good guides", "more than half"),
    "fair": ("is a fair guide", "are fair guides", "some, but less than half,"),
    "poor": ("is a poor guide", "are poor guides", "less than a quarter"),
}
_AGREEMENT = {"good": "Close to", "fair": "Partly with", "poor": "Far from"}


@dataclass(frozen=True)
class Findings:
    """With several tasks, `arms` and `coefficients` have rows for each."""

    log: Log
    posterior: Posterior
    arms: pd.DataFrame  # in the bandit's order
    experts: pd.DataFrame
    coefficients: pd.DataFrame | None  # None where θ is simply the arms' values
    parameters: pd.DataFrame  # the inferred numbers that belong to no expert
    segments: Segments | None
    # A single task has neither of these.
    tasks: pd.DataFrame | None  # each one's likeliest best arm and the next, the least sure first
    habits: pd.DataFrame | None

    @classmethod
    def of(cls, log: Log, posterior: Posterior) -> "Findings":
        problem = posterior.problem
        arms = arm_table(log, problem.decisions, posterior)
        tasks = habits = None
        if problem.tasks is not None:
            tasks = _best_by_task(log, arms)
        if problem.tasks is not None and not posterior.target.is_whole:
            habits = cast(TaskPosterior, posterior).habits().drop(POLICY, errors="ignore")
        return cls(
            log,
            posterior,
            arms,
            experts=posterior.experts().drop(POLICY, errors="ignore"),
            coefficients=_coefficient_table(log, posterior),
            parameters=_parameter_table(posterior),
            segments=Segments.of(log, posterior, INTERVAL),
            tasks=tasks,
            habits=habits,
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
        lower = " (lower is better)" if self.family.sign < 0 else ""
        averaged = ", averaged over the logged decisions" if self.contextual else ""
        return self.noun + lower + averaged

    @property
    def ranked(self) -> pd.DataFrame:
        """The contenders by their chance; then the rest by mean, as their chances are noise."""
        arms = self.arms
        if self.tasks is not None:  # Alike in every task, so that they can be compared.
            return arms
        if self.has_preferences:
            places = arms.rank_low + arms.rank_high
            return arms.iloc[np.lexsort((places, -arms.prob_preferred.round(2)))]
        contends = arms.prob_best >= min(0.01, arms.prob_best.max() / 2)
        chances = arms.prob_best.where(contends, 0.0)
        return arms.iloc[np.lexsort((-self.family.sign * arms["mean"], -chances))]

    @property
    def unit(self) -> Unit:
        if self.segments is None or not self.rewarded:
            return Unit(1.0, "", np.nan)
        step = max(self.segments.overall["sd"], self.arms.sd.min())
        return Unit(100.0, "%", step) if self.family.is_rate else Unit(1.0, "", step)

    def experts_in_words(self) -> pd.DataFrame:
        text = words.experts_in_words(self.experts)
        if self.habits is not None:
            habits = words.strongest_habits(self.habits, with_odds=self.coefficients is None)
            text["habit"] = [habits.get(name, "-") for name in text.index]
        return text

    def about_lift(self) -> list[str]:
        if self.segments is None or not self.rewarded:
            return []
        whole = self.segments.overall
        worst = self.segments.shortfalls
        unit = self.unit
        whose = "the experts' choices" if len(self.experts) else "the logged choices"
        lift = "lift" if self.family.sign > 0 else "change"
        least = whole.low if self.family.sign > 0 else -whole.high
        sentences = [
            f"By the model, taking the best arm at each decision would move the "
            f"{self.noun} from {unit(whole.logged)} under {whose} to "
            f"{unit(whole.logged + whole['mean'])}: a {lift} of {unit.gain(whole['mean'])}"
            f"{unit.of_gains} (90% interval {unit.gain(whole.low)} to {unit.gain(whole.high)})."
        ]
        if least <= 0:
            sentences.append("So the log does not show that there is anything to gain.")
        elif len(worst):
            column, level = worst.index[0]
            row = worst.iloc[0]
            sentences.append(
                f"Most is left on the table where {column} is {quoted(level)}: "
                f"{unit.gain(row['mean'])}{unit.of_gains} in each of "
                f"{counted(row.decisions, 'decision')}."
            )
        return sentences

    def about_arms(self) -> str:
        if self.tasks is not None:
            return _about_tasks(self.tasks, contextual=self.contextual)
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
        leaders = f": {_leaders(self.ranked.prob_best)}" if self.tasks is None else ""
        return [
            "Chance preferred and rank (a 90% interval, with 1 first) describe the taste of the "
            "people in this log, each counted once. More choices make them surer.",
            f"Chance best is about what would really pay most{leaders}. "
            "It also allows that these people are mistaken, which only rewards could show, so "
            "more choices do not make it sure.",
        ]

    def about_experts(self) -> list[str]:
        if not len(self.experts):
            return []
        verdicts = words.verdicts(self.experts)
        named = {kind: list(group.index) for kind, group in verdicts.groupby(verdicts)}
        has_answers = self.log.decisions.answers is not None and any(self.log.decisions.answers)
        is_checked = self.rewarded or has_answers
        sentences = _about_guides(named) if is_checked else self._about_agreement(named)
        if "gain_beforehand" in self.experts:
            sentences.append(
                "Each is rated by what they knew beforehand, without what they learned from their "
                "own pulls."
            )
        if "contrary" in named:
            contrary = listed(named["contrary"])
            sentences.append(f"Contrary, so that their choices count against an arm: {contrary}.")
        return sentences

    def _about_agreement(self, named: dict[str, list[str]]) -> list[str]:
        sentences = ["With no rewards in the log, nothing shows whether the experts choose well."]
        if self.experts.gain.isna().all():
            return sentences
        sentences.append(
            "So each is rated against the crowd: a gain of 100% means always taking what the "
            "others prefer, and 0% is like choosing at random."
        )
        for kind, place in _AGREEMENT.items():
            if kind in named:
                sentences.append(f"{place} the crowd: {listed(named[kind])}.")
        return sentences

    def about_fit(self) -> str:
        problem = self.posterior.problem
        chains, draws = self.posterior.theta.shape[:2]
        who = []
        if len(self.experts):
            who.append(counted(len(self.experts), "expert"))
        if POLICY in problem.expert_names:
            who.append("a policy")
        among = counted(len(self.log.arms), "arm")
        if self.tasks is not None:
            among += f" in {counted(len(self.tasks), 'task')}"
        return (
            f"{counted(sum(log.size for log in problem.demos), 'decision')} by "
            f"{' and '.join(who)} among {among}, with "
            f"{counted(problem.rows.size, self.worded('reward'))}. Sampler: "
            f"{self.posterior.sampler}, {counted(chains, 'chain')} of {counted(draws, 'draw')}."
        )


def _about_guides(named: dict[str, list[str]]) -> list[str]:
    sentences = []
    for kind, (one, several, share) in _GUIDES.items():
        if kind in named:
            verdict = one if len(named[kind]) == 1 else several
            sentences.append(
                f"{listed(named[kind])} {verdict}: their choices gain {share} of what the best arm "
                "gains over a random pick."
            )
    if "unclear" in named:
        sentences.append(
            f"The log does not show clearly whether to follow {listed(named['unclear'])}."
        )
    return sentences


def _leaders(chances: pd.Series) -> str:
    top = chances.nlargest(2)
    return ", then ".join(f"{quoted(name)} ({percent(x)})" for name, x in top.items() if x)


def _coefficient_table(log: Log, posterior: Posterior) -> pd.DataFrame | None:
    """Without the periods' levels, which are the last coefficients and may be hundreds."""
    bandit = posterior.problem.bandit
    if bandit.is_independent:
        return None
    periods = log.encoding.coding.periods
    count = bandit.num_plain
    shown = count - len(periods.levels) if periods else count
    table = posterior.coefficients()
    return table[np.arange(len(table)) % count < shown]


def _parameter_table(posterior: Posterior) -> pd.DataFrame:
    draws = posterior.draws
    sites = [site for site in _FIRST if site in draws]
    sites += [site for site, x in draws.items() if x.ndim == 1 and site not in _FIRST]
    values = np.reshape([draws[site] for site in sites], (len(sites), len(posterior.values)))
    names = pd.Index([site.replace("prior_scale", "prior_sd") for site in sites], name="parameter")
    return tables.describe(values.T, INTERVAL).set_axis(names)


def arm_table(log: Log, decisions: Decisions, posterior: Posterior) -> pd.DataFrame:
    """`Posterior.summary()`; where features change, averaged over each task's `decisions`.

    An arm's mean and rank are then taken over the decisions that offered it, and its chances over
    them all.
    """
    problem = posterior.problem
    if problem.bandit.actions is not None:
        return posterior.summary(interval=INTERVAL)
    cells = problem.num_tasks * len(log.arms)
    kept = tables.spread(len(posterior.values), max(400, tables.CELLS // cells))
    draws = posterior.values[kept]
    tastes = None if posterior.likings is None else posterior.likings[kept]
    decisions = decisions.take(table_rows(log))
    offered = offered_in(log)
    parts = []
    for every in pd.Series(decisions.task).groupby(decisions.task).indices.values():
        rows = sample_of(every, log.decisions.counts, max(200, _WORK // (len(kept) * cells)))
        missed = offered[every].any(0) & ~offered[rows].any(0)
        rows = np.append(rows, every[offered[every].argmax(0)[missed]])
        some = decisions.take(rows)
        part = tables.describe(_averaged(Values.means, draws, some, offered[rows]), INTERVAL)
        part["prob_best"] = chances_of_being_best(draws, some).mean(0)
        if tastes is not None:
            part["prob_preferred"] = chances_of_being_best(tastes, some).mean(0)
            scores = _averaged(Values.scores, tastes, some, offered[rows])
            part = part.assign(**ranks(scores, INTERVAL))
        parts.append(part)
    table = pd.concat(parts).set_axis(tables.labelled(problem.tasks, arm=log.arms))
    return table if problem.tasks is None else table[table["mean"].notna()]


def _averaged(worth: Worth, draws: Values, table: Decisions, offered: np.ndarray) -> np.ndarray:
    """(draws, K): each arm's `worth` over the decisions that offered it, or NaN if none did."""
    total = sum((piece * offered[part]).sum(1) for part, piece in pieces(worth, draws, table))
    return total / np.where(offered.any(0), offered.sum(0), np.nan)


def _best_by_task(log: Log, arms: pd.DataFrame) -> pd.DataFrame:
    ranked = arms.reset_index().sort_values("prob_best", ascending=False, kind="stable")
    place = ranked.groupby("task").cumcount()
    first = ranked[place == 0].set_index("task")
    second = ranked[place == 1].set_index("task")
    sizes = pd.Series(log.decisions.counts).groupby(log.decisions.tasks).sum()
    table = first.assign(decisions=sizes, next_arm=second.arm, next_chance=second.prob_best)
    return table.sort_values("prob_best", kind="stable")


def wins_by_arm(tasks: pd.DataFrame) -> pd.DataFrame:
    """In how many `tasks` each arm is the `likeliest` best, and is `surely` so."""
    sure = (tasks.prob_best >= SURE).groupby(tasks.arm)
    table = pd.DataFrame({"likeliest": sure.size(), "surely": sure.sum()})
    return table.sort_values("likeliest", ascending=False, kind="stable")


def _about_tasks(tasks: pd.DataFrame, *, contextual: bool) -> str:
    wins = wins_by_arm(tasks)
    claim = f"the best arm has a chance of {SURE:.0%} or more"
    if contextual:
        claim = f"one arm is best in {SURE:.0%} or more of the decisions"
    return (
        f"In {wins.surely.sum():,} of the {counted(len(tasks), 'task')}, {claim}. The arm that is "
        f"most often the likeliest best is {quoted(wins.index[0])}, in "
        f"{counted(wins.likeliest.iloc[0], 'task')}."
    )
