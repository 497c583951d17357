"""What all formats share: finding the header, and from rows or a DataFrame to a `Table`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.table import Table, header_key, tidy
from ppl_its.problem import limits

MAX_BYTES = 2_000_000_000
HEAD = 100  # rows in which to look for the header
CHUNK_CELLS = 100_000  # held as Python objects at a time
SAMPLE = "fit a sample of the log"


@dataclass(frozen=True)
class Format:
    """What the user said about the file; None is left to the reader."""

    decimal: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    header_row: int | None = None


def find_header(
    head: Sequence[Sequence[Any]], keys: dict[str, int], given: int | None
) -> tuple[tuple[int, int], int]:
    """How much the best row looks like a header, and its position."""
    best = ((0, 0), 0)
    for at in range(len(head)) if given is None else range(given - 1, min(given, len(head))):
        filled = [header_key(cell) for cell in head[at] if cell is not None and str(cell).strip()]
        score = (sum(keys.get(key, 0) for key in set(filled)), len(filled))
        # Among rows that name nothing, a wider one further down is more likely a faulty row.
        if score > best[0] and (score[0] or best[0][1] < 2):
            best = (score, at)
    return best


def no_header(name: str, form: Format) -> InputError:
    if form.header_row is None:
        return InputError(f"{name}: the file is empty")
    return InputError(f"{name}, row {form.header_row}: the row is empty; check --header-row")


def from_rows(
    name: str, header: Sequence[Any], at: int, rows: Iterator[Sequence[Any]], *, text: bool
) -> Table:
    """The table whose header is at position `at`, and whose other `rows` follow."""
    headers = [_title(cell) for cell in header]
    width, first, parts, short = len(headers), at + 2, [], []
    dtype, beyond = "string[pyarrow]" if text else object, False
    while chunk := list(islice(rows, CHUNK_CELLS // width + 1)):
        total = first + len(chunk) - at - 2
        limits.within(total * width, limits.MAX_CELLS, f"cells in {name}", SAMPLE)
        lengths = np.fromiter(map(len, chunk), int, len(chunk))
        for row in np.flatnonzero(lengths > width):
            if any(cell is not None and str(cell).strip() for cell in chunk[row][width:]):
                if text:  # An unquoted delimiter may have shifted the cells.
                    raise InputError(
                        f"{name}, row {first + row}: {lengths[row]} cells, but the header has "
                        f"{width}; quote cells that hold the delimiter, or check --delimiter "
                        "and --header-row"
                    )
                beyond = True
        # The header goes first so that there are always `width` columns.
        columns = islice(zip_longest(headers, *chunk, fillvalue="" if text else None), width)
        index = pd.RangeIndex(first, first + len(chunk))
        series = [pd.Series(column[1:], index, dtype) for column in columns]
        parts.append(pd.concat(series, axis=1))
        short.append(text & (lengths < width))
        first += len(chunk)
    table = Table(name, headers, pd.concat(parts) if parts else pd.DataFrame())
    table.short = np.concatenate(short) if short else None
    if beyond:
        table.notes.append(f"Cells to the right of the header in {name} are ignored.")
    if at:
        table.notes.append(f"The header of {name} is row {at + 1}; the rows above it are skipped.")
    return table


def _title(cell: Any) -> str:
    title = "" if cell is None else tidy(str(cell))
    return "" if re.fullmatch(r"Unnamed: \d+", title) else title


def from_frame(name: str, frame: pd.DataFrame) -> Table:
    check_size(name, *frame.shape)
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    cells = frame.reset_index(levels).set_axis(frame.index) if levels else frame
    return Table(name, [_title(header) for header in cells.columns.tolist()], cells)


def check_size(name: str, rows: int, columns: int) -> None:
    limits.within(rows, limits.MAX_ROWS, f"rows in {name}", SAMPLE)
    limits.within(rows * columns, limits.MAX_CELLS, f"cells in {name}", "leave out unused columns")


def check_bytes(name: str, count: int) -> None:
    limits.within(count, MAX_BYTES, f"unpacked bytes in {name}", SAMPLE)
