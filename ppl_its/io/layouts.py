"""From a table's rows to decisions: one row for each (wide), or one for each option (long)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io import absent, amounts, cells, summaries
from ppl_its.io.groups import read_groups
from ppl_its.io.offers import Options, read_options, with_offered
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Table
from ppl_its.io.text import counted, quoted
from ppl_its.problem import limits

_LONG_FLAGS = "for one row per option give --decision-column and --chosen-column"


class Decisions(NamedTuple):
    schema: Schema  # with the arms and the layout settled
    experts: tuple[str, ...]
    groups: tuple[str | None, ...]  # each expert's
    expert: np.ndarray  # (N,) indices
    chosen: np.ndarray  # (N,) indices
    rewards: np.ndarray  # (N,)
    options: Options
    rows: np.ndarray  # (N,) positions in the table
    labels: np.ndarray  # (N,) what the table calls those rows


def decisions(table: Table, schema: Schema) -> Decisions:
    column = _roles(table, schema)
    values = _rewards(table, column.get("reward"))
    rivalled = _rivalled(table, column, schema)
    made = ~absent.missed_trials(table, column["arm"], schema.arms, values, rivalled)
    table.keep(made)
    values = values[made]
    arm, arms = cells.names(table, column["arm"], schema.arms, schema.case)
    expert, experts = np.zeros(len(table), np.int64), ["expert"]
    if "expert" in column:
        expert, experts = cells.names(table, column["expert"], None, schema.case)
    limits.within(len(experts), limits.MAX_EXPERTS, f"experts in {table.name}", "pool them")
    if schema.arms is None:
        summaries.check_arms(table, column["arm"], arm, arms, expert, experts, values)
    summaries.check_experts(table, expert, experts, arm, arms, values)
    absent.check_experts(table, expert, experts)
    groups = read_groups(table, column, expert, experts, schema.case)
    long = _is_long(table, column, expert, schema)
    reads = [role for role in column if long or role not in ("decision", "chosen")]
    table.used = {column[role] for role in reads}
    table.notes.append(
        f"One row is one {'option of a decision' if long else 'decision'}. Columns: "
        + ", ".join(f"{role} {quoted(table.headers[column[role]])}" for role in reads)
        + "."
    )
    if long:
        group = _decision_of_rows(table, column["decision"], expert)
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
    # The tables read after the log are the learner's own, and the learner is in no group.
    schema = replace(schema, columns=schema.columns | {"group": ""})
    offer = read_options(table, schema, column.get("available"), group, arm)
    if offer.available is not None and not (ok := offer.available[group[rows], arm[rows]]).all():
        row = rows[ok.argmin()]
        raise table.error(f"the chosen arm {quoted(arms[arm[row]])} was not on offer", row)
    rewards = values[rows]
    if others := (~np.isnan(values) & (values != rewards[group])).sum():
        table.notes.append(f"The rewards of {counted(others, 'option')} not chosen are ignored.")
    if "reward" in column:
        rewards = _settle_missing(table, rewards, schema.missing_reward)
    table.warn(stacklevel=3)
    labels = table.cells.index[rows].to_numpy()
    return Decisions(
        schema, tuple(experts), groups, expert[rows], arm[rows], rewards, offer, rows, labels
    )


def one_decision(table: Table, schema: Schema) -> Options:
    """The options of a decision that is yet to be made, laid out as in the log."""
    group = arm = np.zeros(len(table), np.int64)
    if schema.layout == "long":
        column = table.role(schema.columns["arm"], USUAL["arm"], "--arm-column")
        if column is None:
            raise table.error(f"there is no column 'arm'; {table.contents()}")
        arm, _ = cells.names(table, column, schema.arms, schema.case)
    elif len(table) > 1:
        raise table.error(f"{len(table):,} rows, but in this log one row is one decision")
    given, flag = schema.columns["available"], "--available-column"
    available = (
        table.find(given, flag=flag) if given else table.role(given, USUAL["available"], flag)
    )
    offer = read_options(table, schema, available, group, arm)
    if offer.available is not None and not offer.available.any():
        raise table.error("no arm is on offer")
    table.warn(stacklevel=3)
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


def _rewards(table: Table, column: int | None) -> np.ndarray:
    if column is None:
        return np.full(len(table), np.nan)
    return amounts.floats(table, column, False, ", or leave the cell empty")


def _rivalled(table: Table, column: dict[str, int], schema: Schema) -> np.ndarray:
    """The rows that are one of several options of a decision."""
    if schema.layout == "wide" or not column.keys() >= {"decision", "chosen"}:
        return np.zeros(len(table), bool)
    keys = {r: cells.distinct(table, column[r])[0] for r in ("decision", "expert") if r in column}
    return pd.DataFrame(keys).duplicated(keep=False).to_numpy()


def _settle_missing(table: Table, rewards: np.ndarray, meaning: str | None) -> np.ndarray:
    """The decisions' rewards, with 0 for those that are missing if that is their `meaning`."""
    missing = np.isnan(rewards)
    if meaning == "zero" and missing.any():
        table.notes.append(f"Read {counted(missing.sum(), 'missing reward')} as 0.")
        return np.where(missing, 0.0, rewards)
    if meaning is None and 0 < missing.sum() < len(rewards) and (rewards[~missing] == 1).all():
        table.doubts.append(
            f"Every reward in {table.name} is 1 or missing, so all that count are clicks. Give "
            "--missing-reward zero if a missing one means no click, or else --missing-reward "
            "unrecorded."
        )
    return rewards


def _decision_of_rows(table: Table, column: int, expert: np.ndarray) -> np.ndarray:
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
