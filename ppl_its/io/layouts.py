"""From a table's rows to decisions: one row for each (wide), or one for each option (long)."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io import cells
from ppl_its.io.offers import Options, read_options, with_offered
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Table
from ppl_its.io.text import counted, quoted
from ppl_its.problem import limits

_LONG_FLAGS = "for one row per option give --decision-column and --chosen-column"
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|average|mean", re.IGNORECASE)


class Decisions(NamedTuple):
    schema: Schema  # with the arms and the layout settled
    experts: tuple[str, ...]
    expert: np.ndarray  # (N,) indices
    chosen: np.ndarray  # (N,) indices
    rewards: np.ndarray  # (N,)
    options: Options
    rows: np.ndarray  # (N,) positions in the table


def decisions(table: Table, schema: Schema) -> Decisions:
    column = _roles(table, schema)
    arm, arms = _names(table, column["arm"], schema.arms, schema.case)
    if schema.arms is None:
        _refuse_footers(table, arm, arms)
    expert, experts = np.zeros(len(table), np.int64), ["expert"]
    if "expert" in column:
        expert, experts = _names(table, column["expert"], None, schema.case)
    limits.within(len(experts), limits.MAX_EXPERTS, f"experts in {table.name}", "pool them")
    long = _is_long(table, column, expert, schema)
    reads = [role for role in column if long or role not in ("decision", "chosen")]
    table.used = {column[role] for role in reads}
    table.notes.append(
        f"One row is one {'option of a decision' if long else 'decision'}. Columns: "
        + ", ".join(f"{role} {quoted(table.headers[column[role]])}" for role in reads)
        + "."
    )
    if long:
        group = _groups(table, column["decision"], expert)
        rows = _chosen_rows(table, column, group)
    else:
        group = rows = np.arange(len(table))
        if "available" in column and schema.arms is None:
            arm, arms = with_offered(table, column["available"], arm, arms, schema.case)
    limits.within(len(arms), limits.MAX_ARMS, f"arms in {table.name}", "check --arm-column")
    by_arm = bool(schema.columns["available"]) and "available" not in column
    if by_arm and long:
        table.require(str(schema.columns["available"]), "--available-column")
    layout = "long" if long else "wide"
    schema = replace(schema, arms=tuple(arms), layout=layout, available_by_arm=by_arm)
    offer = read_options(table, schema, column.get("available"), group, arm)
    if offer.available is not None and not (ok := offer.available[group[rows], arm[rows]]).all():
        row = rows[ok.argmin()]
        raise table.error(f"the chosen arm {quoted(arms[arm[row]])} was not on offer", row)
    rewards = np.full(len(rows), np.nan)
    if "reward" in column:
        values = cells.floats(table, column["reward"], False, ", or leave the cell empty")
        rewards = values[rows]
        if others := (~np.isnan(values) & (values != rewards[group])).sum():
            table.notes.append(
                f"The rewards of {counted(others, 'option')} not chosen are ignored."
            )
    return Decisions(schema, tuple(experts), expert[rows], arm[rows], rewards, offer, rows)


def one_decision(table: Table, schema: Schema) -> Options:
    """The options of a decision that is yet to be made, laid out as in the log."""
    group = arm = np.zeros(len(table), np.int64)
    if schema.layout == "long":
        column = table.role(schema.columns["arm"], USUAL["arm"], "--arm-column")
        if column is None:
            raise table.error(f"there is no column 'arm'; {table.contents()}")
        arm, _ = _names(table, column, schema.arms, schema.case)
    elif len(table) > 1:
        raise table.error(f"{len(table):,} rows, but in this log one row is one decision")
    given, flag = schema.columns["available"], "--available-column"
    available = (
        table.find(given, flag=flag) if given else table.role(given, USUAL["available"], flag)
    )
    offer = read_options(table, schema, available, group, arm)
    if offer.available is not None and not offer.available.any():
        raise table.error("no arm is on offer")
    return offer


def _roles(table: Table, schema: Schema) -> dict[str, int]:
    found: dict[str, int] = {}
    # What the user named is claimed first, so that no usual name can take it.
    named = (table.find(name, flag="--features") for name in (*schema.features, *schema.context))
    table.used = {at for at in named if at is not None}
    for role in sorted(USUAL, key=lambda role: schema.columns[role] is None):
        given, flag = schema.columns[role], f"--{role}-column"
        if role == "available" and given and table.find(given, flag=flag) is None:
            continue  # It may have a column for each arm.
        at = table.role(given, USUAL[role], flag)
        if at in table.used:
            raise table.error(f"{quoted(table.headers[at])} is named by two flags; give it one")
        if at is not None:
            found[role] = at
            table.used.add(at)
    if "arm" not in found:
        raise table.error(
            f"there is no column 'arm'; {table.contents()}; name the arms' column with "
            f"--arm-column, and {_LONG_FLAGS}"
        )
    return {role: found[role] for role in USUAL if role in found}


def _is_long(table: Table, column: dict[str, int], expert: np.ndarray, schema: Schema) -> bool:
    present = [role for role in ("decision", "chosen") if role in column]
    if schema.layout == "wide" or (schema.layout is None and not present):
        return False
    if len(present) == 2:
        return True
    # Read as wide, a long table would count every option as a choice.
    if schema.layout is None and present == ["decision"]:
        codes, _ = cells.distinct(table, column["decision"])
        if not pd.Index(codes * (expert.max() + 1) + expert).has_duplicates:
            return False
    missing = " and ".join(
        f"--{role}-column" for role in ("decision", "chosen") if role not in column
    )
    raise table.error(
        f"for one row per option, name {missing}; {table.contents()}; "
        "if each row is a decision, use --layout wide"
    )


def _names(
    table: Table, column: int, known: Sequence[str] | None, case: str | None
) -> tuple[np.ndarray, list[str]]:
    codes, found = cells.filled(table, column)
    limits.within(
        len(found),
        limits.MAX_ARMS,
        f"names under {quoted(table.headers[column])} in {table.name}",
        "check that it is the right column",
    )
    cells.note_trimmed(table, column)
    positions, names = cells.resolve(table, found, cells.first_rows(codes), known, case)
    return positions[codes], names


def _refuse_footers(table: Table, arm: np.ndarray, arms: list[str]) -> None:
    """A total or a remark under the arms' column must not become an arm."""
    odd = np.zeros(len(arm), bool)
    if table.short is not None and not table.short.all():
        odd = ~np.isin(arm, arm[~table.short])
    odd[-1] |= bool(_SUMMARY.fullmatch(arms[arm[-1]])) and (arm == arm[-1]).sum() == 1
    if odd.any():
        raise table.error(
            f"{quoted(arms[arm[odd.argmax()]])} looks like a remark or a total, not an arm; "
            "remove the row, or list the arms with --arms",
            odd.argmax(),
        )


