"""NA and None where a name should be: a missed trial, opting out, no group, or a real name?"""

import numpy as np

from ppl_its.io import cells
from ppl_its.io.schema import Schema, spellings
from ppl_its.io.table import Table, header_key
from ppl_its.runtime.text import counted, quoted

_PEOPLE = ("NA", "Na", "Nan", "None", "none")  # also initials, names and labels
_OPTING_OUT = {"none", "none of these", "none of the above", "neither", "nothing", "opt out"}
_OPTING_OUT |= {"no choice", "no purchase", "no offer", "outside", "outside option"}
_LIST = "list the arms with `arms`: with it if it is an arm, and without it to skip its rows"


def missed_trials(
    table: Table, column: int, schema: Schema, rewards: np.ndarray, rivalled: np.ndarray
) -> np.ndarray:
    """The rows in which no arm was chosen. A `rivalled` row is one of several options."""
    codes, found = cells.distinct(table, column)
    marks = [
        at for at, x in enumerate(found) if x.lower() in cells.MISSING[1:] and x != schema.none
    ]
    recorded, missed, known = ~np.isnan(rewards), np.zeros(len(table), bool), schema.arms
    # Where most trials have a reward, a name that never has one is no arm.
    others = recorded[~np.isin(codes, marks)]
    for at in marks:
        rows, name = codes == at, quoted(found[at])
        paid = (recorded & (rewards != 0))[rows].any()
        if rivalled[rows].any() or found[at].casefold() in map(str.casefold, known or ()):
            continue
        if known is None and paid:
            table.notes.append(f"{name} has rewards, so it is read as an arm; to be sure, {_LIST}.")
        elif known is None and found[at].lower() == "none":  # The usual name for opting out.
            table.doubts.append(f"{name} is read as an arm, but may mark a missed trial; {_LIST}.")
        elif known is None and (recorded[rows].any() or 2 * others.sum() <= len(others)):
            raise table.error(f"{name} may be an arm or a missed trial; {_LIST}", rows.argmax())
        else:
            missed |= rows
            (table.doubts if paid else table.notes).append(
                f"Skipped {counted(rows.sum(), 'missed trial')} in {table.name}, whose arm is "
                f"{name} (first row {table.row(rows.argmax())}); to keep it, list it in `arms`."
            )
    if missed.all():
        raise table.error("no row has an arm; check `arm_column` and `arms`")
    return missed


def featureless(table: Table, schema: Schema, arm: np.ndarray) -> str | None:
    """The arm that is called "none" or the like, if the table gives it no features."""
    long = schema.layout == "long"
    for at, name in enumerate((schema.arms or ()) if schema.features else ()):
        if header_key(name) in _OPTING_OUT:
            columns = [table.find(*((x,) if long else spellings(x, name))) for x in schema.features]
            read = [cells.distinct(table, column) for column in columns if column is not None]
            texts = (x.names[k] for x in read for k in set(x.codes[(arm == at) | (not long)]))
            if all(text.lower() in cells.MISSING for text in texts):
                table.notes.append(f"{quoted(name)} has no features, so it has a constant.")
                return name
    return None


def check_experts(table: Table, experts: cells.Names) -> None:
    """The rows of all unknown experts must not pass for one person's."""
    for at, name in enumerate(experts.names):
        if name.lower() in cells.MISSING:
            row, fix = np.argmax(experts.codes == at), "fill it in or remove the row"
            if name not in _PEOPLE:
                raise table.error(f"the expert is {quoted(name)}, which is no name; {fix}", row)
            table.doubts.append(
                f"{quoted(name)} is read as one expert's name (first row {table.row(row)}). If it "
                f"means that the expert is unknown, {fix}."
            )
