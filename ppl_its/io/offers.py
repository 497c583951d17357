"""What was on offer at each decision: availability, features and context."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io import amounts, cells, levels
from ppl_its.io.schema import Schema, spellings
from ppl_its.io.table import Table, header_key
from ppl_its.io.text import quoted
from ppl_its.problem import limits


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
    column_cells = table.take(column)
    if not isinstance(column_cells.dtype, pd.StringDtype):
        column_cells = column_cells.astype(object).map(
            lambda cell: (
                tuple(map(cells.as_name, cell)) if pd.api.types.is_list_like(cell) else cell
            )
        )
    codes, values = pd.factorize(column_cells, use_na_sentinel=False)
    lists = pd.Series(values.tolist(), dtype=object).fillna("")
    text = lists.map(lambda cell: not isinstance(cell, tuple))
    if text.any():
        texts = lists[text].map(cells.as_name)
        mark = next((m for m in "|;," if texts.str.contains(m, regex=False).any()), "|")
        entries = texts.str.count(f"[{mark}]").sum()
        limits.within(entries, limits.MAX_ROWS, f"listed arms in {table.name}", "fit a sample")
        lists[text] = texts.str.split(mark, regex=False)
    entries = lists.explode().fillna("")
    spelling, spelled = pd.factorize(entries)
    names = np.array([cells.as_name(name) for name in spelled], dtype=object)[spelling]
    owner = entries.index.to_numpy()[names != ""]
    return codes, owner, names[names != ""].tolist(), cells.first_rows(codes)[owner]


def with_offered(
    table: Table, column: int, arm: np.ndarray, arms: list[str], case: str | None
) -> tuple[np.ndarray, list[str]]:
    """The chosen arms' indices once the arms that were only offered are counted too."""
    _, _, names, rows = _lists(table, column)
    codes, found = pd.factorize(np.array([*arms, *names], dtype=object))
    places = np.concatenate([cells.first_rows(arm), rows])[cells.first_rows(codes)]
    positions, every = cells.resolve(table, found.tolist(), places, None, case)
    return positions[arm], every


def read_options(
    table: Table, schema: Schema, offered: int | None, group: np.ndarray, arm: np.ndarray
) -> Options:
    arms, count, long = schema.arms or (), int(group.max()) + 1, schema.layout == "long"
    if long or offered is not None or schema.features or schema.available_by_arm:
        limits.within(
            count * len(arms) * max(len(schema.features), 1),
            limits.MAX_CELLS,
            f"values (decisions × arms × features) in {table.name}",
            "fit a sample of the log",
        )
    available, live = None, np.ones(len(table), bool)
    if long:
        if (again := pd.Index(group * len(arms) + arm).duplicated()).any():
            name = quoted(arms[arm[again.argmax()]])
            raise table.error(f"{name} is in this decision twice; keep one row", again.argmax())
        live = live if offered is None else cells.flags(table, offered)
        available = np.zeros((count, len(arms)), bool)
        if schema.none_implied:
            available[:, arms.index(str(schema.none))] = True
        available[group, arm] = live
    elif offered is not None:
        codes, owner, names, rows = _lists(table, offered)
        entry, found = pd.factorize(np.array(names, dtype=object))
        places = rows[cells.first_rows(entry)]
        positions, _ = cells.resolve(table, found.tolist(), places, arms, schema.case)
        sets = np.zeros((codes.max() + 1, len(arms)), bool)
        sets[owner, positions[entry]] = True
        if schema.none_implied:
            sets[:, arms.index(str(schema.none))] = True
        available = sets[codes]
    elif schema.available_by_arm:
        flagged = [name for name in arms if not (schema.none_implied and name == schema.none)]
        name = str(schema.columns["available"])
        available = np.ones((count, len(arms)), bool)
        for at, column in _arm_columns(table, name, arms, flagged, "--available-column").items():
            available[:, at] = cells.flags(table, column)
    features = {}
    for name in schema.features:
        if long:
            needed = live & (arm != (arms.index(schema.none) if schema.none else -1))
            found = _values(
                table, schema, name, [table.require(name, "--features")], needed[:, None]
            )
            features[name] = np.zeros((count, len(arms)), found.dtype)
            features[name][group, arm] = found[:, 0]
        else:
            described = [other for other in arms if other != schema.none]
            columns = _arm_columns(table, name, arms, described, "--features")
            needed = np.ones((count, len(arms)), bool) if available is None else available
            found = _values(table, schema, name, list(columns.values()), needed[:, list(columns)])
            features[name] = np.zeros((count, len(arms)), found.dtype)
            features[name][:, list(columns)] = found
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
    flag = "--context" if needed is None else "--features"
    category = header_key(name) in map(header_key, schema.categories)
    if category if schema.settled else levels.is_category(table, columns, category, flag, repeats):
        values = np.stack([levels.read(table, column) for column in columns], axis=1)
        if schema.settled:
            return values
        return levels.one_spelling(table, values, np.indices(values.shape)[0], schema.case)
    fix = f", or leave the column out of {flag}, or name it in --categories" * (not schema.settled)
    if needed is None:
        return amounts.floats(table, columns[0], False, fix)[:, None]
    if schema.none is None and not schema.settled:
        fix += "; for an option that has no features, give --none-option"
    numbers = [amounts.floats(table, at, needed[:, k], fix) for k, at in enumerate(columns)]
    return np.stack(numbers, axis=1)


def _arm_columns(
    table: Table, name: str, arms: Sequence[str], wanted: Sequence[str], flag: str
) -> dict[int, int]:
    """In the wide layout a feature has a column for each arm, such as price_air."""
    found = {}
    for arm in wanted:
        column = table.find(*spellings(name, arm), flag=flag)
        if column is None:
            hint = "; use --context for a column that describes the decision"
            raise table.error(
                f"with one row per decision, {flag} {quoted(name)} has no column for the arm "
                f"{quoted(arm)}, such as {quoted(f'{name}_{arm}')}; {table.contents()}"
                + hint
                * (flag == "--features")
            )
        found[arms.index(arm)] = column
    return found


def _context(
    table: Table, schema: Schema, name: str, group: np.ndarray, live: np.ndarray
) -> np.ndarray:
    """A decision's value may stand in any of its rows, and be missing from the others."""
    column, repeats = table.require(name, "--context"), len(group) / (group.max() + 1)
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
            f"{quoted(name)} changes within a decision; name it in --features, not --context",
            bad.argmax(),
        )
    return result
