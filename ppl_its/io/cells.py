"""A column as names, flags or numbers. What could be read in two ways is refused."""

import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.io.table import Table, tidy
from ppl_its.io.text import counted, listed, quoted

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
_TRUE, _FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
_FLAGS = dict.fromkeys((*_TRUE, "1", "1.0", "1,0", "x"), True)
_FLAGS |= dict.fromkeys((*_FALSE, "0", "0.0", "0,0", ""), False)
_UNITS = "[$€£¥₹%]"
_LARGEST = 1e100  # Sums of squares must stay finite.


def as_name(value: Any) -> str:
    """Names are always text, so that a number is the same name in every file format."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return tidy(str(value))


def natural(name: str) -> tuple[list[Any], str]:
    """A sorting key that puts A2 before A10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    digits = [part.lstrip("0") for part in parts]
    return [(len(digits[i]), digits[i]) if i % 2 else part for i, part in enumerate(parts)], name


def distinct(table: Table, column: int) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the column's distinct texts. An empty cell is ""."""
    cells = table.take(column)
    try:
        codes, values = pd.factorize(cells)
    except (TypeError, NotImplementedError):
        row = int(np.argmin([pd.api.types.is_scalar(cell) for cell in cells]))
        header = quoted(table.headers[column])
        raise table.error(f"{header} holds several values; give one in each cell", row) from None
    texts = [as_name(value) for value in values.tolist()] + [""] * bool((codes < 0).any())
    merged, found = pd.factorize(np.array(texts, dtype=object))
    return merged[codes], found.tolist()


def filled(table: Table, column: int) -> tuple[np.ndarray, list[str]]:
    """As `distinct`, where no cell may be empty."""
    codes, found = distinct(table, column)
    if "" in found:
        raise table.error(
            f"{quoted(table.headers[column])} is empty; fill it in or remove the row",
            np.argmax(codes == found.index("")),
        )
    return codes, found


def resolve(
    table: Table,
    found: Sequence[str],
    rows: np.ndarray,
    known: Sequence[str] | None,
    case: str | None,
) -> tuple[np.ndarray, list[str]]:
    """Where each name `found` (first in `rows`) is among the `known` ones, or else in order."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(found) if known is None else known:
        spellings.setdefault(name.casefold(), []).append(name)
    names = list(known or found)
    if known is None and case != "keep":
        for group in spellings.values():
            if len(group) > 1 and case is None:
                raise table.error(
                    f"{listed(group)} differ only in case; use --case merge if they are the same, "
                    "or --case keep if they are not",
                    max(rows[found.index(name)] for name in group),
                )
            del group[1:]
        names = [group[0] for group in spellings.values()]
    if known is None:
        names.sort(key=natural)
        _note_lookalikes(table, names)
    positions = {name: at for at, name in enumerate(names)}
    result, merged = np.empty(len(found), np.int64), []
    for at, name in enumerate(found):
        if name not in positions:
            alike = spellings.get(name.casefold(), [])
            if case != "merge" or len(alike) != 1:
                fix = f"the arms are {listed(names, 8)}; correct it, or add it to --arms"
                if len(alike) == 1:
                    fix = f"use --case merge if it is {quoted(alike[0])}"
                raise table.error(f"unknown arm {quoted(name)}; {fix}", rows[at])
            merged.append(name)
            name = alike[0]
        result[at] = positions[name]
    if merged:
        table.notes.append(f"Merged with names that differ only in case: {listed(merged)}.")
    return result, names


def _note_lookalikes(table: Table, names: Sequence[str]) -> None:
    groups: dict[str, list[str]] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).split())
        groups.setdefault(plain.rstrip(".,;:").removesuffix(".0"), []).append(name)
    if alike := [name for group in groups.values() if len(group) > 1 for name in group]:
        table.doubts.append(
            f"These names look alike, but are kept apart: {listed(alike)}. "
            "If they are the same, spell them the same."
        )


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


def floats(table: Table, column: int, needed: np.ndarray | bool, fix: str = "") -> np.ndarray:
    """A column's numbers, with NaN for what is missing. The `needed` rows must have one."""
    cells, header = table.take(column), quoted(table.headers[column])
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(float, na_value=np.nan)
    else:
        values, typed = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
        if not isinstance(cells.dtype, pd.StringDtype):
            # A cell that is a number already has no decimal mark to be in doubt about.
            objects = cells.to_numpy(object)
            typed = np.fromiter(map(_is_number, objects), bool, len(cells))
            values[typed] = objects[typed].astype(float)
        (rows,) = np.nonzero(~typed & cells.notna().to_numpy())
        if len(rows):
            text = cells.iloc[rows].astype(str).astype("string[pyarrow]").set_axis(rows)
            parsed = _parse(table, header, text, fix)
            values[parsed.index] = parsed
    if (bad := np.abs(values) > _LARGEST).any():
        row = bad.argmax()
        raise table.error(
            f"{header} is {values[row]:g}; it must be finite, and within ±{_LARGEST:g}", row
        )
    if (bad := np.isnan(values) & needed).any():
        raise table.error(f"{header} has no value; fill it in{fix}", bad.argmax())
    return values


