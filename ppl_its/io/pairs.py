"""A table of pairwise preferences, turned into one row per option with a rank."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from ppl_its.io import cells
from ppl_its.io.schema import USUAL, Schema, spellings
from ppl_its.io.table import Table, header_key
from ppl_its.runtime.text import counted, listed, quoted

SIDES = {
    "a": ("a", "arm a", "option a", "model a", "left"),
    "b": ("b", "arm b", "option b", "model b", "right"),
}
WINNER = ("winner", "preferred")
_OUTCOMES = (("winner", "loser"), ("chosen", "rejected"), ("preferred", "rejected"))
_TIE = re.compile(r"(tie|draw|equal|both ?(bad|good))( \(.*\))?")
_ADDED = {"arm": "a or b", "decision": "number of the pair", "rank": "rank in the pair"}


def holds_pairs(table: Table, schema: Schema) -> bool:
    if schema.layout is not None or schema.columns["arm"]:
        return schema.layout == "pairs"
    keys = set(map(header_key, table.headers))
    sided = all(keys.intersection(names) for names in SIDES.values())
    return keys.isdisjoint(USUAL["arm"]) and (sided or any(map(keys.issuperset, _OUTCOMES)))


def side_columns(table: Table, schema: Schema) -> list[int]:
    """The columns of a and b. A winner's and a loser's are copied there, with their features."""
    if words := _outcomes(table):
        for side, word in zip(SIDES, words, strict=True):
            _copy(table, (word,), SIDES[side])
            for name in schema.features:
                _copy(table, spellings(name, word), spellings(name, side))
    return [_column(table, names) for names in SIDES.values()]


def _outcomes(table: Table) -> tuple[str, str] | None:
    """The headers of the winner and the loser, if the table has both."""
    return next((x for x in _OUTCOMES if set(x) <= set(map(header_key, table.headers))), None)


def _copy(table: Table, source: tuple[str, ...], target: tuple[str, ...]) -> None:
    if (origin := table.find(*source)) is not None:
        values, column = table.take(origin).array, table.find(*target)
        if column is None:
            table.append(target[0], values)
        else:  # A journal's rows have sides already.
            table.fill(column, values)


def _column(table: Table, names: tuple[str, ...]) -> int:
    column = table.find(names[0])
    if column is None and (column := table.find(*names)) is None:
        raise table.error(f"a table of pairs needs the column '{names[0]}'; {table.contents()}")
    return column


def as_options(table: Table, schema: Schema, policy: np.ndarray | None) -> Schema:
    """Give `table` two rows for each pair, and return the schema that reads them.

    `policy` flags the rows of a journal, and is None if the winners are not known yet.
    """
    table.used = set()
    sides = side_columns(table, schema)
    for column in sides:
        cells.filled(table, column)
    names = np.stack([_texts(table, column, schema) for column in sides], axis=1)
    if policy is not None and (same := names[:, 0] == names[:, 1]).any():
        if same.all():
            raise table.error("every pair has one arm on both sides; check the two columns")
        table.notes.append(f"Skipped {counted(same.sum(), 'pair')} of an arm against itself.")
        table.keep(~same)
        names, policy = names[~same], policy[~same]
    shown = np.stack([table.take(column).to_numpy(object) for column in sides], axis=1)
    added = {_ADDED["arm"]: shown.ravel(), _ADDED["decision"]: np.arange(len(table)).repeat(2)}
    if policy is not None:
        won = _won(table, sides, names, schema, policy)
        added[_ADDED["rank"]] = np.where(won, 1.0, np.nan).ravel()
    for name in schema.features:
        columns = [table.find(*spellings(name, side), option="features") for side in SIDES]
        if None in columns:
            raise table.error(
                f"in a table of pairs, `features` {quoted(name)} needs the columns "
                f"{quoted(f'{name}_a')} and {quoted(f'{name}_b')}; {table.contents()}"
            )
        both = pd.concat([table.take(at) for at in columns if at is not None])
        added[name] = both.iloc[np.arange(len(both)).reshape(2, -1).T.ravel()].array
    for column in table.used:
        table.retire(column)
    table.keep(np.arange(len(table)).repeat(2))
    for header, values in added.items():
        table.append(header, values)
    roles = {role: header * (header in added) for role, header in _ADDED.items()}
    return replace(schema, layout="long", columns=schema.columns | roles | {"chosen": ""})


def _texts(table: Table, column: int, schema: Schema) -> np.ndarray:
    codes, found = cells.distinct(table, column)
    return np.array([x.casefold() if schema.case == "merge" else x for x in found], object)[codes]


def _won(
    table: Table, sides: list[int], names: np.ndarray, schema: Schema, own: np.ndarray
) -> np.ndarray:
    """(N, 2): whether each side won. In a tie both did. The policy's `own` rows name an arm."""
    words = [(x, header_key(table.headers[at])) for x, at in zip(SIDES, sides, strict=True)]
    won = np.zeros((len(table), 2), bool)
    given, outcomes = schema.columns["chosen"], _outcomes(table)
    one_hot = [None if given else table.find(*(f"winner {x}" for x in side)) for side in words]
    if None not in one_hot:
        won = np.stack([cells.flags(table, at) for at in one_hot if at is not None], axis=1)
    elif outcomes:  # The side that is not the loser.
        losers = _texts(table, _column(table, outcomes[1:]), schema)
        won = (names == losers[:, None])[:, ::-1]
    if (column := table.find("winner tie", "tie", "draw")) is not None:
        won = won | cells.flags(table, column)[:, None]
    if (flagged := won.any(1)).all():
        return won
    if None not in one_hot and table.find(*WINNER) is None:
        raise table.error("neither a winner nor a tie is marked; mark one", flagged.argmin())
    column = table.require(given, "chosen_column") if given else _column(table, WINNER)
    winners = _texts(table, column, schema)
    keys = pd.Series(winners).map({x: header_key(x) for x in set(winners)})
    by_name = names == winners[:, None]
    by_side = np.stack([keys.isin(side) & ~own for side in words], axis=1)
    named, sided = by_name.any(1) & ~flagged, by_side.any(1) & ~flagged
    neither = keys.eq(header_key(schema.none)).to_numpy() & schema.none_implied & ~named
    tie = keys.isin(list(filter(_TIE.fullmatch, set(keys)))).to_numpy() & ~named & ~neither
    if not (known := flagged | named | sided | tie | neither).all():
        row = known.argmin()
        raise table.error(
            f"the winner is {quoted(winners[row])}; give {listed(names[row])}, 'a', 'b' or 'tie'",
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
    said = np.where((named & ~(clash & uses_sides))[:, None], by_name, by_side) | tie[:, None]
    return np.where(flagged[:, None], won, said)
