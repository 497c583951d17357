"""What is known of a decision before it is made: what was on offer, features and context."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Shaped

from ppl_its.io import amounts, cells, levels, pairs
from ppl_its.io.schema import USUAL, Schema, spellings
from ppl_its.io.table import Codes, Flags, Sheet, header_key
from ppl_its.problem import limits
from ppl_its.problem.names import as_name
from ppl_its.runtime.text import quoted

_OPTING_OUT = {"none", "none of these", "none of the above", "neither", "nothing", "opt out"}
_OPTING_OUT |= {"no choice", "no purchase", "no offer", "outside", "outside option"}
_OR_LEAVE_OUT = ", or leave the column out of `{}`, or name it in `categories`"


class Options(NamedTuple):
    """What was on offer at N decisions, in the user's units. Levels are text."""

    decisions: int  # N
    available: Bool[np.ndarray, "N K"] | None
    features: dict[str, Shaped[np.ndarray, "N K"]]
    context: dict[str, Shaped[np.ndarray, " N"]]
    periods: Shaped[np.ndarray, " N"] | None = None  # None stands for an average one

    def take(self, rows: Codes) -> "Options":
        return Options(
            len(rows),
            None if self.available is None else self.available[rows],
            {name: values[rows] for name, values in self.features.items()},
            {name: values[rows] for name, values in self.context.items()},
            None if self.periods is None else self.periods[rows],
        )


def wanted(schema: Schema) -> dict[str, tuple[str, ...]]:
    """The headers allowed for "context:age", "feature:price[:air]" and "available:air"."""
    found: dict[str, tuple[str, ...]] = {f"context:{name}": (name,) for name in schema.context}
    if schema.layout == "long":
        return found | {f"feature:{name}": (name,) for name in schema.features}
    words = {arm: [arm] for arm in schema.arms or ()}
    words = pairs.side_words(schema) if schema.layout == "pairs" else words
    described = [arm for arm in words if arm != schema.none]
    for name in schema.features:
        found |= {f"feature:{name}:{arm}": spellings(name, *words[arm]) for arm in described}
    if schema.available_by_arm:
        name = str(schema.columns["available"])
        flagged = described if schema.none_implied else words
        found |= {f"available:{arm}": spellings(name, arm) for arm in flagged}
    return found


def locate(table: Sheet, schema: Schema) -> dict[str, int]:
    """The columns that describe a decision, by the keys of `wanted` or by their role."""
    sides = pairs.side_columns(table, schema) if schema.layout == "pairs" else []
    found: dict[str, int | None] = dict(zip(pairs.SIDES, sides, strict=False))
    found |= {key: table.find(*names, option="features") for key, names in wanted(schema).items()}
    table.used = {at for at in found.values() if at is not None}
    roles = ["decision", "arm"] if schema.layout == "long" else []
    for role in roles if schema.available_by_arm or sides else [*roles, "available"]:
        given = schema.columns[role]
        found[role] = table.find(given, option=f"{role}_column") if given else None
        if found[role] is None and given != "":
            found[role] = table.role(None, USUAL[role][: 1 if given else None], f"{role}_column")
    return {key: at for key, at in found.items() if at is not None}


def headers(table: Sheet, schema: Schema) -> dict[str, str]:
    used = set(table.used)
    found = {key: table.headers[at] for key, at in locate(table, schema).items()}
    table.used = used
    return found


def featureless(table: Sheet, schema: Schema, arm: Codes) -> str | None:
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


class _Lists(NamedTuple):
    """Cells that list arms, as the distinct lists and their entries."""

    codes: Codes  # each row's list
    names: list[str]  # the entries of all the lists, in turn
    owners: Codes  # each entry's list
    rows: Codes  # where each entry first stands


def _lists(table: Sheet, column: int) -> _Lists:
    found = table.take(column)
    if not isinstance(found.dtype, pd.StringDtype):  # A list has no hash.
        found = found.astype(object).map(lambda x: tuple(x) if pd.api.types.is_list_like(x) else x)
    codes, values = pd.factorize(found.mask(found.isna(), ""))
    values = [x if isinstance(x, tuple) else as_name(x) for x in values]
    text = "\n".join(x for x in values if isinstance(x, str))
    mark = next((mark for mark in "|;," if mark in text), "|")
    limits.within(text.count(mark), limits.MAX_ROWS, f"listed arms in {table.name}", "fit a sample")
    name_of = lru_cache(None, typed=True)(as_name)
    split = (x if isinstance(x, tuple) else cells.entries(x, mark) for x in values)
    lists = [list(filter(None, map(name_of, entries))) for entries in split]
    owners = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    names = [name for entries in lists for name in entries]
    return _Lists(codes, names, owners, cells.first_rows(codes)[owners])


def with_offered(table: Sheet, case: str | None) -> cells.Names:
    """The chosen arms, among those that were chosen or offered."""
    offered = _lists(table, table.roles["available"])
    codes, found = cells.filled(table, table.roles["arm"])
    rows = np.concatenate([cells.first_rows(codes), offered.rows])
    positions, every = cells.resolve(table, [*found, *offered.names], rows, None, case)
    return cells.Names(positions[codes], every)


