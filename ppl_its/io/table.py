"""A table's cells as they were found, and where each came from."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.io.text import counted, listed, printable, quoted

UNDECODED = "\uffff"  # Stands for bytes that were not text; Unicode keeps it free for such uses.
NOT_TEXT = re.compile(f"[\0\ud800-\udfff{UNDECODED}]")
_PADDING = " \t\r\n\xa0\ufeff"
_SPACES = str.maketrans("\xa0\u2007\u2009\u202f", "    ")
_EDGES = re.compile(r"^[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b])[\s\ufeff\u200b]+$")


def tidy(text: str) -> str:
    """`text` without the differences that nobody can see."""
    return unicodedata.normalize("NFC", _EDGES.sub("", text.translate(_SPACES)))


@lru_cache(maxsize=4096, typed=True)
def header_key(header: object) -> str:
    """What is left of a header without its case and its choice of word separator."""
    return re.sub(r"[\s_.\-]+", " ", tidy(str(header)).casefold()).strip()


@dataclass(eq=False)
class Table:
    """Columns are referred to by position, since headers may be empty or repeated."""

    name: str
    headers: list[str]
    cells: pd.DataFrame  # The index holds the row numbers that the user sees.
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # notes that also warn
    delimiter: str | None = None
    short: np.ndarray | None = None  # (rows,): which had fewer cells than the header
    decimal: str | None = None
    used: set[int] = field(default_factory=set)
    merged: set[int] = field(default_factory=set)
    # By column: what is wrong with it, which matters only if it is read.
    errors_if_read: dict[int, InputError] = field(default_factory=dict)
    doubts_if_read: dict[int, str] = field(default_factory=dict)
    # One column's decimal commas cast doubt on another's 1.234.
    has_decimal_commas: bool = False
    doubtful_point: Exception | None = None

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, column: int) -> pd.Series:
        if column in self.errors_if_read:
            raise self.errors_if_read[column]
        if column in self.doubts_if_read:
            self.doubts.append(self.doubts_if_read.pop(column))
        self.used.add(column)
        return (
            self.cells.iloc[:, column] if self._labels is None else self.cells[self._labels[column]]
        )

    def retire(self, column: int) -> None:
        """Take a column's header away, since its cells have gone into another."""
        self.headers[column] = ""
        self.merged.add(column)
        vars(self).pop("_keys", None)

    def append(self, header: str, values: ArrayLike) -> None:
        self.cells = self.cells.set_axis(range(len(self.headers)), axis=1)
        self.cells.insert(len(self.headers), len(self.headers), values)
        self.headers.append(header)
        for name in ("_keys", "_labels"):
            vars(self).pop(name, None)

    def keep(self, rows: np.ndarray) -> None:
        """Drop all but the flagged `rows`."""
        if not rows.all():
            self.cells = self.cells[rows]
            self.short = None if self.short is None else self.short[rows]

    def row(self, position: int | np.integer) -> str:
        return printable(self.cells.index[int(position)])

    def error(self, cause: str, position: int | np.integer | None = None) -> InputError:
        place = "" if position is None else f", row {self.row(position)}"
        return InputError(f"{self.name}{place}: {cause}")

    def warn(self, stacklevel: int) -> None:
        for doubt in dict.fromkeys(self.doubts):
            warnings.warn(doubt, InferenceWarning, stacklevel=stacklevel + 1)

    def find(self, *names: str, flag: str) -> int | None:
        """The one column with any of these names."""
        found = [at for at, header in enumerate(self.headers) if header in names]
        if len(found) != 1:
            keys = set(map(header_key, names))
            found = [at for at, key in enumerate(self._keys) if key in keys]
        if len(found) > 1:
            headers = [self.headers[at] for at in found]
            fix = f"name one with {flag}" if len(set(headers)) > 1 else "rename one"
            raise self.error(f"the columns {listed(headers)} could be the same thing; {fix}")
        return found[0] if found else None

    def require(self, name: str, flag: str) -> int:
        column = self.find(name, flag=flag)
        if column is None:
            raise self.error(f"there is no column {quoted(name)} for {flag}; {self.contents()}")
        return column

    def role(self, given: str | None, usual: Sequence[str], flag: str) -> int | None:
        """The column that the user named, or else one with a usual name; "" asks for none."""
        if given is not None:
            return self.require(str(given), flag) if given != "" else None
        for names in (usual[:1], usual[1:]):
            found = [at for at, key in enumerate(self._keys) if key in names]
            found = [at for at in found if at not in self.used]
            if len(found) > 1:
                headers = [self.headers[at] for at in found]
                fix = f"name one with {flag}" if len(set(headers)) > 1 else "rename one"
                raise self.error(f"{listed(headers)} could each be the {usual[0]} column; {fix}")
            if found:
                return found[0]
        return None

    def contents(self) -> str:
        return f"the columns are {listed(filter(None, self.headers), 30) or 'unnamed'}"

    def unused(self) -> list[int]:
        """The named columns that nothing has read."""
        return [at for at, header in enumerate(self.headers) if header and at not in self.used]

    @cached_property
    def _labels(self) -> list[Any] | None:
        """A column is found faster by its label, which a single live row feels."""
        return self.cells.columns.tolist() if self.cells.columns.is_unique else None

    @cached_property
    def _keys(self) -> list[str]:
        return [header_key(header) for header in self.headers]


def drop_idle_rows(table: Table) -> None:
    """Drop the rows that are empty, and the headers left by joining files end to end."""
    named = [at for at, header in enumerate(table.headers) if header]
    empty, repeated = np.arange(len(table)), np.arange(len(table) if len(named) > 1 else 0)
    for at in named if len(table) else ():
        column = table.cells.iloc[:, at]
        # Each column is looked at only in the rows that no earlier one has ruled out.
        empty = empty[is_empty(column.iloc[empty])]
        repeated = repeated[_equal(column.iloc[repeated], table.headers[at])]
    if not named:
        empty = empty[:0]
    keep = np.ones(len(table), bool)
    for rows, noun in ((empty, "empty row"), (repeated, "repeated header")):
        if len(rows):
            keep[rows] = False
            table.notes.append(f"Skipped {counted(len(rows), noun)} in {table.name}.")
    table.keep(keep)
    if table.short is not None and table.short.any():
        table.notes.append(
            f"Cells are missing at the end of {counted(table.short.sum(), 'row')} in {table.name} "
            f"(first row {table.row(table.short.argmax())}); they are read as empty."
        )


def is_empty(column: pd.Series) -> np.ndarray:
    return _equal(column, "") | column.isna().to_numpy()


def _equal(column: pd.Series, text: str) -> np.ndarray:
    if column.dtype.kind in "biufcmM":
        return np.zeros(len(column), bool)
    if isinstance(column.dtype, pd.StringDtype) and not NOT_TEXT.search(text):
        return (column.str.strip(_PADDING) == text).to_numpy(bool, na_value=False)
    # Cell by cell, since bytes and halves of surrogate pairs do not convert to pandas' strings.
    same = (
        isinstance(cell, str) and cell.strip(_PADDING) == text for cell in column.to_numpy(object)
    )
    return np.fromiter(same, bool, len(column))
