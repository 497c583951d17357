"""What was on offer at each decision: availability, features and context."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io import amounts, cells
from ppl_its.io.schema import Schema
from ppl_its.io.table import Table
from ppl_its.io.text import quoted
from ppl_its.problem import limits


class Options(NamedTuple):
    """What was on offer at N decisions, in the user's units."""

    decisions: int  # N
    available: np.ndarray | None  # (N, K)
    features: dict[str, np.ndarray]  # each (N, K)
    context: dict[str, np.ndarray]  # each (N,)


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
    spelling, spellings = pd.factorize(entries)
    names = np.array([cells.as_name(name) for name in spellings], dtype=object)[spelling]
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
        available[group, arm] = live
    elif offered is not None:
        codes, owner, names, rows = _lists(table, offered)
        entry, found = pd.factorize(np.array(names, dtype=object))
        places = rows[cells.first_rows(entry)]
        positions, _ = cells.resolve(table, found.tolist(), places, arms, schema.case)
        sets = np.zeros((codes.max() + 1, len(arms)), bool)
        sets[owner, positions[entry]] = True
        available = sets[codes]
    elif schema.available_by_arm:
        columns = _arm_columns(table, str(schema.columns["available"]), arms, "--available-column")
        available = np.stack([cells.flags(table, column) for column in columns], axis=1)
    features = {}
    for name in schema.features:
        values = features[name] = np.zeros((count, len(arms)))
        if long:
            column = table.require(name, "--features")
            values[group, arm] = amounts.floats(table, column, live, _leave_out("--features"))
        else:
            for at, column in enumerate(_arm_columns(table, name, arms, "--features")):
                needed = True if available is None else available[:, at]
                values[:, at] = amounts.floats(table, column, needed, _leave_out("--features"))
    context = {name: _context(table, name, group, live) for name in schema.context}
    everything = available is None or available.all()
    return Options(count, None if everything else available, features, context)


def _leave_out(flag: str) -> str:
    return f", or leave the column out of {flag}"


def _arm_columns(table: Table, name: str, arms: Sequence[str], flag: str) -> list[int]:
    """In the wide layout a feature has a column for each arm, such as price_air."""
    found = []
    for arm in arms:
        column = table.find(f"{name}_{arm}", f"{arm}_{name}", f"{name}{arm}", flag=flag)
        if column is None:
            hint = "; use --context for a column that describes the decision"
            raise table.error(
                f"with one row per decision, {flag} {quoted(name)} has no column for the arm "
                f"{quoted(arm)}, such as {quoted(f'{name}_{arm}')}; {table.contents()}"
                + hint
                * (flag == "--features")
            )
        found.append(column)
    return found


def _context(table: Table, name: str, group: np.ndarray, live: np.ndarray) -> np.ndarray:
    values = amounts.floats(table, table.require(name, "--context"), live, _leave_out("--context"))
    result = np.zeros(group.max() + 1)
    (rows,) = np.nonzero(live)
    present, first = np.unique(group[rows], return_index=True)
    result[present] = values[rows[first]]
    if (bad := live & (values != result[group])).any():
        raise table.error(
            f"{quoted(name)} changes within a decision; name it in --features, not --context",
            bad.argmax(),
        )
    return result
