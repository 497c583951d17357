"""From a file or a DataFrame to a `Table`. No cell is retyped here."""

import codecs
import csv
import io
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.table import Table, drop_idle_rows, header_key, tidy
from ppl_its.io.text import listed, printable, quoted
from ppl_its.problem import limits

MAX_BYTES = 2_000_000_000
_HEAD = 100  # rows in which to look for the header
_CHUNK_CELLS = 100_000  # held as Python objects at a time
_SAMPLE = "fit a sample of the log"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file; save it as .xlsx or CSV",
    b"\x1f\x8b": "compressed; unpack it first",
    b"%PDF-": "a PDF; export the table as CSV",
}


@dataclass(frozen=True)
class Format:
    """What the user said about the file; None is left to the reader."""

    decimal: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    header_row: int | None = None


def load(source: Any, form: Format, expected: Mapping[str, int], what: str = "log") -> Table:
    """Read `source`. The header is the row whose `expected` names weigh most."""
    if isinstance(source, pd.DataFrame):
        table = _from_frame(f"the {what} DataFrame", source)
    elif isinstance(source, str | os.PathLike):
        keys = {header_key(name): weight for name, weight in expected.items()}
        table = _from_file(Path(source), form, keys, what)
    else:
        raise InputError(f"the {what} must be a path or a DataFrame, not {type(source).__name__}")
    table.decimal = form.decimal
    drop_idle_rows(table)
    if not len(table):
        raise table.error("there are no rows below the header")
    return table


def _from_file(path: Path, form: Format, keys: dict[str, int], what: str) -> Table:
    name = printable(path)
    try:
        limits.within(path.stat().st_size, MAX_BYTES, f"bytes in {name}", _SAMPLE)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from None
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise InputError(f"{name}: the file is {kind}")
    workbook = data.startswith(b"PK\x03\x04")
    if form.sheet is not None and not workbook:
        raise InputError(f"{name}: the file is not an Excel workbook; leave out --sheet")
    if workbook or (data.startswith(b"PAR1") and b"\0" in data):
        try:
            return _excel(name, data, form, keys, what) if workbook else _parquet(name, data)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # A damaged file can fail anywhere in these libraries.
            kind = "an .xlsx workbook" if workbook else "Parquet"
            raise InputError(f"{name}: cannot be read as {kind}: {printable(error)}") from None
    lines = max(data.count(b"\n"), data.count(b"\r")) - 1
    limits.within(lines, limits.MAX_ROWS, f"rows in {name}", _SAMPLE)
    stream, notes = _text(name, data, form.encoding)
    start_of_text = stream.read(4096)
    stream.seek(0)
    if re.match(r'\s*(\[\s*)?\{\s*["}]', start_of_text):
        table = _json(name, stream, start_of_text.lstrip().startswith("["))
    else:
        table = _delimited(name, stream, form, keys)
    table.notes[:0] = notes
    return table


