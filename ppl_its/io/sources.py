"""The columns that describe a decision before it is made, by what each holds.

A key is the role, as "arm" is, or "context:age", "feature:price" or "feature:price:air".
"""

from ppl_its.io import pairs
from ppl_its.io.schema import USUAL, Schema, spellings
from ppl_its.io.table import Table


def wanted(schema: Schema) -> dict[str, tuple[str, ...]]:
    """The headers that each of the context, the features and the arms' flags may have."""
    found: dict[str, tuple[str, ...]] = {f"context:{name}": (name,) for name in schema.context}
    if schema.layout == "long":
        return found | {f"feature:{name}": (name,) for name in schema.features}
    arms = [*pairs.SIDES] if schema.layout == "pairs" else schema.arms or ()
    described = [arm for arm in arms if arm != schema.none]
    for name in schema.features:
        found |= {f"feature:{name}:{arm}": spellings(name, arm) for arm in described}
    if schema.available_by_arm:
        name = str(schema.columns["available"])
        flagged = described if schema.none_implied else arms
        found |= {f"available:{arm}": spellings(name, arm) for arm in flagged}
    return found


def locate(table: Table, schema: Schema) -> dict[str, int]:
    """Those that `table` has, in any order and in any of their spellings."""
    sides = pairs.side_columns(table, schema) if schema.layout == "pairs" else []
    found: dict[str, int | None] = dict(zip(pairs.SIDES, sides, strict=False))
    found |= {key: table.find(*names, option="features") for key, names in wanted(schema).items()}
    table.used = {at for at in found.values() if at is not None}
    roles = ["decision", "arm"] * (schema.layout == "long")
    for role in roles + ["available"] * (not (schema.available_by_arm or sides)):
        given, option = schema.columns[role], f"{role}_column"
        found[role] = table.find(given, option=option) if given else None
        if found[role] is None and given != "":
            found[role] = table.role(None, USUAL[role][: 1 if given else None], option)
    return {key: at for key, at in found.items() if at is not None}


def headers(table: Table, schema: Schema) -> dict[str, str]:
    used = set(table.used)
    found = {key: table.headers[at] for key, at in locate(table, schema).items()}
    table.used = used
    return found
