"""A column as numbers. What could be read in two ways is refused."""

import numbers
import re
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.io.cells import FALSE, MISSING, TRUE, require_text
from ppl_its.io.table import Table
from ppl_its.problem.names import as_text
from ppl_its.runtime.text import quoted

_UNITS = "[$€£¥₹%]"
_SPACE = "[ \xa0\u202f]"
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，－％￥", "0123456789.,-%¥")
_LARGEST = 1e100  # Sums of squares must stay finite.
# What is meant as a number, whether or not its marks and signs make one.
NUMBER = re.compile(
    r"[(+\-−$€£¥₹\s]*(?:[.,]?\d[\d.,'’\s]*(?:e[+-]?\d+)?|inf(?:inity)?)[)$€£¥₹%\s]*[-−]?[$€£¥₹\s]*"
)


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
        if len(rows := np.flatnonzero(~typed & cells.notna().to_numpy())):
            text = cells.iloc[rows]
            if not isinstance(text.dtype, pd.StringDtype):
                require_text(table, text := list(map(as_text, text)), rows.__getitem__)
            text = pd.Series(text, dtype="string[pyarrow]").set_axis(rows)
            parsed = _parse(table, header, text, pd.Series(values).dropna(), fix)
            values[parsed.index] = parsed
    if (bad := np.abs(values) > _LARGEST).any():
        cause = f"{header} is {values[bad][0]:g}; it must be finite, and within ±{_LARGEST:g}"
        raise table.error(cause, bad.argmax())
    if (bad := np.isnan(values) & needed).any():
        raise table.error(f"{header} has no value; fill it in{fix}", bad.argmax())
    return values


def optional(table: Table, column: int | None) -> np.ndarray:
    """As `floats`, where any cell, or the whole column, may be missing."""
    if column is None:
        return np.full(len(table), np.nan)
    return floats(table, column, False, ", or leave the cell empty")


def _is_number(cell: Any) -> bool:
    if isinstance(cell, int):
        return abs(cell) < _LARGEST
    return isinstance(cell, numbers.Real | Decimal | np.bool_)


def _thousands(decimal: str) -> str:
    return "[" + ",."[decimal == ","] + " '’\xa0\u202f]"


def _pattern(decimal: str) -> str:
    point = re.escape(decimal)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{_thousands(decimal)}[0-9]{{3}})+)"
    return rf"[+-]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+|inf|infinity)(?:e[+-]?[0-9]+)?"


def _parse(table: Table, header: str, cells: pd.Series, typed: pd.Series, fix: str) -> pd.Series:
    """The numbers in the text `cells`, in a column whose `typed` cells are numbers already.

    The index of each holds positions in the table.
    """
    text = cells.str.strip().str.lower().str.replace("−", "-", regex=False)
    text = text[~text.isin(MISSING)]
    if text.isin((*TRUE, *FALSE, "0", "1")).all() or text.eq("x").all():
        return text.isin((*TRUE, "1", "x")).astype(float)

    def where(pattern: str) -> np.ndarray:
        return text.str.contains(pattern).to_numpy(bool)

    def refusal(rows: np.ndarray, cause: str) -> Any:
        row = text.index[rows.argmax()]
        return table.error(f"{header} is {quoted(cells[row])}, {cause}", row)

    unit, form = "", table.form
    if where("[０-９]").any():
        text = text.str.translate(_FULL_WIDTH)
    if (signed := where(_UNITS)).any():
        unit = re.findall(_UNITS, text.iloc[signed.argmax()])[0]
        sign = f"{_SPACE}*{re.escape(unit)}{_SPACE}*"
        text = text.str.replace(f"^([(+-]?){sign}|{sign}([)-]?)$", r"\1\2", regex=True)
        if (other := where(_UNITS.replace(unit, ""))).any():
            raise refusal(other, f"which is not a number in {unit} as others are; use one unit")
        meaning = "makes 5% 0.05" if unit == "%" else "is dropped"
        table.notes.append(f"The {unit} sign in {header} {meaning}.")
    if where(r"[)-]$").any():  # Accountants write -5 as (5) or 5-.
        text = text.str.replace(r"^\( *(.*?) *\)$|^(.*)-$", r"-\1\2", regex=True)
    fits = {mark: text.str.fullmatch(_pattern(mark)).to_numpy(bool) for mark in ".,"}
    if not (either := fits["."] | fits[","]).all():
        raise refusal(~either, f"which is not a number; correct it{fix}")
    # Such as 1.250, which in later rows means what it would have meant in the log.
    ambiguous = fits["."] & fits[","] & (marked := where("[.,]"))
    given = form.decimal or (form.log_decimal if ambiguous.any() else None)
    mark = given or max(fits, key=lambda mark: fits[mark].sum())
    if not fits[mark].all():
        source = "`decimal`" if form.decimal else "the log" if given else "other rows"
        raise refusal(~fits[mark], f"but by {source} the decimal mark is '{mark}'; use one mark")
    digits = text.str.replace(f"{_thousands(mark)}|\\+", "", regex=True).str.replace(",", ".")
    values = digits.astype("float64[pyarrow]").astype(float)
    if unit == "%" and (bare := pd.concat([typed, values[~signed]]).ne(0)).any():
        raise table.error(
            f"{header} is a plain number here, but text with a % sign in row "
            f"{table.row(text.index[signed.argmax()])}, so the two may differ by a factor of 100; "
            "write them all in one way",
            bare[bare].index.min(),
        )
    if not given and marked.any():
        table.marks.add(mark)
        table.notes += [f"{header} is read with decimal commas."] * (mark == ",")
        if ambiguous[marked].all():
            doubt = "which may have a decimal or a thousands mark"
            table.doubtful_point = refusal(marked, f"{doubt}; give `decimal='.'` or `decimal=','`")
            # Three decimals are odd in money, and odd beside a 950. Odder still is 1.200
            # there, since what writes that 0 would write 950.000 too.
            hundreds = pd.concat([typed, values[~marked]]).abs().ge(100).any()
            money, padded = unit not in ("", "%"), where(r"\..*0$").any()
            european = where(",").any() or form.delimiter == ";" or unit == "€"
            if european or (hundreds and (money or padded)):
                raise table.doubtful_point
            if hundreds or money:
                table.doubts.append(f"{table.doubtful_point} (it is read as a decimal point).")
        if "," in table.marks and table.doubtful_point:
            raise table.doubtful_point
    return values / form.percent if unit == "%" else values
