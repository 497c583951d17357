"""What was on offer at each decision: availability, features and context."""

import ast
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io import amounts, cells, levels
from ppl_its.io.schema import Schema, spellings
from ppl_its.io.table import Table, header_key
from ppl_its.problem import limits
from ppl_its.problem.names import as_name
from ppl_its.runtime.text import quoted


class Options(NamedTuple):
    """What was on offer at N decisions, in the user's units. Levels are text."""

    decisions: int  # N
    available: np.ndarray | None  # (N, K)
    features: dict[str, np.ndarray]  # each (N, K)
    context: dict[str, np.ndarray]  # each (N,)

    def take(self, rows: np.ndarray) -> "Options":
        features, context = ({k: x[rows] for k, x in d.items()} for d in self[2:])
        available = None if self.available is None else self.available[rows]
        return Options(len(rows), available, features, context)


def _lists(table: Table, column: int) -> tuple[np.ndarray, np.ndarray, list[str], np.ndarray]:
    """Cells that list arms: each row's list, and for each entry its list, name and first row."""
    found = table.take(column)
    if not isinstance(found.dtype, pd.StringDtype):  # A list has no hash.
        found = found.astype(object).map(lambda x: tuple(x) if pd.api.types.is_list_like(x) else x)
    codes, values = pd.factorize(found, use_na_sentinel=False)
    values = [x if isinstance(x, tuple) else "" if pd.isna(x) else as_name(x) for x in values]
    text = "\n".join(x for x in values if isinstance(x, str))
    mark = next((mark for mark in "|;," if mark in text), "|")
    limits.within(text.count(mark), limits.MAX_ROWS, f"listed arms in {table.name}", "fit a sample")
    name_of = lru_cache(None, typed=True)(as_name)
    lists = [list(filter(None, map(name_of, _entries(value, mark)))) for value in values]
    owner = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    return codes, owner, [x for names in lists for x in names], cells.first_rows(codes)[owner]


def _entries(cell: Any, mark: str) -> Any:
    """Of a list, of a|b, or of a list as Python, JSON, NumPy or PostgreSQL print it."""
    if isinstance(cell, tuple):
        return cell
    if not (inner := re.fullmatch(r"\[([^|]*)\]|\{([^|]*)\}|\(([^|()]*,[^|()]*)\)", cell)):
        return cell.split(mark)
    text = inner[inner.lastindex or 0]
    bare = r"[^,;\s][^,;]*" if re.search("[,;]", text) or cell[0] == "{" else r"\S+"
    entries = re.findall(rf"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|{bare}""", text)
    try:
        return [ast.literal_eval(x) if x[0] in "'\"" else x for x in entries]
    except (SyntaxError, ValueError):
        return cell.split(mark)


def with_offered(table: Table, column: dict[str, int], case: str | None) -> cells.Names:
    """The chosen arms, among those that were chosen or offered."""
    _, _, names, rows = _lists(table, column["available"])
    codes, found = cells.filled(table, column["arm"])
    rows = np.concatenate([cells.first_rows(codes), rows])
    positions, every = cells.resolve(table, [*found, *names], rows, None, case)
    return cells.Names(positions[codes], every)


