"""Tables kept as text: delimited files, JSON Lines and JSON lists."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import chardet
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io import grids
from ppl_its.io.grids import (
    CHUNK_CELLS,
    HEAD,
    SAMPLE,
    Format,
    check_size,
    find_header,
    from_frame,
    from_rows,
    no_header,
)
from ppl_its.io.table import NOT_TEXT, UNDECODED, Table
from ppl_its.io.text import printable, quoted
from ppl_its.problem import limits

# Other code pages cannot be told from these in a few short names, so they must be asked for.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# Bytes that are not text do harm only in a column that is read, so they are marked, not refused.
codecs.register_error("ppl_its.mark", lambda error: (UNDECODED, error.end))  # type: ignore[attr-defined]


def read(name: str, data: bytes, form: Format, keys: dict[str, int]) -> Table:
    lines = max(data.count(b"\n"), data.count(b"\r")) - 1
    limits.within(lines, limits.MAX_ROWS, f"rows in {name}", SAMPLE)
    encoding = (
        form.encoding
        or chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
        )["encoding"]
        or "utf-8"
    )
    try:
        stream = io.TextIOWrapper(io.BytesIO(data), encoding, "ppl_its.mark", newline="")
        start = stream.read(4096).lstrip("\ufeff").lstrip()
    except LookupError:
        raise InputError(f"--encoding {quoted(encoding)} is not a known encoding") from None
    except UnicodeError as error:
        raise InputError(f"{name}: {printable(error)}; check --encoding") from None
    if re.match(r"<(!doctype|html|table|\?xml)\b", start, re.IGNORECASE):
        raise InputError(f"{name}: the file is HTML or XML; save the table as CSV")
    if re.match(r'(\[\s*)?\{\s*["}]', start):
        table = _json(name, _rewound(stream), start.startswith("["))
    else:
        # The csv module has one limit on a cell's length for the whole process.
        usual = csv.field_size_limit(grids.MAX_BYTES)
        try:
            table = _delimited(name, stream, form, keys)
        finally:
            csv.field_size_limit(usual)
    if form.encoding is None and not (data.isascii() or encoding.lower().startswith("utf")):
        table.notes.insert(0, f"{name} is not UTF-8, so it was read as {encoding} (--encoding).")
    return table


def _rewound(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    """`stream` at its first character, which a byte order mark is not."""
    stream.seek(0)
    if stream.read(1) != "\ufeff":
        stream.seek(0)
    return stream


def _delimited(name: str, stream: io.TextIOWrapper, form: Format, keys: dict[str, int]) -> Table:
    lines = list(islice(_rewound(stream), form.header_row or HEAD))
    _rewound(stream)
    try:
        found = {
            mark: find_header(
                list(csv.reader(lines, delimiter=mark, skipinitialspace=True)),
                keys,
                form.header_row,
            )
            for mark in form.delimiter or ",;\t|"
        }
    except csv.Error as error:
        raise InputError(f"{name}: the first rows are not a table: {error}") from None
    mark = max(found, key=lambda mark: found[mark][0])
    (weight, width), at = found[mark]
    if not width:
        raise no_header(name, form)
    header = next(islice(csv.reader(stream, delimiter=mark, skipinitialspace=True), at, None))
    if not weight and NOT_TEXT.search("".join(header)):
        raise InputError(
            f"{name}: the file is not text in {printable(stream.encoding)}, nor of a known format; "
            "name its encoding with --encoding, or save the table as CSV"
        )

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

    table = from_rows(name, header, at, rows(), text=True)
    table.delimiter = mark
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
    keys: dict[str, None] = {}
    while chunk := dict(islice(records, CHUNK_CELLS // 4)):
        for number, record in chunk.items():
            if not isinstance(record, dict):
                raise InputError(f"{name}, row {number}: not an object with a key for each column")
            keys.update(dict.fromkeys(record))
        rows += len(chunk)
        check_size(name, rows, len(keys))
        values = [[record.get(key) for key in keys] for record in chunk.values()]
        parts.append(pd.DataFrame(values, index=list(chunk), dtype=object))
    # As objects, since a key may hold half a surrogate pair, which pandas' strings cannot.
    return from_frame(name, pd.concat(parts).set_axis(pd.Index(keys, dtype=object), axis=1))
