"""The tasks of a log, such as stores or items, each of which has a θ of its own."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from ppl_its.errors import InputError
from ppl_its.problem import checks, limits
from ppl_its.problem.names import natural

if TYPE_CHECKING:
    from ppl_its.problem.logs import Demonstrations, History


class Tasks(NamedTuple):
    """The names of a problem's tasks, in the order of their axis in θ."""

    names: tuple[Hashable, ...]

    @classmethod
    def of(cls, logs: "Sequence[Demonstrations | History]", dim: int) -> "Tasks | None":
        """Of all a problem's logs. None if they name no task."""
        logs = [log for log in logs if len(log)]
        columns = [log.tasks for log in logs if log.tasks is not None]
        if not columns:
            return None
        distinct = pd.unique(np.concatenate(columns))
        names = tuple(sorted(distinct, key=lambda name: natural(str(name))))
        if len(names) > 1 and len(columns) < len(logs):
            raise InputError("some logs have tasks and some have none; give tasks= for all of them")
        cells = len(names) * dim
        limits.within(cells, limits.MAX_ARMS, "tasks × arms or features", "split the log")
        return cls(names)

    def positions(self, names: Sequence[Hashable] | np.ndarray) -> Int[np.ndarray, " n"]:
        """Of tasks that must be known. A log's names are text, so 7 also names the task "7"."""
        given = pd.Index(names, dtype=object)
        index = pd.Index(self.names, dtype=object)
        found = index.get_indexer(given)
        if (found < 0).any():
            found = np.where(found < 0, index.get_indexer(given.map(str)), found)
        if (found < 0).any():
            known = ", ".join(map(repr, self.names[:8]))
            if len(self.names) > 8:
                known += ", ..."
            raise InputError(f"unknown task {given[found.argmin()]!r}; the tasks are {known}")
        return found


def checked_tasks(value: object, rows: int) -> np.ndarray:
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
