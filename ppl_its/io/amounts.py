"""A column as numbers. What could be read in two ways is refused."""

import numbers
import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.cells import FALSE, MISSING, TRUE, first_rows, require_text
from ppl_its.io.table import Flags, Numbers, Sheet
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


def floats(table: Sheet, column: int, needed: Flags | bool, fix: str = "") -> Numbers:
    """A column's numbers, with NaN for what is missing. The `needed` rows must have one."""
    cells = table.take(column)
    if cells.dtype.kind in "biuf":
        plain = isinstance(cells.dtype, np.dtype)  # Looking for pandas' own NA takes time.
        values = cells.to_numpy(float) if plain else cells.to_numpy(float, na_value=np.nan)
    else:
        values = np.full(len(cells), np.nan)
        is_text = cells.notna().to_numpy()
        if not isinstance(cells.dtype, pd.StringDtype):
            # A cell that is a number already has no decimal mark to be in doubt about.
            typed = np.fromiter(map(_is_number, cells.to_numpy(object)), bool, len(cells))
            values[typed] = cells.to_numpy(object)[typed].astype(float)
            is_text = is_text & ~typed
        if is_text.any():
            written = _Written(table, column, is_text)
            parsed = written.numbers(pd.Series(values).dropna(), fix)
            values[is_text] = parsed.reindex(written.cells.index).to_numpy()[written.codes]
    if (bad := np.abs(values) > _LARGEST).any():
        cause = f"is {values[bad][0]:g}; it must be finite, and within ±{_LARGEST:g}"
        raise table.error(f"{table.title(column)} {cause}", bad.argmax())
    if (bad := np.isnan(values) & needed).any():
        raise table.error(f"{table.title(column)} has no value; fill it in{fix}", bad.argmax())
    return values


def optional(table: Sheet, column: int | None, fix: str = "") -> Numbers:
    """As `floats`, where any cell, or the whole column, may be missing."""
    if column is None:
        return np.full(len(table), np.nan)
    return floats(table, column, False, f", or leave the cell empty{fix}")


def glimpsed(table: Sheet, column: int) -> Numbers:
    """Of a column that is not read: NaN unless it has only numbers. 1,500 is taken as whole."""
    readings = []
    for mark in "" if column in table.packed else ".,":
        copy = Sheet("", table.headers, table.cells, replace(table.form, decimal=mark))
        with suppress(InputError):
            readings.append(optional(copy, column))
    return max(readings, key=np.nansum, default=np.full(len(table), np.nan))


def _is_number(cell: object) -> bool:
    if isinstance(cell, int):
        return abs(cell) < _LARGEST
    return isinstance(cell, numbers.Real | Decimal | np.bool_)


def _thousands(decimal: str) -> str:
    other = "." if decimal == "," else ","
    return f"[{other} '’\xa0\u202f]"


def _pattern(decimal: str) -> str:
    point = re.escape(decimal)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{_thousands(decimal)}[0-9]{{3}})+)"
    return rf"[+-]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+|inf|infinity)(?:e[+-]?[0-9]+)?"


