"""Excel workbooks: which sheet holds the table, and which of its values cannot be trusted."""

import io
import re
import zipfile
from itertools import islice

import openpyxl
import pandas as pd
from openpyxl.cell import Cell
from openpyxl.worksheet.worksheet import Worksheet

from ppl_its.errors import InputError
from ppl_its.io import table as tables
from ppl_its.io.table import HEAD, Format, Header, Sheet, header_key
from ppl_its.runtime.text import listed, quoted

# Excel writes a line break or a tab so. Other text of this form, as in banner_x1080_a, is a name.
_ESCAPE = re.compile(r"_x000([9ADad])_")


def read(name: str, data: bytes, form: Format, keys: dict[str, int], what: str) -> Sheet:
    sheets = _sheets(data, values=True)
    heads = {title: list(islice(x.values, form.header_row or HEAD)) for title, x in sheets.items()}
    found = {title: tables.find_header(x, keys, form.header_row) for title, x in heads.items()}
    title = _title(name, sheets, found, form, what)
    if not found[title].filled:
        raise tables.no_header(name, form)
    at = found[title].at
    width = len(heads[title][at])
    rows: list[tuple[Cell, ...]] = []
    notes = {}
    for cells in islice(sheets[title].rows, at, None):
        tables.check_size(name, len(rows), width)
        rows.append(cells[:width])
        if any(cell.value is not None for cell in cells[width:]):
            notes["beyond"] = f"Cells to the right of the header in {name} are ignored."
    if len(sheets) > 1:
        notes["sheets"] = f"Of the sheets in {name}, only {quoted(title)} is read."
        name = f"{name}, sheet {quoted(title)}"
    grid = pd.DataFrame([list(map(_value, cells)) for cells in rows], dtype=object)
    table = tables.from_grid(name, grid, at, form)
    table.notes += notes.values()
    _mark_percentages(table, rows)
    if _holds(data, r"xl/worksheets/.*\.xml", rb"<(\w+:)?f[ >/]"):
        # openpyxl gives either the formulas or their values, so this takes a second pass.
        formulas = list(islice(_sheets(data, values=False)[title].rows, at + 1, None))
        stale = _holds(data, r"xl/workbook\.xml", rb'fullCalcOnLoad="(1|true)"')
        _mark_uncomputed(table, formulas, rows[1:], stale)
    return table


def _value(cell: Cell) -> object:
    if not isinstance(cell.value, str):
        return cell.value
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell.value)


def _sheets(data: bytes, *, values: bool) -> dict[str, Worksheet]:
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong size.
    return {sheet.title: sheet for sheet in book.worksheets}


def _title(
    name: str, sheets: dict[str, Worksheet], headers: dict[str, Header], form: Format, what: str
) -> str:
    if form.sheet is not None:
        named = {str(at): x for at, x in enumerate(sheets, 1)} | {x.casefold(): x for x in sheets}
        if (title := named.get(str(form.sheet).casefold())) is None:
            raise InputError(f"{name}: no sheet {quoted(form.sheet)}; there are {listed(sheets)}")
        return title
    likely = [t for t in sheets if headers[t].weight] or [t for t in sheets if headers[t].filled]
    likely = [t for t in likely if (header_key(t) == "arms") == (what == "arms")] or likely
    likely = [t for t in likely if sheets[t].sheet_state == "visible"] or likely
    if len(likely) > 1:
        fix = "name one of them 'arms'" if what == "arms" else "choose one with `sheet`"
        raise InputError(f"{name}: the {what} could be in any of {listed(likely)}; {fix}")
    return next(iter(likely or sheets))


def _holds(data: bytes, parts: str, pattern: bytes) -> bool:
    """Whether `pattern` occurs in any of the workbook's XML files whose name matches `parts`."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    names = (name for name in archive.namelist() if re.fullmatch(parts, name))
    return any(re.search(pattern, archive.read(name)) for name in names)


def _mark_percentages(table: Sheet, rows: list[tuple[Cell, ...]]) -> None:
    numbers = [cell for cells in rows for cell in cells if cell.data_type == "n" and cell.value]
    percents = {cell.column for cell in numbers if "%" in cell.number_format}
    for cell in reversed(numbers):
        if cell.column in percents and abs(cell.value) > 1 and "%" not in cell.number_format:
            table.faults[cell.column - 1] = (
                f"In {table.name}, {table.title(cell.column - 1)} holds percentages, where 5% is "
                f"0.05, but row {cell.row} holds a plain {quoted(cell.value)}. If that is a "
                "percentage too, enter it as one."
            )


def _mark_uncomputed(table: Sheet, formulas: list, rows: list, stale: bool) -> None:
    """Programs that write formulas store no value, or store 0 and mark the workbook `stale`."""
    stored: dict[int, dict[int, object]] = {}
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            if formulas[row][column].data_type == "f":  # A stored "" has a type, but no value.
                stored.setdefault(column, {})[row] = "" if cell.data_type == "str" else cell.value
    for column, values in stored.items():
        zeros = stale and all(value == 0 for value in values.values())
        if faulty := [row for row, value in values.items() if zeros or value is None]:
            table.faults[column] = table.error(
                f"{table.title(column)} is a formula with no stored value; recalculate the "
                "workbook in a spreadsheet program and save it, or write values in its place",
                faulty[0],
            )