def read_options(table: Sheet, schema: Schema, group: Codes, arm: Codes) -> Options:
    """`group` and `arm` are each row's decision and option."""
    arms = schema.arms or ()
    count = int(group.max()) + 1
    is_long = schema.layout == "long"
    if is_long or "available" in table.roles or schema.features or schema.available_by_arm:
        what = f"values (decisions × arms × features) in {table.name}"
        size = count * len(arms) * max(len(schema.features), 1)
        limits.within(size, limits.MAX_CELLS, what, "fit a sample")
    available = _available(table, schema, group, arm)
    live = available[group, arm] if is_long and available is not None else np.ones(len(table), bool)
    described = np.array(arms, object) != schema.none
    features = {}
    for name in schema.features:
        if is_long:
            place: tuple = group[:, None], arm[:, None]
            columns = [table.require(name, "features")]
            needed = (live & described[arm])[:, None]
        else:
            place = slice(None), described
            columns = _arm_columns(table, name, np.array(arms)[described], "features")
            needed = np.ones((count, len(columns)), bool) if available is None else available[place]
        found = _feature(table, schema, name, columns, needed)
        features[name] = np.zeros((count, len(arms)), found.dtype)
        features[name][place] = found
    context = {name: _context(table, schema, name, group, live) for name in schema.context}
    everything = available is None or available.all()
    return Options(count, None if everything else available, features, context)


def _available(table: Sheet, schema: Schema, group: Codes, arm: Codes) -> np.ndarray | None:
    offered = table.roles.get("available")
    arms = np.array(schema.arms, object)
    implied = (arms == schema.none) & schema.none_implied  # on offer without being listed
    if schema.layout == "long":
        if (again := pd.Index(group * len(arms) + arm).duplicated()).any():
            name = quoted(arms[arm[again.argmax()]])
            raise table.error(f"{name} is in this decision twice; keep one row", again.argmax())
        available = np.tile(implied, (group.max() + 1, 1))
        available[group, arm] = True if offered is None else cells.flags(table, offered)
        return available
    if offered is not None:
        lists = _lists(table, offered)
        listed = cells.resolve(table, lists.names, lists.rows, schema.arms, schema.case)
        sets = np.tile(implied, (lists.codes.max() + 1, 1))
        sets[lists.owners, listed.codes] = True
        return sets[lists.codes]
    if not schema.available_by_arm:
        return None
    name = str(schema.columns["available"])
    columns = _arm_columns(table, name, arms[~implied], "available_column")
    available = np.ones((len(table), len(arms)), bool)
    available[:, ~implied] = np.stack([cells.flags(table, at) for at in columns], axis=1)
    return available


def _arm_columns(table: Sheet, name: str, arms: Sequence[str], option: str) -> list[int]:
    """In the wide layout a feature has a column for each arm, such as price_air."""
    found = []
    for arm in arms:
        if (column := table.find(*spellings(name, arm), option=option)) is None:
            advice = "; use `context` for a column that describes the decision"
            raise table.error(
                f"with one row per decision, `{option}` {quoted(name)} has no column for the arm "
                f"{quoted(arm)}, such as {quoted(f'{name}_{arm}')}; {table.contents()}"
                + (advice if option == "features" else "")
            )
        found.append(column)
    return found


def _feature(
    table: Sheet, schema: Schema, name: str, columns: list[int], needed: np.ndarray
) -> Shaped[np.ndarray, "rows columns"]:
    if levels.are_held(table, schema, name, columns, "features"):
        return levels.read(table, columns, schema)
    fix = "" if schema.settled else _OR_LEAVE_OUT.format("features")
    if schema.none is None and not schema.settled:
        fix += "; for an option that has no features, give `none_option`"
    numbers = [amounts.floats(table, at, needed[:, k], fix) for k, at in enumerate(columns)]
    return np.stack(numbers, axis=1)


def _context(table: Sheet, schema: Schema, name: str, group: Codes, live: Flags) -> np.ndarray:
    """(N,). A decision's value may stand in any of its rows, and be missing from the others."""
    column = table.require(name, "context")
    count = group.max() + 1
    if levels.are_held(table, schema, name, [column], "context", len(group) / count):
        values = levels.read(table, [column], schema)[:, 0]
    else:
        fix = "" if schema.settled else _OR_LEAVE_OUT.format("context")
        values = amounts.floats(table, column, False, fix)
    if schema.layout != "long":
        return values
    missing = levels.MISSING if values.dtype == object else np.nan
    given = live & (values != missing) & ~pd.isna(values)
    result = np.full(count, missing, values.dtype)
    present, first = np.unique(group[given], return_index=True)
    result[present] = values[given][first]
    if (bad := given & (values != result[group])).any():
        cause = f"{quoted(name)} changes within a decision; name it in `features`, not `context`"
        raise table.error(cause, bad.argmax())
    return result
