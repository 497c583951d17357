"""A table's cells as they were found, and where each came from."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from ppl_its.errors import InferenceWarning, InputError
from ppl_its.problem import limits
from ppl_its.problem.names import tidy
from ppl_its.runtime.text import counted, listed, printable, quoted

# One entry for each row of a table.
Flags: TypeAlias = Bool[np.ndarray, " rows"]
Codes: TypeAlias = Int[np.ndarray, " rows"]
Numbers: TypeAlias = Float[np.ndarray, " rows"]

MAX_BYTES = 2_000_000_000
HEAD = 100  # rows in which to look for the header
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
class Sheet:
    """Columns are referred to by position, since headers may be empty or repeated."""

    name: str
    headers: list[str]
    cells: pd.DataFrame  # The index holds the row numbers that the user sees.
    form: Format
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # notes that also warn
    short: Flags | None = None  # the rows that had fewer cells than the header
    roles: dict[str, int] = field(default_factory=dict)  # the column of the arm, the reward, ...
    used: set[int] = field(default_factory=set)
    # By column: an error or a doubt, which matters only if the column is read.
    faults: dict[int, InputError | str] = field(default_factory=dict)
    # Columns that are converted only if they are read. Until then `cells` holds positions in them.
    packed: dict[int, pa.ChunkedArray] = field(default_factory=dict)
    marks: set[str] = field(default_factory=set)  # the decimal marks that its numbers have shown
    doubtful_point: InputError | None = None  # about a 1.234, should a column show decimal commas

    def __post_init__(self) -> None:
        # pandas finds a column fastest by a label that is its number, which one live row feels.
        self.cells = self.cells.copy(deep=False)  # It may be the user's DataFrame.
        self.cells.columns = pd.RangeIndex(self.cells.shape[1])

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, column: int) -> pd.Series:
        """Read a column."""
        if isinstance(fault := self.faults.get(column), InputError):
            raise fault
        if fault:
            self.doubts.append(fault)
        self.used.add(column)
        return self.peek(column)

    def peek(self, column: int) -> pd.Series:
        """Look at a column, which does not count as reading it."""
        if column in self.packed:
            values = pd.Series(self.packed.pop(column).to_pylist(), dtype=object)
            self.fill(column, values.iloc[self.cells[column]], True)
        return self.cells[column]

    def as_found(self, columns: list[int]) -> np.ndarray:
        """(rows, columns): those cells, as objects unless they are all floats."""
        for column in self.packed.keys() & columns:
            self.peek(column)
        part = self.cells.take(columns, axis=1)
        is_plain = all(kind == np.float64 for kind in part.dtypes.tolist())
        return part.to_numpy(None if is_plain else object)

    def append(self, header: str, values: ArrayLike) -> int:
        self.cells = self.cells.copy(deep=False)
        self.cells.insert(column := len(self.headers), column, values)
        self.headers.append(header)
        return column

    def fill(self, column: int, values: object, rows: Flags | bool | None = None) -> None:
        """Write `values` into some `rows` of a column, or else into its empty cells."""
        old = self.peek(column)
        rows = is_empty(old) if rows is None else rows
        merged = np.where(rows, np.asarray(values, object), old.to_numpy(object))
        self.cells = self.cells.copy(deep=False)
        self.cells.isetitem(column, pd.Series(merged, old.index, object))

    def retire(self, column: int) -> None:
        """Blank out a column whose cells have gone into another."""
        self.headers[column] = ""
        self.fill(column, None, True)

    def keep(self, rows: Flags | Codes) -> None:
        self.cells = self.cells.iloc[rows]
        self.short = None if self.short is None else self.short[rows]

    def skip(self, rows: Flags, noun: str, why: str = "", *, in_doubt: bool = False) -> None:
        """Drop some rows, and say so."""
        if rows.all():
            raise self.error(f"no rows are left once each {noun}{why} is skipped")
        if rows.any():
            what = f"{counted(rows.sum(), noun)} in {self.name}"
            sentences = self.doubts if in_doubt else self.notes
            sentences.append(f"Skipped {what} (first row {self.row(rows.argmax())}){why}.")
            self.keep(~rows)

    def row(self, position: int | np.integer) -> str:
        return printable(self.cells.index[int(position)])

    def title(self, column: int) -> str:
        return quoted(self.headers[column])

    def words(self, column: int) -> str:
        """The header's words in lower case, also where it is written as pageViews."""
        return header_key(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", self.headers[column]))

    def error(self, cause: str, position: int | np.integer | None = None) -> InputError:
        place = "" if position is None else f", row {self.row(position)}"
        return InputError(f"{self.name}{place}: {cause}")

    def suspect(self, subject: str, kind: str, fix: str, rows: Flags, *, is_sure: bool) -> None:
        """Refuse the first of some `rows` if it surely is of a misleading `kind`, and else warn."""
        if is_sure:
            raise self.error(f"{subject} looks like {kind}; {fix}", rows.argmax())
        self.doubts.append(
            f"{subject} in row {self.row(rows.argmax())} of {self.name} is read as it stands, but "
            f"may be {kind}; {fix}."
        )

    def warn(self, stacklevel: int) -> None:
        for doubt in dict.fromkeys(self.doubts):
            warnings.warn(doubt, InferenceWarning, stacklevel=stacklevel + 1)

    def find(self, *names: str, option: str = "", unused: bool = False) -> int | None:
        """The one column with any of these names. `option` is the argument that could name it."""
        found = [at for at, header in enumerate(self.headers) if header in names]
        if len(found) != 1 or unused:
            keys = set(map(header_key, names))
            found = [at for at, header in enumerate(self.headers) if header_key(header) in keys]
            found = [at for at in found if not (unused and at in self.used)]
        if len(found) > 1:
            headers = [self.headers[at] for at in found]
            fix = f"name one with `{option}`" if option and len(set(headers)) > 1 else "rename one"
            raise self.error(f"the columns {listed(headers)} could be the same thing; {fix}")
        if not found and any(self._unnest(name) for name in names if "." in name):
            return self.find(*names, option=option, unused=unused)
        return found[0] if found else None

    def positions(self, *names: str) -> set[int]:
        """The columns of those of the names that the table has."""
        return {at for name in names if (at := self.find(name)) is not None}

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
                records = [x if isinstance(x, Mapping) else {} for x in self.peek(at)]
                if any(records):
                    self.retire(at)
                    for key, values in pd.json_normalize(records).items():
                        self.append(f"{header}.{key}", values.array)
                    return True
        return False


class Header(NamedTuple):
    """The row that is most like a header."""

    weight: int = 0  # of the known names in it
    filled: int = 0  # its cells that are not empty
    at: int = 0  # its position

    @property
    def score(self) -> tuple[int, int]:
        return self.weight, self.filled


def find_header(head: Sequence[Sequence], keys: dict[str, int], given: int | None) -> Header:
    best = Header()
    for at in range(len(head)) if given is None else range(given - 1, min(given, len(head))):
        filled = [header_key(cell) for cell in head[at] if cell is not None and str(cell).strip()]
        weight = sum(keys.get(key, 0) for key in set(filled))
        # Among rows that name nothing, a wider one further down is more likely a faulty row.
        if (weight, len(filled)) > best.score and (weight or best.filled < 2):
            best = Header(weight, len(filled), at)
    return best


def no_header(name: str, form: Format) -> InputError:
    if form.header_row is None:
        return InputError(f"{name}: the file is empty")
    return InputError(f"{name}, row {form.header_row}: the row is empty; check `header_row`")


def from_grid(name: str, grid: pd.DataFrame, at: int, form: Format) -> Sheet:
    """`grid` begins with the header, which has `at` rows above it in the file."""
    cells = grid.iloc[1:].set_axis(pd.RangeIndex(at + 2, at + 1 + len(grid)))
    notes = [f"The header of {name} is row {at + 1}; the rows above it are skipped."] if at else []
    return Sheet(name, list(map(_title, grid.iloc[0])), cells, form, notes)


def from_frame(name: str, frame: pd.DataFrame, form: Format) -> Sheet:
    check_size(name, *frame.shape)
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    cells = frame.reset_index(levels).set_axis(frame.index) if levels else frame
    return Sheet(name, list(map(_title, cells.columns.tolist())), cells, form)


def _title(cell: object) -> str:
    title = "" if cell is None else tidy(str(cell))
    return "" if re.fullmatch(r"Unnamed: \d+", title) else title


def check_size(name: str, rows: int, columns: int, size: int = 0) -> None:
    limits.within(rows, limits.MAX_ROWS, f"rows in {name}", "fit a sample of the log")
    limits.within(rows * columns, limits.MAX_CELLS, f"cells in {name}", "leave out unused columns")
    limits.within(size, MAX_BYTES, f"unpacked bytes in {name}", "fit a sample of the log")


def is_empty(column: pd.Series) -> Flags:
    return holds_text(column, "") | column.isna().to_numpy()


def holds_text(column: pd.Series, text: str) -> Flags:
    if column.dtype.kind in "biufcmM":
        return np.zeros(len(column), bool)
    if isinstance(column.dtype, pd.StringDtype) and not NOT_TEXT.search(text):
        return (column.str.strip(_PADDING) == text).to_numpy(bool, na_value=False)
    # Cell by cell, since bytes and halves of surrogate pairs do not convert to pandas' strings.
    same = (isinstance(x, str) and x.strip(_PADDING) == text for x in column.to_numpy(object))
    return np.fromiter(same, bool, len(column))