class _Written:
    """A column's distinct texts. Every index here holds the row in which each first stands."""

    def __init__(self, table: Sheet, column: int, is_text: Flags) -> None:
        self.table = table
        self.header = table.title(column)
        (rows,) = np.nonzero(is_text)
        cells = table.cells[column].iloc[rows]
        if not isinstance(cells.dtype, pd.StringDtype):
            cells = list(map(as_text, cells))
            require_text(table, cells, rows.__getitem__)
        self.codes, distinct = pd.Series(cells, dtype="string[pyarrow]").array.factorize()
        self.cells = pd.Series(distinct, rows[first_rows(self.codes)])
        text = self.cells.str.strip().str.lower().str.replace("−", "-", regex=False)
        self.text = text[~text.isin(MISSING)]  # Each step takes something off it, down to digits.

    def numbers(self, typed: pd.Series, fix: str) -> pd.Series:
        """`typed` are the column's other cells, which are numbers already."""
        if self.text.isin((*TRUE, *FALSE, "0", "1")).all() or self.text.eq("x").all():
            return self.text.isin((*TRUE, "1", "x")).astype(float)
        if self._where("[０-９]").any():
            self.text = self.text.str.translate(_FULL_WIDTH)
        signed = self._where(_UNITS)
        unit = self._take_unit(signed) if signed.any() else ""
        if self._where(r"[)-]$").any():  # Accountants write -5 as (5) or 5-.
            self.text = self.text.str.replace(r"^\( *(.*?) *\)$|^(.*)-$", r"-\1\2", regex=True)
        marked = self._where("[.,]")
        mark, is_given, is_ambiguous = self._decimal_mark(marked, fix)
        digits = self.text.str.replace(f"{_thousands(mark)}|\\+", "", regex=True)
        values = digits.str.replace(",", ".").astype("float64[pyarrow]").astype(float)
        if unit == "%" and (bare := pd.concat([typed, values[~signed]]).ne(0)).any():
            raise self.table.error(
                f"{self.header} is a plain number here, but text with a % sign in row "
                f"{self.table.row(values.index[signed.argmax()])}, so the two may differ by a "
                "factor of 100; write them all in one way",
                bare[bare].index.min(),
            )
        if marked.any() and not is_given:
            self.table.marks.add(mark)
            if mark == ",":
                self.table.notes.append(f"{self.header} is read with decimal commas.")
            if is_ambiguous:
                self._doubt_point(marked, unit, pd.concat([typed, values[~marked]]))
            if "," in self.table.marks and self.table.doubtful_point:
                raise self.table.doubtful_point
        return values / self.table.form.percent if unit == "%" else values

    def _take_unit(self, signed: Flags) -> str:
        unit = re.findall(_UNITS, self.text.iloc[signed.argmax()])[0]
        sign = f"{_SPACE}*{re.escape(unit)}{_SPACE}*"
        self.text = self.text.str.replace(f"^([(+-]?){sign}|{sign}([)-]?)$", r"\1\2", regex=True)
        if (other := self._where(_UNITS.replace(unit, ""))).any():
            raise self._error(other, f"which is not a number in {unit} as others are; use one unit")
        meaning = "makes 5% 0.05" if unit == "%" else "is dropped"
        self.table.notes.append(f"The {unit} sign in {self.header} {meaning}.")
        return unit

    def _decimal_mark(self, marked: Flags, fix: str) -> tuple[str, bool, bool]:
        """The mark, whether it was settled beforehand, and whether the other would fit too."""
        form = self.table.form
        fits = {mark: self.text.str.fullmatch(_pattern(mark)).to_numpy(bool) for mark in ".,"}
        if not (either := fits["."] | fits[","]).all():
            raise self._error(~either, f"which is not a number; correct it{fix}")
        # Such as 1.250, which in later rows means what it would have meant in the log.
        ambiguous = (fits["."] & fits[","])[marked]
        given = form.decimal or (form.log_decimal if ambiguous.any() else None)
        mark = given or max(fits, key=lambda mark: fits[mark].sum())
        if not fits[mark].all():
            source = "the log" if given else "other rows"
            cause = f"by {'`decimal`' if form.decimal else source} the decimal mark is '{mark}'"
            raise self._error(~fits[mark], f"but {cause}; use one mark")
        return mark, bool(given), bool(ambiguous.all())

    def _doubt_point(self, marked: Flags, unit: str, unmarked: pd.Series) -> None:
        doubt = "which may have a decimal or a thousands mark; give `decimal='.'` or `decimal=','`"
        error = self.table.doubtful_point = self._error(marked, doubt)
        # Three decimals are odd in money, and odd beside a 950. Odder still is 1.200 there, since
        # what writes that 0 would write 950.000 too.
        hundreds = unmarked.abs().ge(100).any()
        money = unit not in ("", "%")
        european = self._where(",").any() or self.table.form.delimiter == ";" or unit == "€"
        if european or (hundreds and (money or self._where(r"\..*0$").any())):
            raise error
        if hundreds or money:
            self.table.doubts.append(f"{error} (it is read as a decimal point).")

    def _where(self, pattern: str) -> Flags:
        return self.text.str.contains(pattern).to_numpy(bool)

    def _error(self, rows: Flags, cause: str) -> InputError:
        row = self.text.index[rows.argmax()]
        return self.table.error(f"{self.header} is {quoted(self.cells[row])}, {cause}", row)
