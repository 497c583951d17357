"""The result of a fit to several tasks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.inference.fast.task_evidence import TaskEvidence
from ppl_its.model.arm_values import Values
from ppl_its.posterior import tables, task_tables
from ppl_its.posterior.carrying import CarryOver
from ppl_its.posterior.result import Posterior
from ppl_its.problem import Bandit, Expert
from ppl_its.problem.bandit import theta_labels
from ppl_its.problem.names import task_name
from ppl_its.problem.options import decision
from ppl_its.problem.tasks import Tasks

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class TaskPosterior(Posterior):
    """Draws for several tasks. `theta` is (chain, draw, task, d), and tables are by task.

    A method that takes `task=` answers for that one, in the shapes that a fit of one task has.
    """

    target: TaskEvidence  # type: ignore[assignment]

    @property
    def tasks(self) -> tuple[Any, ...]:
        """The names of the tasks, in the order of their axis in `theta`."""
        return self._tasks.names

    @property
    def mode(self) -> np.ndarray:  # type: ignore[override]
        raise InputError("a hierarchy over tasks has no useful mode; see summary() for its means")

    def predict(
        self, features: Any = None, *, available: Any = None, task: Any = None
    ) -> np.ndarray:
        """(T, K): in each task, each option's chance of being the best of those `available`.

        By default those are the arms that the task ever had on offer.
        """
        if features is not None and np.ndim(features) == 3:
            if task is None:
                raise InputError("name the task of these decisions with task=")
            return self._of_one(task).predict(features, available=available)
        options, offered = self._offers(features, available)
        at = slice(None) if task is None else [self._position(task)]
        draws = replace(self.values, theta=self.values.theta[:, at])
        chances = task_tables.chances_of_best(draws, options, offered[at])
        return chances if task is None else chances[0]

    def summary(
        self,
        features: Any = None,
        *,
        available: Any = None,
        interval: float = 0.9,
        task: Any = None,
    ) -> pd.DataFrame:
        """A row for each task and arm, as for one task. `prob_best` adds up to 1 within a task."""
        if self.problem.bandit.actions is None and features is None:
            return self.coefficients(interval=interval, task=task)
        options, offered = self._offers(features, available)
        if task is None:
            return task_tables.arm_table(self.problem, self.values, options, offered, interval)
        own = offered[self._position(task)]
        return tables.arm_table(
            self.problem.bandit, self._of_one(task).values, options, own, interval
        )

    def coefficients(self, *, interval: float = 0.9, task: Any = None) -> pd.DataFrame:
        """A row for each task and entry of θ: `mean`, `sd`, `low` and `high`."""
        if task is not None:
            return self._of_one(task).coefficients(interval=interval)
        index = task_tables.pairs(task=self.tasks, feature=theta_labels(self.problem.bandit))
        return tables.describe(self.draws["theta"].reshape(-1, len(index)), interval).set_axis(
            index
        )

    def experts(self, *, interval: float = 0.9) -> pd.DataFrame:
        """As for one task, with each expert's number of `tasks`, `habit` and `prob_contrary`.

        `gain` and `prob_picks_best` describe the choices that they made.
        """
        return task_tables.record_table(self.problem, self.draws, self.values, interval)

    def habits(self, *, interval: float = 0.9) -> pd.DataFrame:
        """A row for each expert and arm or feature: what their habit adds to its logit.

        That is the log of the factor on the odds of taking an arm, against their average arm. It is
        an average over their errors, which blur a habit as they do everything else.
        """
        model, bandit, flat = self.target.model, self.problem.bandit, self.draws
        slopes = model.family.sign * task_tables.slopes(model, flat)
        logits, entry = slopes[..., None] * task_tables.leans(model, flat), "feature"
        if bandit.is_independent:
            logits, entry = logits - logits.mean(2, keepdims=True), "arm"
        index = task_tables.pairs(expert=self.problem.expert_names, **{entry: theta_labels(bandit)})
        return tables.describe(logits.reshape(len(logits), -1), interval).set_axis(index)

    def carry_over(self) -> tuple[Bandit, dict[Any, Expert]]:
        """The prior for one new task, and an `Expert` for each name. That of None is a newcomer."""
        carried = CarryOver(self.problem, self.target, self.draws)
        return carried.bandit(), carried.experts() | {None: carried.newcomer(self.seed)}

    def log_predictive(self, log: Any, *, expert: Any = None) -> pd.DataFrame:
        raise InputError("log_predictive serves one task; carry_over() to it, and fit that")

    def __repr__(self) -> str:
        return super().__repr__().replace("d=", f"{len(self.tasks):,} tasks, d=")

    def to_tree(self, pointwise: bool | None = None) -> "xr.DataTree":
        from ppl_its.posterior import export, task_export  # They import xarray, which is slow.

        attrs = export.attributes(self.problem, self.sampler, self.diagnostics, self.seed)
        arrays = self.samples, self.stats
        return task_export.to_tree(self.problem, self.target, *arrays, attrs, self.seed, pointwise)

    @property
    def _tasks(self) -> Tasks:
        assert self.problem.tasks is not None
        return self.problem.tasks

    @cached_property
    def values(self) -> Values:
        return Values.of(self.target.model.family, self.draws)

    def _position(self, task: Any) -> int:
        is_known = not isinstance(task, list | tuple) and task in self.tasks
        return int(self._tasks.positions([task if is_known else task_name(task)])[0])

    def _of_one(self, task: Any) -> Posterior:
        """Enough of a posterior to describe one task's θ."""
        samples = self.samples | {"theta": self.theta[:, :, self._position(task)]}
        fields: Any = {name: getattr(self, name) for name in self.__match_args__}
        return Posterior(**fields | {"samples": samples})

    def _offers(self, features: Any, available: Any) -> tuple[Any, np.ndarray]:
        options, offered = decision(self.problem.bandit, features, available)
        if features is None and available is None:
            return options, task_tables.task_arms(self.problem)
        return options, np.tile(offered, (len(self.tasks), 1))
