"""A column as names or flags. What could be read in two ways is refused."""

import ast
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from ppl_its.io.table import NOT_TEXT, Codes, Flags, Sheet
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
    codes: Codes  # indices into `names`
    names: list[str]

    def at(self, row: int | np.integer) -> str:
        return self.names[self.codes[row]]

    def where(self, test: Callable[[str], object]) -> Flags:
        return np.array([bool(test(name)) for name in self.names])[self.codes]

    def each(self, change: Callable[[str], object] = str) -> np.ndarray:
        """(rows,): each row's name, or what `change` makes of it."""
        return np.array(list(map(change, self.names)), object)[self.codes]


def typed_name(text: str) -> str:
    """The name that `text` has once pandas or a spreadsheet has made a number or a date of it."""
    return as_name(float(text)) if _FLOAT.fullmatch(text) else text.removesuffix(" 00:00:00")


def require_text(table: Sheet, texts: Iterable[str], row_of: Callable[[int], int]) -> None:
    for at, text in enumerate(texts):
        if NOT_TEXT.search(text):
            raise table.error(
                f"{quoted(text)} holds bytes that are not text; correct it, or name the file's "
                "encoding with `encoding`",
                row_of(at),
            )
        if _ERROR.fullmatch(text):
            raise table.error(f"{quoted(text)} is a spreadsheet's error; correct it", row_of(at))


def distinct(table: Sheet, column: int) -> Names:
    """Each row's index into the column's distinct texts. An empty cell is ""."""
    cells = table.take(column)
    try:
        codes, values = factorized(cells)
    except (TypeError, NotImplementedError):
        row = int(np.argmin([pd.api.types.is_scalar(cell) for cell in cells]))
        cause = f"{table.title(column)} holds several values; give one in each cell"
        raise table.error(cause, row) from None
    texts = list(map(as_name, values))
    if (codes < 0).any():  # The code of a missing value is -1, which then points to this.
        texts.append("")
    require_text(table, texts, lambda at: int(np.argmax(codes == at)))
    merged, found = factorized(np.array(texts, dtype=object))
    return Names(merged[codes], found)


def factorized(values: pd.Series | np.ndarray) -> tuple[Codes, list]:
    """As `pandas.factorize`, which is slow for the single row of a live decision."""
    if len(values) == 1 and isinstance(text := values.tolist()[0], str):
        return np.zeros(1, np.int64), [text]
    codes, found = pd.factorize(values)
    # As Python's float, a float32 9.99 would be 9.989999771118164.
    narrow = np.asarray(found).dtype == np.float32
    return codes, list(np.asarray(found)) if narrow else found.tolist()


def filled(table: Sheet, column: int) -> Names:
    """As `distinct`, where no cell may be empty."""
    codes, found = distinct(table, column)
    if "" in found:
        cause = f"{table.title(column)} is empty; fill it in or remove the row"
        raise table.error(cause, np.argmax(codes == found.index("")))
    return Names(codes, found)


def resolve(
    table: Sheet, texts: ArrayLike, rows: Codes, known: Sequence[str] | None, case: str | None
) -> Names:
    """Where each of `texts`, which stand in `rows`, is among the `known` names, or its own."""
    codes, found = factorized(np.asarray(texts, object))
    rows = rows[first_rows(codes)]
    require_text(table, found, rows.__getitem__)
    if known is None:
        # pandas writes the codes 1 and 2 as 1.0 and 2.0 if their column has a gap or a fraction.
        if all(_FLOAT.fullmatch(x) and repr(float(x)) == x for x in found if x != NO_LEVEL):
            found = list(map(typed_name, found))
        known = _own_names(table, found, rows, case)
    spellings = _by_case(known)
    positions = {name: at for at, name in enumerate(known)}
    merged = []
    for name, row in zip(found, rows, strict=True):
        if name in positions:
            continue
        alike = spellings.get(name.casefold(), [])
        if len(twins := retyped(name, known)) != 1 and (case != "merge" or len(alike) != 1):
            fix = f"the arms are {listed(known, 8)}; correct it, or add it to `arms`"
            fix = f"use `case='merge'` if it is {quoted(alike[0])}" if len(alike) == 1 else fix
            raise table.error(f"unknown arm {quoted(name)}; {fix}", row)
        if alike:
            merged.append(name)
        positions[name] = positions[(alike or twins)[0]]
    if merged:
        table.notes.append(f"Merged with names that differ only in case: {listed(merged)}.")
    return Names(np.array([positions[name] for name in found], np.int64)[codes], list(known))


