"""Excel workbooks: which sheet holds the table, and which of its values cannot be trusted."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.grids import HEAD, Format, find_header, from_rows, no_header
from ppl_its.io.table import Table, header_key
from ppl_its.io.text import listed, quoted

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell


def read(name: str, data: bytes, form: Format, keys: dict[str, int], what: str) -> Table:
    import openpyxl  # Slow to import, and most logs are not workbooks.

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        found = {}
        for title, sheet in sheets.items():
            sheet.reset_dimensions()  # Some programs record a wrong size.
            head = list(islice(sheet.values, form.header_row or HEAD))
            found[title] = find_header(head, keys, form.header_row)
        title = _sheet(name, {title: score for title, (score, _) in found.items()}, form, what)
        (_, width), at = found[title]
        if not width:
            raise no_header(name, form)
        percents: dict[int, set[int]] = {}
        rows = _values(islice(sheets[title].rows, at, None), percents)
        place = name if len(sheets) == 1 else f"{name}, sheet {quoted(title)}"
        table = from_rows(place, next(rows), at, rows, text=False)
        _doubt_percents(table, percents)
        if _holds(data, r"xl/worksheets/.*\.xml", rb"<(\w+:)?f[ >/]"):
            # openpyxl gives either the formulas or their values, so this takes a second pass.
            formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True)[title]
            formulas.reset_dimensions()
            pairs = islice(zip(formulas.rows, sheets[title].rows, strict=True), at + 1, None)
            stale = _holds(data, r"xl/workbook\.xml", rb'fullCalcOnLoad="(1|true)"')
            _refuse_uncomputed(table, pairs, stale)
    if len(sheets) > 1:
        table.notes.append(f"Of the sheets in {name}, only {quoted(title)} is read.")
    return table


def _sheet(name: str, scores: dict[str, tuple[int, int]], form: Format, what: str) -> str:
    titles = list(scores)
    if form.sheet is not None:
        numbered = {str(at + 1): title for at, title in enumerate(titles)}
        named = numbered | {title.casefold(): title for title in titles}
        if (title := named.get(str(form.sheet).casefold())) is None:
            raise InputError(f"{name}: no sheet {quoted(form.sheet)}; there are {listed(titles)}")
        return title
    likely = [t for t in titles if scores[t][0]] or [t for t in titles if scores[t][1]]
    likely = [t for t in likely if (header_key(t) == "arms") == (what == "arms")] or likely
    if len(likely) > 1:
        fix = "name one of them 'arms'" if what == "arms" else "choose one with --sheet"
        raise InputError(
            f"{name}: the {what} could be in any of the sheets {listed(likely)}; {fix}"
        )
    return (likely or titles)[0]


def _holds(data: bytes, parts: str, pattern: bytes) -> bool:
    """Whether `pattern` occurs in any of the workbook's XML files whose name matches `parts`."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    names = (name for name in archive.namelist() if re.fullmatch(parts, name))
    return any(re.search(pattern, archive.read(name)) for name in names)


def _values(
    rows: Iterable[Sequence["ReadOnlyCell"]], percents: dict[int, set[int]]
) -> Iterator[list[Any]]:
    """The rows' values. `percents` gains, by column, the rows of numbers that show a % sign."""
    for row in rows:
        for column, cell in enumerate(row):
            if cell.data_type == "n" and cell.value and "%" in cell.number_format:
                percents.setdefault(column, set()).add(cell.row)
        yield [cell.value for cell in row]


def _doubt_percents(table: Table, percents: dict[int, set[int]]) -> None:
    """A cell that shows 5% holds 0.05, so a plain 7 beside it may be on another scale."""
    for column in percents.keys() & range(len(table.headers)):
        plain = table.cells.iloc[:, column].drop(list(percents[column]), errors="ignore")
        if (large := pd.to_numeric(plain.astype(str), errors="coerce").abs() > 1).any():
            table.doubts_if_read[column] = (
                f"In {table.name}, {quoted(table.headers[column])} holds percentages, where 5% is "
                f"0.05, but row {large.idxmax()} holds a plain {quoted(plain[large.idxmax()])}. "
                "If that is a percentage too, enter it as one."
            )


def _refuse_uncomputed(
    table: Table,
    pairs: Iterable[tuple[Sequence["ReadOnlyCell"], Sequence["ReadOnlyCell"]]],
    stale: bool,
) -> None:
    """Programs that write formulas do not compute them.

    Some store no value. Others store 0 for each, and mark the workbook as `stale`.
    """
    empty: dict[int, int] = {}  # by column, the first such row
    zero: dict[int, int] = {}
    computed = set()
    for row, (formulas, values) in enumerate(pairs):
        for column, (formula, stored) in enumerate(zip(formulas, values, strict=True)):
            if formula.data_type != "f":
                continue
            if stored.value is None and stored.data_type != "str":  # "str" is a stored "".
                empty.setdefault(column, row)
            elif stored.value == 0 and stale:
                zero.setdefault(column, row)
            else:
                computed.add(column)
    faulty = {column: row for column, row in zero.items() if column not in computed} | empty
    for column in faulty.keys() & range(len(table.headers)):
        table.errors_if_read[column] = table.error(
            f"{quoted(table.headers[column])} is a formula with no stored value; recalculate the "
            "workbook in a spreadsheet program and save it, or write values in place of formulas",
            faulty[column],
        )
