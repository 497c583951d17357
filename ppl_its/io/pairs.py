"""A table of pairwise preferences, turned into one row per option with a rank."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ppl_its.io import cells
from ppl_its.io.schema import Schema, spellings
from ppl_its.io.table import Table, header_key
from ppl_its.io.text import quoted

SIDES = {
    "a": ("a", "arm a", "option a", "model a", "left"),
    "b": ("b", "arm b", "option b", "model b", "right"),
}
WINNER = ("winner", "preferred")
_TIES = ("tie", "draw", "equal")
_ADDED = {"arm": "a or b", "decision": "number of the pair", "rank": "rank in the pair"}


def holds_pairs(table: Table) -> bool:
    keys = set(map(header_key, table.headers))
    return all(keys.intersection(names) for names in (*SIDES.values(), WINNER))


def side_columns(table: Table) -> list[int]:
    return [_column(table, names) for names in SIDES.values()]


def _column(table: Table, names: tuple[str, ...]) -> int:
    column = table.find(names[0], flag="a header of its own")
    column = table.find(*names, flag="a header of its own") if column is None else column
    if column is None:
        raise table.error(f"a table of pairs needs the column '{names[0]}'; {table.contents()}")
    return column


def as_options(table: Table, schema: Schema, policy: np.ndarray | None) -> Schema:
    """Give `table` two rows for each pair, and return the schema that reads them.

    `policy` flags the rows of a journal, and is None if the winners are not known yet.
    """
    sides, table.used = side_columns(table), set()
    names = np.stack([_texts(table, column) for column in sides], axis=1)
    added = {_ADDED["arm"]: names, _ADDED["decision"]: np.arange(len(table)).repeat(2)}
    if policy is not None:
        given = schema.columns["chosen"]
        winner = table.require(given, "--chosen-column") if given else _column(table, WINNER)
        added[_ADDED["rank"]] = _ranks(table, winner, sides, names, schema, policy)
    for name in schema.features:
        columns = [table.find(*spellings(name, side), flag="--features") for side in SIDES]
        if None in columns:
            raise table.error(
                f"in a table of pairs, --features {quoted(name)} needs the columns "
                f"{quoted(f'{name}_a')} and {quoted(f'{name}_b')}; {table.contents()}"
            )
        both = pd.concat([table.take(at) for at in columns if at is not None])
        added[name] = both.iloc[np.arange(len(both)).reshape(2, -1).T.ravel()].array
    for column in table.used:
        table.retire(column)
    table.cells, table.short = table.cells.iloc[np.arange(len(table)).repeat(2)], None
    for header, values in added.items():
        table.append(header, values.ravel())
    roles = {role: header * (header in added) for role, header in _ADDED.items()}
    return replace(schema, layout="long", columns=schema.columns | roles | {"chosen": ""})


def _texts(table: Table, column: int) -> np.ndarray:
    codes, found = cells.filled(table, column)
    return np.array(found, dtype=object)[codes]


def _ranks(
    table: Table, column: int, sides: list[int], names: np.ndarray, schema: Schema, own: np.ndarray
) -> np.ndarray:
    """(N, 2): 1 for the winner, or for both in a tie, and else NaN."""
    winners = _texts(table, column)
    if schema.case == "merge":
        winners, names = (np.frompyfunc(str.casefold, 1, 1)(x) for x in (winners, names))
    keys = pd.Series(winners).map({x: header_key(x) for x in set(winners)})
    by_name = names == winners[:, None]
    by_side = np.stack(
        [
            keys.isin([side, header_key(table.headers[at])]) & ~own
            for side, at in zip(SIDES, sides, strict=True)
        ],
        axis=1,
    )
    named, sided = by_name.any(1), by_side.any(1)
    tie = keys.isin(_TIES).to_numpy() & ~named
    neither = keys.eq(header_key(schema.none)).to_numpy() & schema.none_implied & ~named
    if not (known := named | sided | tie | neither).all():
        row = known.argmin()
        raise table.error(
            f"the winner is {quoted(winners[row])}; give {quoted(names[row, 0])}, "
            f"{quoted(names[row, 1])}, 'a', 'b' or 'tie'",
            row,
        )
    # Where arms are called a or b, the other rows show whether the column holds names or sides.
    clash = named & sided & (by_name != by_side).any(1)
    uses_names, uses_sides = (named & ~sided & ~own).any(), (sided & ~named).any()
    if clash.any() and uses_names == uses_sides:
        raise table.error(
            f"the winner {quoted(winners[clash.argmax()])} may be an arm's name or a side; "
            "rename the arms that are called 'a' or 'b'",
            clash.argmax(),
        )
    won = np.where((named & ~(clash & uses_sides))[:, None], by_name, by_side)
    return np.where(won | tie[:, None], 1.0, np.nan)
