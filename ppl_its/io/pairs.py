"""A table of pairwise preferences, turned into one row per option with a rank."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool

from ppl_its.io import cells, idle
from ppl_its.io.schema import USUAL, Schema, spellings
from ppl_its.io.table import Flags, Sheet, header_key
from ppl_its.runtime.text import listed, quoted

SIDES = {
    "a": ("a", "arm a", "option a", "model a", "left"),
    "b": ("b", "arm b", "option b", "model b", "right"),
}
WINNER = ("winner", "preferred", "preference")
_OUTCOMES = (("winner", "loser"), ("chosen", "rejected"), ("preferred", "rejected"))
_NUMBERED = ("arm", "option", "model", "generator", "system", "variant", "item", "player")
_TIE = re.compile(r"(tie|draw|equal|both ?(bad|good))( \(.*\))?|1 5")  # 1.5 is between 1 and 2.
_ADDED = {"arm": "a or b", "decision": "number of the pair", "rank": "rank in the pair"}


def with_sides(table: Sheet, schema: Schema) -> Schema:
    """With the layout "pairs" if the table has it, and with its sides if they are numbered."""
    if schema.settled or schema.layout in ("wide", "long"):
        return schema
    keys = set(map(header_key, table.headers))
    is_usual = _outcomes(table) or all(keys.intersection(names) for names in SIDES.values())
    numbered = ((f"{stem}{gap}1", f"{stem}{gap}2") for stem in _NUMBERED for gap in (" ", ""))
    sides = schema.sides or (() if is_usual else next(filter(keys.issuperset, numbered), ()))
    has_arms = schema.columns["arm"] or keys.intersection(USUAL["arm"])
    if schema.layout or schema.sides or (not has_arms and (is_usual or sides)):
        return replace(schema, layout="pairs", sides=sides)
    return schema


def side_words(schema: Schema) -> dict[str, list[str]]:
    """What a winner, or the header of a feature, may call each side."""
    if not schema.sides:
        return {side: [side] for side in SIDES}
    first, second = (set(re.findall(r"\d+|[^\W\d]+", header_key(x))) for x in schema.sides)
    words = [first - second, second - first]
    for usual in ("ab", "12"):  # Unless the headers say otherwise, as model_0 and model_1 do.
        if not all(own & {*usual, "0"} for own in words):
            words = [own - {*usual} | {word} for own, word in zip(words, usual, strict=True)]
    return {x: [*sorted(own), y] for x, own, y in zip(SIDES, words, schema.sides, strict=True)}


def side_columns(table: Sheet, schema: Schema) -> list[int]:
    """The columns of a and b. A winner's and a loser's are copied there, with their features."""
    if schema.sides:
        return [table.require(name, "side_columns") for name in schema.sides]
    for side, word in zip(SIDES, _outcomes(table), strict=False):
        _copy(table, (word,), SIDES[side])
        for name in schema.features:
            _copy(table, spellings(name, word), spellings(name, side))
    return [_column(table, names, "side_columns") for names in SIDES.values()]


def _outcomes(table: Sheet) -> tuple[str, ...]:
    """The headers of the winner and the loser, if the table has both."""
    return next(filter(set(map(header_key, table.headers)).issuperset, _OUTCOMES), ())


def _copy(table: Sheet, source: tuple[str, ...], target: tuple[str, ...]) -> None:
    if (origin := table.find(*source)) is None:
        return
    if (column := table.find(*target)) is None:
        table.append(target[0], table.take(origin).array)
    else:  # A journal's rows have sides already.
        table.fill(column, table.take(origin).array)


def _column(table: Sheet, names: tuple[str, ...], option: str) -> int:
    column = table.find(names[0])
    if column is None and (column := table.find(*names)) is None:
        cause = f"a table of pairs needs the column '{names[0]}', or `{option}`"
        raise table.error(f"{cause}; {table.contents()}")
    return column


def as_options(table: Sheet, schema: Schema, policy: Flags | None) -> Schema:
    """Give `table` two rows for each pair, and return the schema that reads them.

    `policy` flags the rows of a journal, and is None if the winners are not known yet.
    """
    table.used = set()
    sides = side_columns(table, schema)
    added: dict[str, np.ndarray] = {}
    if policy is not None:
        won = _decided(table, sides, schema, policy)
        added[_ADDED["rank"]] = np.where(won, 1.0, np.nan).ravel()
    added[_ADDED["arm"]] = np.stack([cells.filled(table, at).each() for at in sides], 1).ravel()
    added[_ADDED["decision"]] = np.arange(len(table)).repeat(2)
    for name in schema.features:
        headers = (spellings(name, *words) for words in side_words(schema).values())
        columns = [at for x in headers if (at := table.find(*x, option="features")) is not None]
        if len(columns) < 2:
            raise table.error(
                f"in a table of pairs, `features` {quoted(name)} needs the columns "
                f"{quoted(f'{name}_a')} and {quoted(f'{name}_b')}; {table.contents()}"
            )
        both = pd.concat(map(table.take, columns))
        added[name] = both.iloc[np.arange(len(both)).reshape(2, -1).T.ravel()].array
    for column in table.used:
        table.retire(column)
    table.keep(np.arange(len(table)).repeat(2))
    for header, values in added.items():
        table.append(header, values)
    roles = {role: header if header in added else "" for role, header in _ADDED.items()}
    return replace(schema, layout="long", columns=schema.columns | roles | {"chosen": ""})


def _texts(table: Sheet, column: int, schema: Schema) -> np.ndarray:
    return cells.distinct(table, column).each(str.casefold if schema.case == "merge" else str)


def _decided(
    table: Sheet, sides: list[int], schema: Schema, own: Flags
) -> Bool[np.ndarray, "rows 2"]:
    """Keep the pairs that say something, and flag the sides that won. In a tie both did."""
    names = np.stack([_texts(table, column, schema) for column in sides], axis=1)
    same = (names[:, 0] == names[:, 1]) & (names[:, 0] != "")
    if same.all():
        raise table.error("every pair has one arm on both sides; check the two columns")
    table.skip(same, "pair", " of an arm against itself")
    names, own = names[~same], own[~same]
    words = _words(table, sides, schema)
    won = np.zeros((len(table), 2), bool)
    given = schema.columns["chosen"]
    one_hot = [at for x in words if (at := table.find(*(f"winner {y}" for y in x))) is not None]
    if is_one_hot := len(one_hot) == 2 and not given:
        won = np.stack([cells.flags(table, at) for at in one_hot], axis=1)
    elif _outcomes(table) and not schema.sides:  # The side that is not the loser.
        losers = _texts(table, table.require(_outcomes(table)[1], ""), schema)
        won = (names == losers[:, None])[:, ::-1]
    if (column := table.find("winner tie", "tie", "draw")) is not None:
        won = won | cells.flags(table, column)[:, None]
    if (is_open := ~won.any(1)).any():
        if is_one_hot and table.find(*WINNER) is None:
            raise table.error("neither a winner nor a tie is marked; mark one", is_open.argmax())
        column = _column(table, (given,) if given else WINNER, "chosen_column")
        winners = cells.distinct(table, column)
        blank = winners.where(lambda x: x.lower() in cells.MISSING and x.lower() != "none")
        blank |= idle.is_declared(table, column, schema)
        blank &= is_open & ((winners.each() == "") | (winners.each() != names.T).all(0))
        table.skip(blank, "pair", " with no answer")
        won = won[~blank]
        won |= _named_winners(table, column, schema, sides, own[~blank], is_open[~blank])
    return won


def _words(table: Sheet, sides: list[int], schema: Schema) -> list[list[str]]:
    both = zip(side_words(schema).values(), sides, strict=True)
    return [[*map(header_key, (*usual, table.headers[at]))] for usual, at in both]


def _named_winners(
    table: Sheet, column: int, schema: Schema, sides: list[int], own: Flags, is_open: Flags
) -> Bool[np.ndarray, "rows 2"]:
    """In the rows that are still open. The policy's `own` rows name an arm, and never a side."""
    names = np.stack([_texts(table, at, schema) for at in sides], axis=1)
    words = _words(table, sides, schema)
    winners = _texts(table, column, schema)
    keys = cells.distinct(table, column).each(lambda x: header_key(cells.typed_name(x)))
    by_name = (names == winners[:, None]) & is_open[:, None]
    by_side = np.stack([pd.Index(keys).isin(side) & is_open & ~own for side in words], axis=1)
    named = by_name.any(1)
    sided = by_side.any(1)
    neither = (keys == header_key(schema.none)) & schema.none_implied & ~named
    tie = pd.Index(keys).isin(set(filter(_TIE.fullmatch, set(keys)))) & is_open & ~named & ~neither
    if (unknown := is_open & ~(named | sided | tie | neither)).any():
        row = unknown.argmax()
        allowed = listed([*names[row], words[0][0], words[1][0]])
        raise table.error(f"the winner is {quoted(winners[row])}; give {allowed} or 'tie'", row)
    # Where arms are called as sides are, the other rows show which of the two the column holds.
    clash = named & sided & (by_name != by_side).any(1)
    uses_sides = (sided & ~named).any()
    if clash.any() and uses_sides == (named & ~sided & ~own).any():
        cause = f"the winner {quoted(winners[clash.argmax()])} may be an arm's name or a side"
        raise table.error(f"{cause}; rename the arms that are called so", clash.argmax())
    return np.where((named & ~(clash & uses_sides))[:, None], by_name, by_side) | tie[:, None]
