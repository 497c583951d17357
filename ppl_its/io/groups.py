"""Which group each expert belongs to. The experts of one group may share a mistake."""

import numpy as np

from ppl_its.io import cells
from ppl_its.io.table import Table
from ppl_its.io.text import listed, quoted


def read_groups(
    table: Table, column: dict[str, int], expert: np.ndarray, experts: list[str], case: str | None
) -> tuple[str | None, ...]:
    """Each expert's group, which any of their rows may give, or None."""
    if "group" not in column:
        return (None,) * len(experts)
    codes, found = cells.distinct(table, column["group"])
    given = [
        at for at, name in enumerate(found) if name.lower() not in cells.MISSING or name == "NA"
    ]
    positions, index = np.full(len(found), -1), cells.first_rows(codes)[given]
    positions[given], names = cells.resolve(table, [found[at] for at in given], index, None, case)
    if "NA" in names:  # It may be North America.
        table.doubts.append("'NA' is read as a group's name. If it means none, leave it empty.")
    if "expert" not in column and len(names) > 1:
        raise table.error(
            f"{quoted(table.headers[column['group']])} holds the groups {listed(names)}, but no "
            "column says who decided; name it with --expert-column, or give --group-column ''",
            np.sort(index)[1],
        )
    group = positions[codes]
    (rows,) = np.nonzero(group >= 0)
    members, at = np.unique(expert[rows], return_index=True)
    first = np.zeros(len(experts), np.int64)
    first[members] = rows[at]
    if (clash := group[rows] != group[first[expert[rows]]]).any():
        row = rows[clash.argmax()]
        earlier = first[expert[row]]
        raise table.error(
            f"{quoted(experts[expert[row]])} is in the group {quoted(names[group[row]])} "
            f"here, but in {quoted(names[group[earlier]])} in row {table.row(earlier)}; "
            "give each expert one group",
            row,
        )
    of = {member: names[group[first[member]]] for member in members}
    return tuple(of.get(at) for at in range(len(experts)))
