"""What all formats share: finding the header, the limits, and the step to a `Table`."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.table import Format, Table, header_key
from ppl_its.problem import limits
from ppl_its.problem.names import tidy

MAX_BYTES = 2_000_000_000
HEAD = 100  # rows in which to look for the header
SAMPLE = "fit a sample of the log"


def find_header(
    head: Sequence[Sequence[Any]], keys: dict[str, int], given: int | None
) -> tuple[tuple[int, int], int]:
    """The best row's weight of known names and its number of cells, and its position."""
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
    return InputError(f"{name}, row {form.header_row}: the row is empty; check `header_row`")


def from_grid(name: str, grid: pd.DataFrame, at: int, form: Format) -> Table:
    """`grid` begins with the header, which has `at` rows above it in the file."""
    cells = grid.iloc[1:].set_axis(pd.RangeIndex(at + 2, at + 1 + len(grid)))
    notes = [f"The header of {name} is row {at + 1}; the rows above it are skipped."] * bool(at)
    return Table(name, list(map(_title, grid.iloc[0])), cells, form, notes)


def from_frame(name: str, frame: pd.DataFrame, form: Format) -> Table:
    check_size(name, *frame.shape)
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    cells = frame.reset_index(levels).set_axis(frame.index) if levels else frame
    return Table(name, list(map(_title, cells.columns.tolist())), cells, form)


def _title(cell: Any) -> str:
    title = "" if cell is None else tidy(str(cell))
    return "" if re.fullmatch(r"Unnamed: \d+", title) else title


def check_size(name: str, rows: int, columns: int, size: int = 0) -> None:
    limits.within(rows, limits.MAX_ROWS, f"rows in {name}", SAMPLE)
    limits.within(rows * columns, limits.MAX_CELLS, f"cells in {name}", "leave out unused columns")
    limits.within(size, MAX_BYTES, f"unpacked bytes in {name}", SAMPLE)
