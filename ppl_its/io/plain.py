"""Tables kept as text: delimited files, JSON Lines and JSON lists."""

import csv
import io
import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from ppl_its.errors import InputError
from ppl_its.io.grids import HEAD, check_size, find_header, from_frame, from_grid, no_header
from ppl_its.io.table import UNDECODED, Format, Table, is_empty
from ppl_its.runtime.text import printable, quoted

# Other code pages cannot be told from these in a few short names, so they must be asked for.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_PLAIN = bytes([*b"\t\n\r", *range(32, 127)])


def _encoding_of(data: bytes) -> str | None:
    if data and not data.translate(None, _PLAIN):  # Loading the detector takes a tenth of a second.
        return "utf-8"
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    )
    return found.get("encoding")


def read(name: str, data: bytes, form: Format, keys: dict[str, int]) -> Table:
    check_size(name, max(data.count(b"\n"), data.count(b"\r")) - 1, 1)
    encoding = form.encoding or _encoding_of(data)
    if encoding is None:
        raise InputError(
            f"{name}: the file is not text, nor of a known format; name its encoding with "
            "`encoding`, or save the table as CSV"
        )
    try:
        text = data.decode(encoding, "replace").removeprefix("\ufeff")
    except (LookupError, UnicodeError):
        raise InputError(f"`encoding` {quoted(encoding)} is not a known encoding") from None
    # Bytes that are not text do harm only in a column that is read, so they are marked.
    text = text.replace("\ufffd", UNDECODED).replace("\0", UNDECODED)
    if re.match(r"\s*<(!doctype|html|table|\?xml)\b", text, re.IGNORECASE):
        raise InputError(f"{name}: the file is HTML or XML; save the table as CSV")
    if start := re.match(r'\s*(\[\s*)?\{\s*["}]', text):
        table = from_frame(name, _json(name, text, is_list=bool(start[1])), form)
    else:
        table = _delimited(name, text, form, keys)
    if form.encoding is None and not (data.isascii() or encoding.lower().startswith("utf")):
        table.notes.insert(0, f"{name} is not UTF-8, so it was read as {encoding} (`encoding`).")
    return table


def _delimited(name: str, text: str, form: Format, keys: dict[str, int]) -> Table:
    matches = islice(re.finditer(r"[^\r\n]*(?:\r\n?|\n|\Z)", text), form.header_row or HEAD)
    lines, found = [match[0] for match in matches], {}
    for mark in form.delimiter or ",;\t|":
        head, ends, reader = [], [0], csv.reader(lines, delimiter=mark, skipinitialspace=True)
        with suppress(csv.Error):  # A cell too long for the csv module lies below the header.
            for row in reader:
                head.append(row)
                ends.append(reader.line_num)
        score, at = find_header(head, keys, form.header_row)
        found[mark] = score, at, sum(map(len, lines[: ends[at]]))
    mark = max(found, key=lambda mark: found[mark][0])
    (_, filled), at, start = found[mark]
    if not filled:
        raise no_header(name, form)
    lengths = _row_lengths(name, text := text[start:], mark, at)
    check_size(name, len(lengths) - 1, lengths.max())
    exact: dict[str, Any] = {
        "na_filter": False,
        "skip_blank_lines": False,
        "dtype": "string[pyarrow]",
    }
    file, names = io.BytesIO(text.encode(errors="replace")), range(lengths.max())
    grid = pd.read_csv(file, sep=mark, header=None, names=names, skipinitialspace=True, **exact)
    width = lengths[0]
    if rows := [x.argmin() for k in names[width:] if not (x := is_empty(grid[k])).all()]:
        raise InputError(
            f"{name}, row {at + 1 + min(rows)}: {lengths[min(rows)]} cells, but the header has "
            f"{width}; quote cells that hold the delimiter, or check `delimiter` and `header_row`"
        )
    table = from_grid(name, grid.iloc[:, :width], at, replace(form, delimiter=mark))
    table.short = lengths[1:] < width
    return table


def _row_lengths(name: str, text: str, mark: str, at: int) -> np.ndarray:
    """The cells in each row. pandas pads a short row, and lets a stray quote swallow rows."""
    opening, edge = rf'(?<![^{re.escape(mark)}\r\n]) *"', rf"(?![^{re.escape(mark)}\r\n])"
    outline = re.sub(rf'{opening}(?:[^"]++|"")*+"{edge}', "q", text) if '"' in text else text
    outline = outline.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
    if '"' in outline and (stray := re.search(opening, outline)):
        row = at + 1 + outline.count("\n", 0, stray.start())
        raise InputError(
            f"{name}, row {row}: a quoted cell does not end properly; close the quote, and double "
            "any quote inside the cell"
        )
    return np.array([line.count(mark) + 1 for line in outline.split("\n")])


def _json(name: str, text: str, *, is_list: bool) -> pd.DataFrame:
    def parsed(text: str, number: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, row {number + getattr(error, 'lineno', 1) - 1}: not valid JSON "
                f"({printable(getattr(error, 'msg', error))}); write one object on each line"
            ) from None

    if is_list:
        records = dict(enumerate(parsed(text, 1), 1))
    else:
        lines = enumerate(re.split(r"\r\n?|\n", text), 1)
        records = {number: parsed(line, number) for number, line in lines if line.strip()}
    if odd := [number for number, record in records.items() if not isinstance(record, dict)]:
        raise InputError(f"{name}, row {odd[0]}: not an object with a key for each column")
    keys = list({key: None for record in records.values() for key in record})
    check_size(name, len(records), len(keys))
    values = [list(map(record.get, keys)) for record in records.values()]
    # As objects, since a key may hold half a surrogate pair, which pandas' strings cannot.
    return pd.DataFrame(values, list(records), pd.Index(keys, dtype=object), dtype=object)
