"""Reading a policy's rows, alone or among people's. Its choices are no evidence about the arms."""

from dataclasses import replace

import numpy as np

from ppl_its.io import cells
from ppl_its.io.schema import USUAL, Schema
from ppl_its.io.table import Table, is_empty
from ppl_its.problem.names import POLICY
from ppl_its.runtime.text import counted

MARKER = "by_policy"
HEADERS = {role: role for role in ("arm", "reward", "cost", "chosen", "available", "propensity")}
HEADERS["decision"] = "decision_id"


def policy_rows(table: Table) -> np.ndarray:
    """Which rows a policy decided."""
    column = table.find(MARKER)
    return np.zeros(len(table), bool) if column is None else cells.flags(table, column)


def with_costs(table: Table, schema: Schema) -> Schema:
    """The journal of an agent that minimises has `cost` in place of `reward`."""
    unsaid = schema.columns["cost"] is None and not (schema.settled or schema.columns["reward"])
    if unsaid and {MARKER, "cost", "reward"}.intersection(table.headers) == {MARKER, "cost"}:
        return replace(schema, columns=schema.columns | {"cost": "cost", "reward": ""})
    return schema


def merged(table: Table, schema: Schema, own: np.ndarray) -> Schema:
    """Move the policy's `own` rows under people's headers, and return the schema for both."""
    if not own.any():
        return schema
    columns, named = dict(schema.columns), map(table.find, (*schema.features, *schema.context))
    table.used = {at for at in named if at is not None}
    flagged = columns["rank"] or HEADERS["chosen"] in table.headers
    wide = schema.layout == "wide" or not (schema.layout or flagged)
    for role, header in HEADERS.items():
        ours = table.headers.index(header) if header in table.headers else None
        if ours is None or ours in table.used or columns[role] == "":
            continue
        if role == "cost" and not schema.costs:
            continue
        table.used.add(ours)
        theirs = _peoples(table, columns[role], role)
        if role == "chosen" and columns["rank"]:
            if (theirs := table.find(columns["rank"], option="rank_column")) is None:
                columns["rank"] = None
        elif role == "decision" and wide:
            columns[role] = ""  # People's rows may have no id.
            continue
        if theirs is None:
            by_arm = role == "available" and columns[role]
            columns[role] = columns[role] if by_arm else header
            continue
        values = table.cells.iloc[:, ours].to_numpy(object)
        if role == "chosen":
            codes, found = cells.distinct(table, ours)
            chosen = np.isin(np.char.lower(found), ("1", "1.0", "true"))[codes]
            values = np.where(chosen, 1, np.nan if columns["rank"] else 0)
        table.fill(theirs, values, own & is_empty(table.cells.iloc[:, theirs]))
        table.retire(ours)

    experts = _peoples(table, given := columns["expert"], "expert")
    if experts is None and given and not own.all():
        table.require(given, "expert_column")
    marker = table.require(MARKER, "")
    if experts is None:
        table.fill(experts := marker, "expert", ~own)
    table.fill(experts, POLICY, own)
    columns["expert"] = table.headers[experts]
    if own.all():
        columns["group"] = ""
        for role in ("count", "trials"):  # Each row of a journal is one decision.
            columns[role] = "" if _peoples(table, columns[role], role) is None else columns[role]
    table.notes.append(
        f"A policy decided {counted(own.sum(), 'row')} ({MARKER}), so only their rewards are "
        "evidence."
    )
    return replace(schema, columns=columns)


def _peoples(table: Table, given: str | None, role: str) -> int | None:
    """The column that people's rows have for a role, unless it is taken."""
    if given is None:
        return table.role(None, USUAL[role], f"{role}_column")
    return table.find(given, unused=True) if given else None
