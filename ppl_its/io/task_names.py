"""Each row's task, from one column or from several."""

from functools import reduce

import numpy as np

from ppl_its.io import cells
from ppl_its.io.schema import Schema
from ppl_its.io.table import Table
from ppl_its.problem.names import BETWEEN_PARTS
from ppl_its.runtime.text import counted, listed, quoted


def columns_of(table: Table, schema: Schema) -> list[int]:
    """A later table of one task, such as an agent is given, need not have them."""
    if schema.settled and all(table.find(x, option="task_column") is None for x in schema.tasks):
        return []
    return [table.require(name, "task_column") for name in schema.tasks]


def read_tasks(table: Table, schema: Schema) -> cells.Names | None:
    """The parts of a name that comes from several columns are joined by a slash."""
    if not (columns := columns_of(table, schema)):
        return None
    table.used |= set(columns)
    parts = [cells.names(table, column, None, schema.case) for column in columns]
    codes = reduce(cells.combined, (part.codes for part in parts), np.zeros(len(table), np.int64))
    rows = cells.first_rows(codes)
    names = [BETWEEN_PARTS.join(part.names[part.codes[row]] for part in parts) for row in rows]
    if len(set(names)) < len(names):
        twice = next(at for at, name in enumerate(names) if names.index(name) != at)
        cause = f"two tasks would both be called {quoted(names[twice])}; rename one"
        raise table.error(cause, rows[twice])
    headers = listed(table.headers[column] for column in columns)
    table.notes.append(f"The log has {counted(len(names), 'task')}, by {headers}.")
    return cells.Names(codes, names)
