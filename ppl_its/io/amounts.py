"""A column as numbers. What could be read in two ways is refused."""

import numbers
import re
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.io.cells import FALSE, MISSING, TRUE, as_text, require_text
from ppl_its.io.table import Table
from ppl_its.io.text import quoted

_UNITS = "[$€£¥₹%]"
_SPACE = "[ \xa0\u202f]"
_LARGEST = 1e100  # Sums of squares must stay finite.


def floats(table: Table, column: int, needed: np.ndarray | bool, fix: str = "") -> np.ndarray:
    """A column's numbers, with NaN for what is missing. The `needed` rows must have one."""
    cells, header = table.take(column), quoted(table.headers[column])
    if cells.dtype.kind in "biuf":
        plain = isinstance(cells.dtype, np.dtype)  # Looking for pandas' own NA takes time.
        values = cells.to_numpy(float) if plain else cells.to_numpy(float, na_value=np.nan)
    else:
        values, typed = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
        if not isinstance(cells.dtype, pd.StringDtype):
            # A cell that is a number already has no decimal mark to be in doubt about.
            objects = cells.to_numpy(object)
            typed = np.fromiter(map(_is_number, objects), bool, len(cells))
            values[typed] = objects[typed].astype(float)
        (rows,) = np.nonzero(~typed & cells.notna().to_numpy())
        if len(rows):
            text = cells.iloc[rows]
            if not isinstance(text.dtype, pd.StringDtype):
                texts = list(map(as_text, text))
                require_text(table, texts, rows.__getitem__)
                text = pd.Series(texts)
            text = text.astype("string[pyarrow]").set_axis(rows)
            parsed = _parse(table, header, text, pd.Series(values).dropna(), fix)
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
    return isinstance(cell, numbers.Real | Decimal | np.bool_)


def _pattern(decimal: str) -> str:
    point, group = re.escape(decimal), "[" + ",."[decimal == ","] + " '’\xa0\u202f]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
    return rf"[+-]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+|inf|infinity)(?:e[+-]?[0-9]+)?"


def _parse(table: Table, header: str, cells: pd.Series, typed: pd.Series, fix: str) -> pd.Series:
    """The numbers in the text `cells`, in a column whose `typed` cells are numbers already.

    The index of each holds positions in the table.
    """
    text = cells.str.strip().str.lower().str.replace("−", "-", regex=False)
    text = text[~text.isin(MISSING)]
    if text.isin((*TRUE, *FALSE, "0", "1")).all() or text.eq("x").all():
        return text.isin((*TRUE, "1", "x")).astype(float)

    def refuse(rows: np.ndarray, cause: str) -> Exception:
        row = text.index[rows.argmax()]
        return table.error(f"{header} is {quoted(cells[row])}, {cause}", row)

    unit, signed = "", text.str.contains(_UNITS).to_numpy(bool)
    if signed.any():
        unit = re.findall(_UNITS, text.iloc[signed.argmax()])[0]
        sign = f"{_SPACE}*{re.escape(unit)}{_SPACE}*"
        text = text.str.replace(f"^([+-]?){sign}", r"\1", regex=True)
        text = text.str.replace(f"{sign}$", "", regex=True)
        if (other := text.str.contains(_UNITS.replace(unit, "")).to_numpy(bool)).any():
            raise refuse(other, f"which is not a number in {unit} as others are; use one unit")
        table.notes.append(f"The {unit} sign in {header} is dropped.")
    fits = {mark: text.str.fullmatch(_pattern(mark)).to_numpy(bool) for mark in ".,"}
    if not (either := fits["."] | fits[","]).all():
        raise refuse(~either, f"which is not a number; correct it{fix}")
    mark = table.decimal or max(fits, key=lambda mark: fits[mark].sum())
    if not fits[mark].all():
        source = "--decimal" if table.decimal else "other rows"
        raise refuse(~fits[mark], f"but by {source} the decimal mark is '{mark}'; use one mark")
    digits = text.str.replace("[" + ",."[mark == ","] + " '’\xa0\u202f+]", "", regex=True)
    values = digits.str.replace(",", ".", regex=False).astype("float64[pyarrow]").astype(float)
    if unit == "%" and (bare := pd.concat([typed, values[~signed]]).ne(0)).any():
        raise table.error(
            f"{header} is a plain number here, but text with a % sign in row "
            f"{table.row(text.index[signed.argmax()])}, so the two may differ by a factor of 100; "
            "write them all in one way",
            bare[bare].index.min(),
        )
    if table.decimal is None:
        if fits["."].all() and fits[","].all():
            doubt = "which may have a decimal or a thousands mark; give --decimal . or --decimal ,"
            commas, points = (text.str.contains(m, regex=False).to_numpy(bool) for m in ",.")
            if commas.any():
                raise refuse(commas | points, doubt)
            if points.any():
                # Three decimals are odd in money, and odd beside a 950. Odder still is 1.200
                # there, since what writes that 0 would write 950.000 too.
                hundreds = pd.concat([typed, values[~points]]).abs().ge(100).any()
                money, padded = unit not in ("", "%"), text[points].str.endswith("0").any()
                if table.delimiter == ";" or unit == "€" or (hundreds and (money or padded)):
                    raise refuse(points, doubt)
                table.doubtful_point = refuse(points, doubt)
                if hundreds or money:
                    table.doubts.append(f"{table.doubtful_point} (it is read as a decimal point).")
        elif mark == ",":
            table.has_decimal_commas = True
            table.notes.append(f"{header} is read with decimal commas.")
        if table.has_decimal_commas and table.doubtful_point:
            raise table.doubtful_point
    return values