def read_options(
    table: Table, schema: Schema, offered: int | None, group: np.ndarray, arm: np.ndarray
) -> Options:
    arms, count, long = schema.arms or (), int(group.max()) + 1, schema.layout == "long"
    described = np.array(arms, object) != schema.none
    implied = ~described & schema.none_implied  # on offer without being listed
    if long or offered is not None or schema.features or schema.available_by_arm:
        size, what = count * len(arms) * max(len(schema.features), 1), "decisions × arms × features"
        limits.within(size, limits.MAX_CELLS, f"values ({what}) in {table.name}", "fit a sample")
    available, live = None, np.ones(len(table), bool)
    if long:
        if (again := pd.Index(group * len(arms) + arm).duplicated()).any():
            name = quoted(arms[arm[again.argmax()]])
            raise table.error(f"{name} is in this decision twice; keep one row", again.argmax())
        live = live if offered is None else cells.flags(table, offered)
        available = np.tile(implied, (count, 1))
        available[group, arm] = live
    elif offered is not None:
        codes, owner, names, rows = _lists(table, offered)
        sets = np.tile(implied, (codes.max() + 1, 1))
        sets[owner, cells.resolve(table, names, rows, arms, schema.case).codes] = True
        available = sets[codes]
    elif schema.available_by_arm:
        available, name = np.ones((count, len(arms)), bool), str(schema.columns["available"])
        for at, column in _arm_columns(table, name, arms, ~implied, "available_column").items():
            available[:, at] = cells.flags(table, column)
    features = {}
    for name in schema.features:
        if long:
            place: Any = group[:, None], arm[:, None]
            columns, needed = [table.require(name, "features")], (live & described[arm])[:, None]
        else:
            place = slice(None), described
            columns = list(_arm_columns(table, name, arms, described, "features").values())
            needed = np.ones((count, len(columns)), bool) if available is None else available[place]
        found = _values(table, schema, name, columns, needed)
        features[name] = np.zeros((count, len(arms)), found.dtype)
        features[name][place] = found
    context = {name: _context(table, schema, name, group, live) for name in schema.context}
    everything = available is None or available.all()
    return Options(count, None if everything else available, features, context)


def _values(
    table: Table,
    schema: Schema,
    name: str,
    columns: list[int],
    needed: np.ndarray | None,
    repeats: float = 1.0,
) -> np.ndarray:
    """(rows, columns) of numbers or levels. A feature is `needed` somewhere; a context is not."""
    option = "context" if needed is None else "features"
    category = header_key(name) in map(header_key, schema.categories)
    if (
        category
        if schema.settled
        else levels.is_category(table, columns, category, option, repeats)
    ):
        values = np.stack([levels.read(table, column) for column in columns], axis=1)
        return values if schema.settled else levels.one_spelling(table, values, schema.case)
    fix = f", or leave the column out of `{option}`, or name it in `categories`" * (
        not schema.settled
    )
    if needed is None:
        return amounts.floats(table, columns[0], False, fix)[:, None]
    if schema.none is None and not schema.settled:
        fix += "; for an option that has no features, give `none_option`"
    numbers = [amounts.floats(table, at, needed[:, k], fix) for k, at in enumerate(columns)]
    return np.stack(numbers, axis=1)


def _arm_columns(
    table: Table, name: str, arms: Sequence[str], wanted: np.ndarray, option: str
) -> dict[int, int]:
    """In the wide layout a feature has a column for each arm, such as price_air."""
    found = {}
    for at in np.flatnonzero(wanted).tolist():
        if (column := table.find(*spellings(name, arms[at]), option=option)) is None:
            raise table.error(
                f"with one row per decision, `{option}` {quoted(name)} has no column for the arm "
                f"{quoted(arms[at])}, such as {quoted(f'{name}_{arms[at]}')}; {table.contents()}"
                + "; use `context` for a column that describes the decision"
                * (option == "features")
            )
        found[at] = column
    return found


def _context(
    table: Table, schema: Schema, name: str, group: np.ndarray, live: np.ndarray
) -> np.ndarray:
    """A decision's value may stand in any of its rows, and be missing from the others."""
    column, repeats = table.require(name, "context"), len(group) / (group.max() + 1)
    values = _values(table, schema, name, [column], None, repeats)[:, 0]
    if schema.layout != "long":
        return values
    missing = levels.MISSING if values.dtype == object else np.nan
    result = np.full(group.max() + 1, missing, values.dtype)
    given = live & (values != missing) & ~pd.isna(values)
    (rows,) = np.nonzero(given)
    present, first = np.unique(group[rows], return_index=True)
    result[present] = values[rows[first]]
    if (bad := given & (values != result[group])).any():
        raise table.error(
            f"{quoted(name)} changes within a decision; name it in `features`, not `context`",
            bad.argmax(),
        )
    return result