def _own_names(table: Sheet, found: list[str], rows: Codes, case: str | None) -> list[str]:
    """In their natural order, and in one spelling each unless the case is kept."""
    groups = _by_case(sorted(set(found))).values()
    if case is None and (group := next((x for x in groups if len(x) > 1), None)):
        raise table.error(
            f"{listed(group)} differ only in case; use `case='merge'` if they are the same, "
            "or `case='keep'` if they are not",
            max(rows[found.index(name)] for name in group),
        )
    names = sorted(set(found) if case == "keep" else (x[0] for x in groups), key=natural)
    _note_lookalikes(table, names)
    return names


def _by_case(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(name.casefold(), []).append(name)
    return groups


def retyped(name: str, known: Sequence[str]) -> list[str]:
    """The `known` names that become `name` in a typed table, as 007 becomes 7, and 7 7.0."""
    if not name.lstrip("-")[:1].isdigit():
        return []
    return [x for x in known if typed_name(x) == name or f"{x}.0" == name]


def _note_lookalikes(table: Sheet, names: Sequence[str]) -> None:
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


def names(table: Sheet, column: int, known: Sequence[str] | None, case: str | None) -> Names:
    """Each row's index into the `known` names, or else into the column's own, and those names."""
    codes, found = filled(table, column)
    header = table.title(column)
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


def combined(*parts: Codes) -> Codes:
    """One code for each combination of codes, in the order in which those first occur."""
    codes = np.zeros(len(parts[0]), np.int64)
    for part in parts:
        codes = pd.factorize(codes * (part.max(initial=0) + 1) + part)[0]
    return codes


def equal_rows(*columns: pd.Series) -> Codes:
    """One code for the rows that are equal in all these columns, whose cells may hold anything."""
    parts = []
    for column in columns:
        if column.dtype.kind == "O" and not isinstance(column.dtype, pd.StringDtype):
            column = column.astype(object).map(ascii)  # A list has no hash.
        parts.append(pd.factorize(column, use_na_sentinel=False)[0])
    return reduce(combined, parts)


def first_rows(codes: Codes) -> Int[np.ndarray, " codes"]:
    """Where each of the codes 0, 1, ... first occurs."""
    rows = np.full(codes.max(initial=-1) + 1, len(codes))
    np.minimum.at(rows, codes, np.arange(len(codes)))  # Several times faster than `np.unique`.
    return rows


def flags(table: Sheet, column: int, fix: str = "") -> Flags:
    found = distinct(table, column)
    if (bad := found.where(lambda text: text.lower() not in _FLAGS)).any():
        cause = f"is {quoted(found.at(bad.argmax()))}; use 1/0, true/false or yes/no{fix}"
        raise table.error(f"{table.title(column)} {cause}", bad.argmax())
    return found.where(lambda text: _FLAGS[text.lower()])


def entries(cell: str, mark: str) -> list[str]:
    """Of a|b, or of a list as Python, JSON, NumPy or PostgreSQL print it."""
    if not (inner := re.fullmatch(r"\[([^|]*)\]|\{([^|]*)\}|\(([^|()]*,[^|()]*)\)", cell)):
        return cell.split(mark)
    text = inner[inner.lastindex or 0]
    bare = r"[^,;\s][^,;]*" if re.search("[,;]", text) or cell[0] == "{" else r"\S+"
    found = re.findall(rf"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|{bare}""", text)
    try:
        return [ast.literal_eval(x) if x[0] in "'\"" else x for x in found]
    except (SyntaxError, ValueError):
        return cell.split(mark)