def _text(name: str, data: bytes, encoding: str | None) -> tuple[io.TextIOWrapper, list[str]]:
    if encoding is not None:
        candidates = ["utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        candidates = ["utf-16"]
    elif b"\0" in data[:2]:
        candidates = ["utf-16-le" if data[0] else "utf-16-be"]
    else:
        candidates = ["utf-8-sig"] + ["cp1252"] * (not data.startswith(codecs.BOM_UTF8))
    for tried, candidate in enumerate(candidates):
        try:
            if "\0" not in data.decode(candidate):
                note = f"{name} is not UTF-8, so it was read as Windows-1252 (--encoding)."
                return io.TextIOWrapper(io.BytesIO(data), candidate, newline=""), [note] * tried
        except LookupError:
            raise InputError(f"--encoding {quoted(encoding)} is not a known encoding") from None
        except UnicodeError:
            continue
    raise InputError(
        f"{name}: not text in {printable(encoding or 'UTF-8, UTF-16 or Windows-1252')}; "
        "name its encoding with --encoding"
    )


def _header(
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


def _delimited(name: str, stream: io.TextIOWrapper, form: Format, keys: dict[str, int]) -> Table:
    lines = list(islice(stream, form.header_row or _HEAD))
    stream.seek(0)
    try:
        found = {
            mark: _header(
                list(csv.reader(lines, delimiter=mark, skipinitialspace=True)),
                keys,
                form.header_row,
            )
            for mark in form.delimiter or ",;\t|"
        }
    except csv.Error as error:
        raise InputError(f"{name}: the first rows are not a table: {error}") from None
    mark = max(found, key=lambda mark: found[mark][0])
    (_, width), at = found[mark]
    if not width:
        raise _no_header(name, form)
    header = next(islice(csv.reader(stream, delimiter=mark, skipinitialspace=True), at, None))

    def rows() -> Iterator[list[str]]:
        # Strictly, or a quote that is never closed would swallow the rest of the file.
        number = at + 1
        try:
            for row in csv.reader(stream, delimiter=mark, skipinitialspace=True, strict=True):
                number += 1
                yield row
        except csv.Error as error:
            raise InputError(
                f"{name}, row {number + 1}: a quoted cell does not end properly ({error}); "
                "close the quote, and double any quote inside the cell"
            ) from None

    table = _from_rows(name, header, at, rows(), text=True)
    table.delimiter = mark
    return table


def _no_header(name: str, form: Format) -> InputError:
    if form.header_row is None:
        return InputError(f"{name}: the file is empty")
    return InputError(f"{name}, row {form.header_row}: the row is empty; check --header-row")


def _from_rows(
    name: str, header: Sequence[Any], at: int, rows: Iterator[Sequence[Any]], *, text: bool
) -> Table:
    """The table whose header is at position `at`, and whose other `rows` follow."""
    headers = [_title(cell) for cell in header]
    width, first, parts, short = len(headers), at + 2, [], []
    dtype, beyond = "string[pyarrow]" if text else object, False
    while chunk := list(islice(rows, _CHUNK_CELLS // width + 1)):
        total = first + len(chunk) - at - 2
        limits.within(total * width, limits.MAX_CELLS, f"cells in {name}", _SAMPLE)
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


def _excel(name: str, data: bytes, form: Format, keys: dict[str, int], what: str) -> Table:
    import openpyxl  # Slow to import, and most logs are not workbooks.

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        found = {}
        for title, sheet in sheets.items():
            sheet.reset_dimensions()  # Some programs record a wrong size.
            head = list(islice(sheet.values, form.header_row or _HEAD))
            found[title] = _header(head, keys, form.header_row)
        title = _sheet(name, {title: score for title, (score, _) in found.items()}, form, what)
        (_, width), at = found[title]
        if not width:
            raise _no_header(name, form)
        rows = islice(sheets[title].values, at, None)
        place = name if len(sheets) == 1 else f"{name}, sheet {quoted(title)}"
        table = _from_rows(place, next(rows), at, rows, text=False)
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


def _parquet(name: str, data: bytes) -> Table:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
    _check_size(name, file.metadata.num_rows, file.metadata.num_columns)
    table = _from_frame(name, file.read().to_pandas(integer_object_nulls=True))
    table.cells.index = pd.RangeIndex(1, len(table) + 1)
    return table


def _json(name: str, stream: io.TextIOWrapper, array: bool) -> Table:
    def parsed(text: str, number: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, row {number + getattr(error, 'lineno', 1) - 1}: not valid JSON "
                f"({getattr(error, 'msg', 'too large a value')}); write one object on each line"
            ) from None

    records: Iterator[tuple[int, Any]]
    if array:
        records = enumerate(parsed(stream.read(), 1), 1)
    else:
        records = ((n, parsed(line.strip(), n)) for n, line in enumerate(stream, 1) if line.strip())
    parts, rows = [], 0
    keys: set[str] = set()
    while chunk := dict(islice(records, _CHUNK_CELLS // 4)):
        for number, record in chunk.items():
            if not isinstance(record, dict):
                raise InputError(f"{name}, row {number}: not an object with a key for each column")
            keys.update(record)
        rows += len(chunk)
        _check_size(name, rows, len(keys))
        parts.append(pd.DataFrame(list(chunk.values()), index=list(chunk), dtype=object))
    return _from_frame(name, pd.concat(parts))


def _from_frame(name: str, frame: pd.DataFrame) -> Table:
    _check_size(name, *frame.shape)
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    cells = frame.reset_index(levels).set_axis(frame.index) if levels else frame
    return Table(name, [_title(header) for header in cells.columns], cells)


def _check_size(name: str, rows: int, columns: int) -> None:
    limits.within(rows, limits.MAX_ROWS, f"rows in {name}", _SAMPLE)
    limits.within(rows * columns, limits.MAX_CELLS, f"cells in {name}", "leave out unused columns")
