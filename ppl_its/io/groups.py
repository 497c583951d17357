"""Which group each expert belongs to. The experts of one group may share a mistake."""

import numpy as np

from ppl_its.io import cells
from ppl_its.io.table import Table
from ppl_its.io.text import quoted


def read_groups(
    table: Table, column: dict[str, int], expert: np.ndarray, experts: list[str], case: str | None
) -> tuple[str | None, ...]:
    """Each expert's group, which any of their rows may give, or None."""
    if "group" not in column:
        return (None,) * len(experts)
    codes, found = cells.distinct(table, column["group"])
    named = np.array([name.lower() not in cells.MISSING or name == "NA" for name in found])
    rows = np.flatnonzero(named[codes])
    group, names = cells.resolve(table, np.array(found, object)[codes[rows]], rows, None, case)
    if "NA" in names:  # It may be North America.
        table.doubts.append("'NA' is read as a group's name. If it means none, leave it empty.")
    first: dict[int, int] = {}
    for at in np.sort(cells.first_rows(expert[rows] * len(names) + group)):
        if (earlier := first.setdefault(member := expert[rows[at]], at)) != at:
            fix = "name who decided with `expert_column`, or give `group_column=''`"
            raise table.error(
                f"{quoted(experts[member])} is in the group {quoted(names[group[at]])} here, but "
                f"in {quoted(names[group[earlier]])} in row {table.row(rows[earlier])}; "
                + ("give each expert one group" if "expert" in column else fix),
                rows[at],
            )
    return tuple(names[group[first[j]]] if j in first else None for j in range(len(experts)))
