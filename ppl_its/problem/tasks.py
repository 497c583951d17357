"""The tasks of a log, such as stores or items, each of which has a θ of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.problem import checks, limits
from ppl_its.problem.names import natural


class Tasks(NamedTuple):
    """Which task each row of a problem belongs to."""

    names: tuple[Any, ...]
    of_rewards: np.ndarray  # (n,) indices, for the problem's `rows`

    @classmethod
    def of(cls, logs: Sequence[Any], dim: int) -> "Tasks | None":
        """Of demonstrations and then any history. None if they name no task."""
        logs = [log for log in logs if len(log)]
        if all(log.tasks is None for log in logs):
            return None
        named = [log for log in logs if log.tasks is not None]
        every = np.concatenate([log.tasks for log in named])
        names = tuple(sorted(pd.unique(every), key=lambda name: natural(str(name))))
        if len(names) > 1 and len(named) < len(logs):
            raise InputError("some logs have tasks and some have none; give tasks= for all of them")
        limits.within(
            len(names) * dim, limits.MAX_ARMS, "tasks × arms or features", "split the log"
        )
        recorded = ~np.isnan(np.concatenate([log.rewards for log in named]))
        return cls(names, pd.Index(names, dtype=object).get_indexer(every[recorded]))

    def positions(self, names: Any) -> np.ndarray:
        """Of tasks that must be known. A log's names are text, so 7 also names the task "7"."""
        given, index = pd.Index(names, dtype=object), pd.Index(self.names, dtype=object)
        found = index.get_indexer(given)
        if (found < 0).any():
            found = np.where(found < 0, index.get_indexer(given.map(str)), found)
        if (found < 0).any():
            known = ", ".join(map(repr, self.names[:8])) + ", ..." * (len(self.names) > 8)
            raise InputError(f"unknown task {given[found.argmin()]!r}; the tasks are {known}")
        return found

    def of_decisions(self, logs: Sequence[Any]) -> np.ndarray:
        """(N,): the task of each expert's decisions in turn."""
        return self.positions(np.concatenate([[], *(log.tasks for log in logs if len(log))]))


def checked_tasks(value: Any, rows: int) -> np.ndarray:
    """(rows,) names, from that many or from one for all."""
    column = np.array(value, dtype=object)
    column = np.full(rows, value, object) if column.ndim == 0 else column
    if column.shape != (rows,):
        raise InputError(f"tasks must be one name, or one for each of the {rows} decisions")
    try:
        codes, names = pd.factorize(column, use_na_sentinel=False)
    except TypeError:
        raise InputError("tasks must be text or numbers") from None
    for at, name in enumerate(names):
        if pd.isna(name) is True or not str(name).strip():
            raise InputError(f"tasks[{np.argmax(codes == at)}] is empty; give each task a name")
    return checks.frozen(np.array(checks.labels(names, "tasks"), dtype=object)[codes])
