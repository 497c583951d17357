"""A column as names or flags. What could be read in two ways is refused."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_its.io.table import NOT_TEXT, Table
from ppl_its.problem import limits
from ppl_its.problem.names import as_name, natural, tidy
from ppl_its.runtime.text import counted, listed, quoted

# How programs write that a value is absent, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "\\n", "none")
NO_LEVEL = "(missing)"  # what a category calls them
TRUE, FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
_FLAGS = dict.fromkeys((*TRUE, "1", "1.0", "1,0", "x"), True)
_FLAGS |= dict.fromkeys((*FALSE, "0", "0.0", "0,0", ""), False)
_ERROR = re.compile(r"#(?:REF!|DIV/0!|VALUE!|NAME\?|NUM!|NULL!|SPILL!|CALC!)")
_FLOAT = re.compile(r"-?\d{1,15}(?:\.\d+)?")


class Names(NamedTuple):
    codes: np.ndarray  # (rows,) indices into `names`
    names: list[str]


def typed_name(text: str) -> str:
    """The name that `text` has once pandas or a spreadsheet has made a number or a date of it."""
    return as_name(float(text)) if _FLOAT.fullmatch(text) else text.removesuffix(" 00:00:00")


def require_text(table: Table, texts: Iterable[str], row_of: Callable[[int], Any]) -> None:
    for at, text in enumerate(texts):
        if NOT_TEXT.search(text):
            raise table.error(
                f"{quoted(text)} holds bytes that are not text; correct it, or name the file's "
                "encoding with `encoding`",
                row_of(at),
            )
        if _ERROR.fullmatch(text):
            raise table.error(f"{quoted(text)} is a spreadsheet's error; correct it", row_of(at))


def distinct(table: Table, column: int) -> Names:
    """Each row's index into the column's distinct texts. An empty cell is ""."""
    cells = table.take(column)
    try:
        codes, values = factorized(cells)
    except (TypeError, NotImplementedError):
        row = int(np.argmin([pd.api.types.is_scalar(cell) for cell in cells]))
        header = quoted(table.headers[column])
        raise table.error(f"{header} holds several values; give one in each cell", row) from None
    texts = [as_name(value) for value in values] + [""] * bool((codes < 0).any())
    require_text(table, texts, lambda at: np.argmax(codes == at))
    merged, found = factorized(np.array(texts, dtype=object))
    return Names(merged[codes], found)


def factorized(values: pd.Series | np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """As `pandas.factorize`, which is slow for the single row of a live decision."""
    if len(values) == 1 and isinstance(text := values.tolist()[0], str):
        return np.zeros(1, np.int64), [text]
    codes, found = pd.factorize(values)
    # As Python's float, a float32 9.99 would be 9.989999771118164.
    narrow = np.asarray(found).dtype == np.float32
    return codes, list(np.asarray(found)) if narrow else found.tolist()


def filled(table: Table, column: int) -> Names:
    """As `distinct`, where no cell may be empty."""
    codes, found = distinct(table, column)
    if "" in found:
        cause = f"{quoted(table.headers[column])} is empty; fill it in or remove the row"
        raise table.error(cause, np.argmax(codes == found.index("")))
    return Names(codes, found)


def resolve(
    table: Table, texts: Any, rows: np.ndarray, known: Sequence[str] | None, case: str | None
) -> Names:
    """Where each of `texts`, which stand in `rows`, is among the `known` names, or its own."""
    codes, found = factorized(np.asarray(texts, object))
    rows = rows[first_rows(codes)]
    require_text(table, found, rows.__getitem__)
    # pandas writes the codes 1 and 2 as 1.0 and 2.0 if their column has a gap or a fraction.
    floats = (_FLOAT.fullmatch(x) and repr(float(x)) == x for x in found if x != NO_LEVEL)
    found = list(map(typed_name, found)) if known is None and all(floats) else found
    spellings: dict[str, list[str]] = {}
    for name in sorted(set(found)) if known is None else known:
        spellings.setdefault(name.casefold(), []).append(name)
    for group in spellings.values() if known is None and case != "keep" else ():
        if len(group) > 1 and case is None:
            raise table.error(
                f"{listed(group)} differ only in case; use `case='merge'` if they are the same, "
                "or `case='keep'` if they are not",
                max(rows[found.index(name)] for name in group),
            )
        del group[1:]
    names = list(known or sorted((x for group in spellings.values() for x in group), key=natural))
    if known is None:
        _note_lookalikes(table, names)
    positions, merged = {name: at for at, name in enumerate(names)}, []
    for at, name in enumerate(found):
        if name in positions:
            continue
        alike = spellings.get(name.casefold(), [])
        if len(twins := retyped(name, names)) != 1 and (case != "merge" or len(alike) != 1):
            fix = f"the arms are {listed(names, 8)}; correct it, or add it to `arms`"
            fix = f"use `case='merge'` if it is {quoted(alike[0])}" if len(alike) == 1 else fix
            raise table.error(f"unknown arm {quoted(name)}; {fix}", rows[at])
        merged += [name] * bool(alike)
        positions[name] = positions[(alike or twins)[0]]
    if merged:
        table.notes.append(f"Merged with names that differ only in case: {listed(merged)}.")
    return Names(np.array([positions[name] for name in found], np.int64)[codes], names)


def retyped(name: str, known: Sequence[str]) -> list[str]:
    """The `known` names that become `name` in a typed table, as 007 becomes 7, and 7 7.0."""
    if not name.lstrip("-")[:1].isdigit():
        return []
    return [x for x in known if typed_name(x) == name or f"{x}.0" == name]


def _note_lookalikes(table: Table, names: Sequence[str]) -> None:
    groups: dict[str, list[str]] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).split())
        plain = re.sub(r"(?<![0-9.,])0+(?=[0-9])", "", plain.rstrip(".,;:"))  # 01 is like 1,
        plain = re.sub(r"[.,]0{1,2}$|\.0+$", "", plain)  # and so is 1.0.
        groups.setdefault(plain, []).append(name)
    if alike := [name for group in groups.values() if len(group) > 1 for name in group]:
        table.doubts.append(
            f"These names look alike, but are kept apart: {listed(alike)}. "
            "If they are the same, spell them the same."
        )


def names(table: Table, column: int, known: Sequence[str] | None, case: str | None) -> Names:
    """Each row's index into the `known` names, or else into the column's own, and those names."""
    (codes, found), header = filled(table, column), quoted(table.headers[column])
    what = f"names under {header} in {table.name}"
    limits.within(len(found), limits.MAX_ARMS, what, "check that it is the right column")
    raw = [value for value in table.take(column).unique() if isinstance(value, str)]
    if joined := len(raw) - len(set(map(tidy, raw))):
        table.notes.append(
            f"In {header}, {counted(joined, 'spelling')} differed from another only in spaces or "
            "in Unicode form, and counted as the same name."
        )
    positions, every = resolve(table, found, first_rows(codes), known, case)
    return Names(positions[codes], every)


def combined(first: np.ndarray, second: np.ndarray | int = 0) -> np.ndarray:
    """One code for each pair of codes, in the order in which the pairs first occur."""
    return pd.factorize(first * (np.max(second, initial=0) + 1) + second)[0]


def first_rows(codes: np.ndarray) -> np.ndarray:
    """Where each of the codes 0, 1, ... first occurs."""
    return np.unique(codes, return_index=True)[1]


def flags(table: Table, column: int) -> np.ndarray:
    codes, found = distinct(table, column)
    for at, text in enumerate(found):
        if text.lower() not in _FLAGS:
            raise table.error(
                f"{quoted(table.headers[column])} is {quoted(text)}; use 1/0, true/false or yes/no",
                np.argmax(codes == at),
            )
    return np.array([_FLAGS[text.lower()] for text in found])[codes]
