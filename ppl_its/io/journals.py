"""Reading a policy's rows, alone or among people's. Its choices are no evidence about the arms."""

from dataclasses import replace

import numpy as np

from ppl_its.io import cells
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Flags, Sheet, is_empty
from ppl_its.problem.names import POLICY
from ppl_its.runtime.text import counted

MARKER = "by_policy"
HEADERS = {role: role for role in ("arm", "reward", "cost", "chosen", "available", "propensity")}
HEADERS["decision"] = "decision_id"


def policy_rows(table: Sheet) -> Flags:
    """Which rows a policy decided."""
    column = table.find(MARKER)
    return np.zeros(len(table), bool) if column is None else cells.flags(table, column)


def with_costs(table: Sheet, schema: Schema) -> Schema:
    """The journal of an agent that minimises has `cost` in place of `reward`."""
    unsaid = schema.columns["cost"] is None and not (schema.settled or schema.columns["reward"])
    if unsaid and {MARKER, "cost", "reward"}.intersection(table.headers) == {MARKER, "cost"}:
        return replace(schema, columns=schema.columns | {"cost": "cost", "reward": ""})
    return schema


def merged(table: Sheet, schema: Schema, own: Flags) -> Schema:
    """Move the policy's `own` rows under people's headers, and return the schema for both."""
    if not own.any():
        return schema
    table.used = table.positions(*schema.features, *schema.context)
    columns = _joined(table, schema, own)
    given = columns["expert"]
    if (experts := _peoples(table, given, "expert")) is None:
        if given and not own.all():
            table.require(given, "expert_column")
        experts = table.require(MARKER, "")
        table.fill(experts, "expert", ~own)
    table.fill(experts, POLICY, own)
    columns["expert"] = table.headers[experts]
    if own.all():
        columns |= dict.fromkeys(("group", "order", "answer"), "")
        for role in ("count", "trials", "sd", "sem", "period"):  # A journal has none of its own.
            if _peoples(table, columns[role], role) is None:
                columns[role] = ""
    rows = counted(own.sum(), "row")
    table.notes.append(f"A policy decided {rows} ({MARKER}), so only their rewards are evidence.")
    return replace(schema, columns=columns)


def _joined(table: Sheet, schema: Schema, own: Flags) -> dict[str, str | None]:
    """The header of each role, once the journal's column and people's are one."""
    columns = dict(schema.columns)
    is_flagged = columns["rank"] or HEADERS["chosen"] in table.headers
    is_wide = schema.layout == "wide" or not (schema.layout or is_flagged)
    for role, header in HEADERS.items():
        if header not in table.headers or (ours := table.headers.index(header)) in table.used:
            continue
        if columns[role] == "" or (role == "cost" and not schema.costs):
            continue
        table.used.add(ours)
        theirs = _peoples(table, columns[role], role)
        if role == "chosen" and columns["rank"]:
            if (theirs := table.find(columns["rank"], option="rank_column")) is None:
                columns["rank"] = None
        elif role == "decision" and is_wide:
            columns[role] = ""  # People's rows may have no id.
            continue
        if theirs is None:
            by_arm = role == "available" and columns[role]
            columns[role] = columns[role] if by_arm else header
            continue
        values = table.peek(ours).to_numpy(object)
        if role == "chosen":
            chosen = cells.distinct(table, ours).where(lambda x: x.lower() in ("1", "1.0", "true"))
            values = np.where(chosen, 1, np.nan if columns["rank"] else 0)
        table.fill(theirs, values, own & is_empty(table.peek(theirs)))
        table.retire(ours)
    return columns


def _peoples(table: Sheet, given: str | None, role: str) -> int | None:
    """The column that people's rows have for a role, unless it is taken."""
    if given is None:
        return table.role(None, USUAL[role], f"{role}_column")
    return table.find(given, unused=True) if given else None
