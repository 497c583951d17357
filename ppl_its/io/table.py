"""A table's cells as they were found, and where each came from."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.problem.names import tidy
from ppl_its.runtime.text import counted, listed, printable, quoted

UNDECODED = "\uffff"  # Stands for bytes that were not text; Unicode keeps it free for such uses.
NOT_TEXT = re.compile(f"[\0\ud800-\udfff{UNDECODED}]")
_PADDING = " \t\r\n\xa0\ufeff"


@lru_cache(maxsize=16384, typed=True)
def header_key(header: object) -> str:
    """What is left of a header without its case and its choice of word separator."""
    return re.sub(r"[\s_.\-]+", " ", tidy(str(header)).casefold()).strip()


@dataclass(frozen=True)
class Format:
    """How a table is written. What the user left as None is left to the reader."""

    decimal: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    header_row: int | None = None
    log_decimal: str | None = None  # for later rows: the mark that the log's numbers had
    percent: int = 100  # what a number with a % sign is divided by


@dataclass(eq=False)
class Table:
    """Columns are referred to by position, since headers may be empty or repeated."""

    name: str
    headers: list[str]
    cells: pd.DataFrame  # The index holds the row numbers that the user sees.
    form: Format
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # notes that also warn
    short: np.ndarray | None = None  # (rows,): which had fewer cells than the header
    used: set[int] = field(default_factory=set)
    # By column: an error or a doubt, which matters only if the column is read.
    faults: dict[int, InputError | str] = field(default_factory=dict)
    marks: set[str] = field(default_factory=set)  # the decimal marks that its numbers have shown
    doubtful_point: InputError | None = None  # about a 1.234, should a column show decimal commas

    def __post_init__(self) -> None:
        # pandas finds a column fastest by a label that is its number, which one live row feels.
        self.cells = self.cells.copy(deep=False)  # It may be the user's DataFrame.
        self.cells.columns = pd.RangeIndex(self.cells.shape[1])

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, column: int) -> pd.Series:
        if isinstance(fault := self.faults.get(column), InputError):
            raise fault
        self.doubts += [fault] if fault else []
        self.used.add(column)
        return self.cells[column]

    def as_found(self, columns: list[int]) -> np.ndarray:
        """(rows, columns): those cells, as objects unless they are all floats."""
        part = self.cells.take(columns, axis=1)
        is_plain = all(kind == np.float64 for kind in part.dtypes.tolist())
        return part.to_numpy(None if is_plain else object)

    def append(self, header: str, values: Any) -> int:
        self.cells = self.cells.copy(deep=False)
        self.cells.insert(column := len(self.headers), column, values)
        self.headers.append(header)
        return column

    def fill(self, column: int, values: Any, rows: np.ndarray | None = None) -> None:
        """Write `values` into some `rows` of a column, or else into its empty cells."""
        old = self.cells.iloc[:, column]
        rows = is_empty(old) if rows is None else rows
        merged = np.where(rows, np.asarray(values, object), old.to_numpy(object))
        self.cells = self.cells.copy(deep=False)  # It may be the user's DataFrame.
        self.cells.isetitem(column, pd.Series(merged, old.index, object))

    def retire(self, column: int) -> None:
        """Blank out a column whose cells have gone into another."""
        self.headers[column] = ""
        self.fill(column, None, np.ones(len(self), bool))

    def keep(self, rows: np.ndarray) -> None:
        """Only these `rows`, given as flags or as positions."""
        if rows.dtype != bool or not rows.all():
            self.cells = self.cells.iloc[rows]
            self.short = None if self.short is None else self.short[rows]

    def row(self, position: int | np.integer) -> str:
        return printable(self.cells.index[int(position)])

    def error(self, cause: str, position: int | np.integer | None = None) -> InputError:
        place = "" if position is None else f", row {self.row(position)}"
        return InputError(f"{self.name}{place}: {cause}")

    def warn(self, stacklevel: int) -> None:
        for doubt in dict.fromkeys(self.doubts):
            warnings.warn(doubt, InferenceWarning, stacklevel=stacklevel + 1)

    def find(self, *names: str, option: str = "", unused: bool = False) -> int | None:
        """The one column with any of these names. `option` is the argument that could name it."""
        found = [at for at, header in enumerate(self.headers) if header in names]
        if len(found) != 1 or unused:
            keys, taken = set(map(header_key, names)), self.used if unused else ()
            columns = enumerate(map(header_key, self.headers))
            found = [at for at, key in columns if key in keys and at not in taken]
        if len(found) > 1:
            headers = [self.headers[at] for at in found]
            fix = f"name one with `{option}`" if option and len(set(headers)) > 1 else "rename one"
            raise self.error(f"the columns {listed(headers)} could be the same thing; {fix}")
        if not found and any(self._unnest(name) for name in names if "." in name):
            return self.find(*names, option=option, unused=unused)
        return found[0] if found else None

    def require(self, name: str, option: str) -> int:
        if (column := self.find(name, option=option)) is None:
            raise self.error(f"there is no column {quoted(name)} for `{option}`; {self.contents()}")
        return column

    def role(self, given: str | None, usual: Sequence[str], option: str) -> int | None:
        """The column that the user named, or else one with a usual name; "" asks for none."""
        if given is not None:
            return self.require(str(given), option) if given != "" else None
        first = self.find(*usual[:1], option=option, unused=True)
        return self.find(*usual[1:], option=option, unused=True) if first is None else first

    def contents(self) -> str:
        return f"the columns are {listed(filter(None, self.headers), 30) or 'unnamed'}"

    def unused(self) -> list[int]:
        """The named columns that nothing has read."""
        return [at for at, header in enumerate(self.headers) if header and at not in self.used]

    def _unnest(self, name: str) -> bool:
        """If `name` is a field of a column of records, as c.user is, give each field a column."""
        for at, header in enumerate(self.headers):
            if header and name.casefold().startswith(f"{header.casefold()}."):
                records = [x if isinstance(x, Mapping) else {} for x in self.cells.iloc[:, at]]
                if any(records):
                    self.retire(at)
                    for key, values in pd.json_normalize(records).items():
                        self.append(f"{header}.{key}", values.array)
                    return True
        return False


def drop_idle_rows(table: Table) -> None:
    """Drop the rows that are empty, and the headers left by joining files end to end."""
    named, keep = table.unused(), np.ones(len(table), bool)
    for noun, least in (("empty row", 1), ("repeated header", 2)):
        rows = np.arange(len(table) if len(named) >= least else 0)
        for at in named:  # Each column is looked at only where no earlier one has ruled it out.
            cells = table.cells.iloc[rows, at]
            rows = rows[is_empty(cells) if least == 1 else _equal(cells, table.headers[at])]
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
    same = (isinstance(x, str) and x.strip(_PADDING) == text for x in column.to_numpy(object))
    return np.fromiter(same, bool, len(column))
