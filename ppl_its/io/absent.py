"""NA and None where a name should be: a trial that was missed, opting out, or a real name?"""

import numpy as np

from ppl_its.io import cells
from ppl_its.io.schema import Schema, spellings
from ppl_its.io.table import Table, header_key
from ppl_its.io.text import counted, quoted

_PEOPLE = ("NA", "Na", "Nan", "None", "none")  # also initials, names and labels
_OPTING_OUT = {"none", "none of these", "none of the above", "neither", "nothing", "opt out"}
_OPTING_OUT |= {"no choice", "no purchase", "no offer", "outside", "outside option"}


def missed_trials(
    table: Table,
    column: int,
    schema: Schema,
    rewards: np.ndarray,
    rivalled: np.ndarray,
) -> np.ndarray:
    """The rows in which no arm was chosen. A `rivalled` row is one of several options."""
    codes, found = cells.distinct(table, column)
    known = schema.arms
    marks = [at for at, name in enumerate(found) if name and name.lower() in cells.MISSING]
    marks = [at for at in marks if found[at] != schema.none]
    recorded = ~np.isnan(rewards)
    # Where most trials have a reward, a name that never has one is no arm.
    others = recorded[~np.isin(codes, marks)]
    telling = 2 * others.sum() > len(others)
    missed = np.zeros(len(table), bool)
    for at in marks:
        rows, name = codes == at, quoted(found[at])
        paid = (recorded & (rewards != 0))[rows].any()
        both = "list the arms with `arms`: with it if it is an arm, and without it to skip its rows"
        if rivalled[rows].any() or found[at].casefold() in map(str.casefold, known or ()):
            continue
        if known is None and paid:
            table.notes.append(f"{name} has rewards, so it is read as an arm; to be sure, {both}.")
        elif known is None and found[at].lower() == "none":  # The usual name for opting out.
            table.doubts.append(f"{name} is read as an arm, but may mark a missed trial; {both}.")
        elif known is None and (recorded[rows].any() or not telling):
            raise table.error(f"{name} may be an arm or a missed trial; {both}", rows.argmax())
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
    for at, name in enumerate(schema.arms or ()):
        if not schema.features or header_key(name) not in _OPTING_OUT:
            continue
        long = schema.layout == "long"
        headers = [(x,) if long else spellings(x, name) for x in schema.features]
        columns = [table.find(*names, option="features") for names in headers]
        read = [cells.distinct(table, column) for column in columns if column is not None]
        texts = {
            found[k] for codes, found in read for k in set(codes[arm == at] if long else codes)
        }
        if all(text.lower() in cells.MISSING for text in texts):
            table.notes.append(
                f"{quoted(name)} has no features, so it has a constant in their place."
            )
            return name
    return None


def check_experts(table: Table, expert: np.ndarray, experts: list[str]) -> None:
    """The rows of all unknown experts must not pass for one person's."""
    for at, name in enumerate(experts):
        if name.lower() not in cells.MISSING:
            continue
        row = np.argmax(expert == at)
        if name not in _PEOPLE:
            raise table.error(
                f"the expert is {quoted(name)}, which is no name; fill it in or remove the row", row
            )
        table.doubts.append(
            f"{quoted(name)} is read as one expert's name (first row {table.row(row)}). If it "
            "means that the expert is unknown, fill it in or remove those rows."
        )