def _groups(table: Table, column: int, expert: np.ndarray) -> np.ndarray:
    """Each row's decision. Every expert may number theirs from the start."""
    codes, _ = cells.filled(table, column)
    return pd.factorize(codes * (expert.max() + 1) + expert)[0]


def _chosen_rows(table: Table, column: dict[str, int], group: np.ndarray) -> np.ndarray:
    first = cells.first_rows(group)
    codes, found = cells.distinct(table, column["chosen"])
    arm_codes, arms = cells.distinct(table, column["arm"])
    same_throughout = (codes == codes[first][group]).all() and len(first) < len(group)
    if same_throughout and set(found) <= set(arms):  # Each row names the arm that was chosen.
        chosen = pd.Index(arms).get_indexer(found)[codes] == arm_codes
    else:
        chosen = cells.flags(table, column["chosen"])
    (rows,) = np.nonzero(chosen)
    counts = np.bincount(group[rows], minlength=len(first))
    if (counts != 1).any():
        bad = np.argmax(counts != 1)
        name = quoted(cells.as_name(table.take(column["decision"]).iloc[first[bad]]))
        if not counts[bad]:
            raise table.error(f"decision {name} has no chosen row; mark exactly one", first[bad])
        one, two = rows[group[rows] == bad][:2]
        raise table.error(
            f"decision {name} has a chosen row already (row {table.row(one)}); mark exactly one, "
            "or name --expert-column if each expert numbers their own decisions",
            two,
        )
    return rows[np.argsort(group[rows])]
