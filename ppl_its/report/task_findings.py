"""What a fit of several tasks says, for the terminal and the page alike."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ppl_its.evaluation.option_values import chances_of_being_best, task_positions
from ppl_its.evaluation.target_policy import offered_in
from ppl_its.io import Log
from ppl_its.posterior import tables, task_tables
from ppl_its.posterior.task_result import TaskPosterior
from ppl_its.problem.names import POLICY
from ppl_its.report.findings import INTERVAL, Findings, parameter_table
from ppl_its.report.words import COMPETENCE, experts_in_words, percent
from ppl_its.runtime.text import counted, listed

SURE = 0.9
_DRAWS = 400
_STRONG = np.log(1.5)  # A habit is named if it changes the odds by this factor, and is sure.


@dataclass(frozen=True)
class TaskFindings(Findings):
    """`arms` is indexed by task and arm, and `coefficients` by task and feature."""

    posterior: TaskPosterior
    habits: pd.DataFrame
    tasks: pd.DataFrame  # each one's likeliest best arm and the next, with the least sure first

    @classmethod
    def of(cls, log: Log, posterior: TaskPosterior) -> "TaskFindings":  # type: ignore[override]
        bandit = posterior.problem.bandit
        arms = _over_decisions(log, posterior) if bandit.actions is None else posterior.summary()
        ranked = arms.reset_index().sort_values("prob_best", ascending=False, kind="stable")
        place = ranked.groupby("task").cumcount()
        first, second = (ranked[place == at].set_index("task") for at in range(2))
        sizes = pd.Series(log.decisions.counts).groupby(log.decisions.tasks).sum()
        tasks = first.assign(decisions=sizes, next_arm=second.arm, next_chance=second.prob_best)
        return cls(
            log,
            posterior,
            arms,
            posterior.experts().drop(POLICY, errors="ignore"),
            None if bandit.is_independent else posterior.coefficients(),
            parameter_table(posterior),
            None,
            posterior.habits(interval=INTERVAL).drop(POLICY, errors="ignore"),
            tasks.sort_values("prob_best", kind="stable"),
        )

    @property
    def ranked(self) -> pd.DataFrame:
        return self.arms

    def by_arm(self) -> pd.DataFrame:
        """In how many tasks each arm is the likeliest best, and is so with a chance of `SURE`."""
        best = self.tasks.assign(sure=self.tasks.prob_best >= SURE).groupby("arm").sure
        table = best.agg(["size", "sum"]).set_axis(["likeliest best in", "surely best in"], axis=1)
        return table.sort_values("likeliest best in", ascending=False, kind="stable")

    def tasks_in_words(self) -> pd.DataFrame:
        tasks = self.tasks
        columns = {"decisions": tasks.decisions.map("{:,}".format), "best arm": tasks.arm}
        columns |= {"chance best": tasks.prob_best.map(percent), "next": tasks.next_arm.fillna("-")}
        return pd.DataFrame(columns | {"its chance": tasks.next_chance.map(percent)})

    def records_in_words(self) -> pd.DataFrame:
        """The experts, each with the strongest of their habits."""
        text, habits = experts_in_words(self.experts), self.habits
        text.insert(0, "tasks", self.experts.tasks.map("{:,}".format))
        clear = habits[(habits.low * habits.high > 0) & (habits["mean"].abs() > _STRONG)]
        leans = {}
        for (expert, entry), logit in clear["mean"].sort_values(key=abs).items():
            odds = f" (odds × {np.exp(logit):,.{0 if logit > 2.3 else 2}f})" * (
                self.coefficients is None
            )
            leans[expert] = f"{'for' if logit > 0 else 'against'} {entry}{odds}"
        text["habit"] = [leans.get(name, "-") for name in text.index]
        text.loc[self.experts.prob_contrary >= SURE, "guide"] = "contrary"
        return text.drop(columns=[x for x in COMPETENCE[2:] if x in text])

    def about_arms(self) -> str:
        sure, leader = (self.tasks.prob_best >= SURE).sum(), self.by_arm().iloc[:1, 0]
        what = "one arm is best in" if self.contextual else "the best arm has a chance of"
        return (
            f"In {sure:,} of the {counted(len(self.tasks), 'task')}, {what} {SURE:.0%} or more"
            f"{' of the decisions' * self.contextual}. The arm that is most often the likeliest "
            f"best is {listed(leader.index)}, in {counted(leader.iloc[0], 'task')}."
        )

    def about_experts(self) -> list[str]:
        contrary = self.experts.index[self.experts.prob_contrary >= SURE]
        sentence = f"Contrary, so that their choices count against an arm: {listed(contrary)}."
        return super().about_experts() + [sentence] * bool(len(contrary))

    def _sizes(self) -> str:
        return f"{counted(len(self.log.arms), 'arm')} in {counted(len(self.tasks), 'task')}"


def _over_decisions(log: Log, posterior: TaskPosterior) -> pd.DataFrame:
    """Where features change: each arm's chance of being best, averaged over a task's decisions."""
    draws, data = posterior.values[tables.spread(len(posterior.values), _DRAWS)], log.decisions
    tasks, features = task_positions(posterior, data.tasks), log.encoding.features(data.options)
    chances = chances_of_being_best(
        draws, posterior.problem.bandit, features, offered_in(log), tasks
    )
    sums = pd.DataFrame(chances * data.counts[:, None]).groupby(tasks).sum().to_numpy()
    index = task_tables.pairs(task=posterior.tasks, arm=log.arms)
    table = pd.DataFrame({"prob_best": (sums / sums.sum(1, keepdims=True)).ravel()}, index)
    return table[task_tables.task_arms(posterior.problem).ravel()]