def _is_number(cell: Any) -> bool:
    if isinstance(cell, int):
        return abs(cell) < _LARGEST
    return isinstance(cell, numbers.Real | np.bool_)


def _pattern(decimal: str) -> str:
    point, group = re.escape(decimal), "[" + ",."[decimal == ","] + " '’\xa0\u202f]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    return rf"[+-]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+|inf|infinity)(?:e[+-]?[0-9]+)?"


def _parse(table: Table, header: str, cells: pd.Series, fix: str) -> pd.Series:
    """The numbers in `cells`, whose index holds positions in the table."""
    text = cells.str.strip().str.lower().str.replace("−", "-", regex=False)
    text = text[~text.isin(MISSING)]
    if text.isin((*_TRUE, *_FALSE, "0", "1")).all():
        return text.isin((*_TRUE, "1")).astype(float)
    if unit := re.search(_UNITS, text.iloc[0]):
        sign = re.escape(unit.group())
        if text.str.contains(rf"^[+-]?{sign}|{sign}$").all():
            text = text.str.replace(f"[ \xa0]?{sign}[ \xa0]?", "", regex=True)
            table.notes.append(f"The {unit.group()} sign in {header} is dropped.")
    fits = {mark: text.str.fullmatch(_pattern(mark)).to_numpy(bool) for mark in ".,"}

    def refuse(rows: np.ndarray, cause: str) -> Exception:
        row = text.index[rows.argmax()]
        return table.error(f"{header} is {quoted(cells[row])}, {cause}", row)

    if not (either := fits["."] | fits[","]).all():
        raise refuse(~either, f"which is not a number; correct it{fix}")
    mark = table.decimal or max(fits, key=lambda mark: fits[mark].sum())
    if not fits[mark].all():
        source = "--decimal" if table.decimal else "other rows"
        raise refuse(~fits[mark], f"but by {source} the decimal mark is '{mark}'; use one mark")
    if table.decimal is None:
        if fits["."].all() and fits[","].all():
            doubt = "which may have a decimal or a thousands mark; give --decimal . or --decimal ,"
            commas, points = (text.str.contains(m, regex=False).to_numpy(bool) for m in ",.")
            if commas.any() or (points.any() and table.delimiter == ";"):
                raise refuse(commas | points, doubt)
            if points.any():
                table.doubtful_point = refuse(points, doubt)
        elif mark == ",":
            table.has_decimal_commas = True
            table.notes.append(f"{header} is read with decimal commas.")
        if table.has_decimal_commas and table.doubtful_point:
            raise table.doubtful_point
    text = text.str.replace("[" + ",."[mark == ","] + " '’\xa0\u202f+]", "", regex=True)
    return text.str.replace(",", ".", regex=False).astype("float64[pyarrow]").astype(float)


def note_trimmed(table: Table, column: int) -> None:
    """Say so if names were joined that look the same but were spelled differently."""
    raw = [value for value in table.take(column).dropna().unique() if isinstance(value, str)]
    if joined := len(raw) - len(set(map(tidy, raw))):
        table.notes.append(
            f"In {quoted(table.headers[column])}, {counted(joined, 'spelling')} differed from "
            "another only in spaces or in Unicode form, and counted as the same name."
        )
