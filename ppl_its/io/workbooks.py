"""Excel workbooks: which sheet holds the table, and which of its values cannot be trusted."""

import io
import re
import zipfile
from collections.abc import Iterable
from itertools import islice
from typing import Any

import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.grids import HEAD, check_size, find_header, from_grid, no_header
from ppl_its.io.table import Format, Table, header_key
from ppl_its.runtime.text import listed, quoted


def read(name: str, data: bytes, form: Format, keys: dict[str, int], what: str) -> Table:
    from openpyxl.utils.escape import unescape  # Slow to import, and most logs are not workbooks.

    sheets = _sheets(data, values=True)
    heads = {title: list(islice(x.values, form.header_row or HEAD)) for title, x in sheets.items()}
    found = {title: find_header(head, keys, form.header_row) for title, head in heads.items()}
    title = _title(name, sheets, {title: x[0] for title, x in found.items()}, form, what)
    (_, filled), at = found[title]
    if not filled:
        raise no_header(name, form)
    width, beyond = len(heads[title][at]), False
    rows, percents, large = list[list[Any]](), set[int](), dict[int, Any]()
    for cells in islice(sheets[title].rows, at, None):
        check_size(name, len(rows), width)
        beyond |= any(cell.value is not None for cell in cells[width:])
        rows.append([unescape(x) if isinstance(x := c.value, str) else x for c in cells[:width]])
        for column, cell in enumerate(cells[:width]):
            if cell.data_type == "n" and cell.value and "%" in cell.number_format:
                percents.add(column)
            elif cell.data_type == "n" and abs(cell.value or 0) > 1:
                large.setdefault(column, cell)
    place = name if len(sheets) == 1 else f"{name}, sheet {quoted(title)}"
    table = from_grid(
        place, pd.DataFrame([x + [None] * (width - len(x)) for x in rows], dtype=object), at, form
    )
    table.notes += [f"Cells to the right of the header in {name} are ignored."] * beyond
    table.notes += [f"Of the sheets in {name}, only {quoted(title)} is read."] * (len(sheets) > 1)
    for column in percents & large.keys():
        table.faults[column] = (
            f"In {place}, {quoted(table.headers[column])} holds percentages, where 5% is 0.05, but "
            f"row {large[column].row} holds a plain {quoted(large[column].value)}. If that is a "
            "percentage too, enter it as one."
        )
    if _holds(data, r"xl/worksheets/.*\.xml", rb"<(\w+:)?f[ >/]"):
        # openpyxl gives either the formulas or their values, so this takes a second pass.
        both = zip(_sheets(data, values=False)[title].rows, sheets[title].rows, strict=True)
        stale = _holds(data, r"xl/workbook\.xml", rb'fullCalcOnLoad="(1|true)"')
        _mark_uncomputed(table, islice(both, at + 1, None), stale)
    return table


def _sheets(data: bytes, *, values: bool) -> dict[str, Any]:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong size.
    return {sheet.title: sheet for sheet in book.worksheets}


def _title(
    name: str, sheets: dict[str, Any], scores: dict[str, tuple[int, int]], form: Format, what: str
) -> str:
    if form.sheet is not None:
        named = {str(at): x for at, x in enumerate(sheets, 1)} | {x.casefold(): x for x in sheets}
        if (title := named.get(str(form.sheet).casefold())) is None:
            raise InputError(f"{name}: no sheet {quoted(form.sheet)}; there are {listed(sheets)}")
        return title
    likely = [t for t in sheets if scores[t][0]] or [t for t in sheets if scores[t][1]]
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


def _mark_uncomputed(table: Table, rows: Iterable[tuple[Any, Any]], stale: bool) -> None:
    """Programs that write formulas store no value, or store 0 and mark the workbook `stale`."""
    stored: dict[int, dict[int, Any]] = {}
    for row, (formulas, values) in enumerate(rows):
        for column, formula in enumerate(formulas[: len(table.headers)]):
            if formula.data_type == "f":  # A stored "" has the type "str" and no value.
                cell = values[column]
                stored.setdefault(column, {})[row] = "" if cell.data_type == "str" else cell.value
    for column, values in stored.items():
        zeros = stale and all(value == 0 for value in values.values())
        if faulty := [row for row, value in values.items() if zeros or value is None]:
            table.faults[column] = table.error(
                f"{quoted(table.headers[column])} is a formula with no stored value; recalculate "
                "the workbook in a spreadsheet program and save it, or write values in its place",
                faulty[0],
            )
