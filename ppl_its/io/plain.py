"""Tables kept as text: delimited files, JSON Lines and JSON lists."""

import csv
import io
import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ppl_its.errors import InputError
from ppl_its.io import table as tables
from ppl_its.io.table import HEAD, UNDECODED, Codes, Format, Header, Sheet, check_size, is_empty
from ppl_its.runtime.text import printable, quoted

# Other code pages cannot be told from these in a few short names, so they must be asked for.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def read(name: str, data: bytes, form: Format, keys: dict[str, int]) -> Sheet:
    import chardet  # Slow to import, and a DataFrame does not need it.

    check_size(name, max(data.count(b"\n"), data.count(b"\r")) - 1, 1)
    encoding = form.encoding or chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    ).get("encoding")
    encoding = encoding or "utf-8"  # The detector gives up on a few control characters.
    try:
        text = data.decode(encoding, "replace").removeprefix("\ufeff")
    except (LookupError, UnicodeError):
        raise InputError(f"`encoding` {quoted(encoding)} is not a known encoding") from None
    # Bytes that are not text do harm only in a column that is read, so they are marked.
    text = text.replace("\ufffd", UNDECODED).replace("\0", UNDECODED)
    if re.match(r"\s*<(!doctype|html|table|\?xml)\b", text, re.IGNORECASE):
        raise InputError(f"{name}: the file is HTML or XML; save the table as CSV")
    if start := re.match(r'(?:\s*(?:#|//).*\n)*+\s*(\[\s*)?\{\s*["}]', text):
        table = tables.from_frame(name, _json(name, text, is_list=bool(start[1])), form)
    else:
        table = _delimited(name, text, form, keys)
    if form.encoding is None and not (data.isascii() or encoding.lower().startswith("utf")):
        table.notes.insert(0, f"{name} is not UTF-8, so it was read as {encoding} (`encoding`).")
    return table


def _delimited(name: str, text: str, form: Format, keys: dict[str, int]) -> Sheet:
    matches = islice(re.finditer(r"[^\r\n]*(?:\r\n?|\n|\Z)", text), form.header_row or HEAD)
    lines = [match[0] for match in matches]
    found = {mark: _header(lines, mark, form, keys) for mark in form.delimiter or ",;\t|"}
    mark = max(found, key=lambda mark: found[mark][0].score)
    header, start = found[mark]
    if not header.filled:
        raise tables.no_header(name, form)
    if not header.weight and UNDECODED in "".join(lines):
        raise InputError(
            f"{name}: the file is not text, nor of a known format; name its encoding with "
            "`encoding`, or save the table as CSV"
        )
    text = text[start:]
    lengths = _row_lengths(name, text, mark, header.at)
    check_size(name, len(lengths) - 1, lengths.max())
    grid = pd.read_csv(
        io.BytesIO(text.encode(errors="replace")),
        sep=mark,
        names=range(lengths.max()),
        dtype="string[pyarrow]",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    width = lengths[0]
    if rows := [x.argmin() for k in grid.columns[width:] if not (x := is_empty(grid[k])).all()]:
        raise InputError(
            f"{name}, row {header.at + 1 + min(rows)}: {lengths[min(rows)]} cells, but the header "
            f"has {width}; quote cells that hold the delimiter, or check `delimiter` and "
            "`header_row`"
        )
    table = tables.from_grid(name, grid.iloc[:, :width], header.at, replace(form, delimiter=mark))
    table.short = lengths[1:] < width
    return table


def _header(lines: list[str], mark: str, form: Format, keys: dict[str, int]) -> tuple[Header, int]:
    """The header if `mark` is the delimiter, and the number of characters above it."""
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
    head = []
    lines_above = [0]
    with suppress(csv.Error):  # A cell too long for the csv module lies below the header.
        for row in reader:
            head.append(row)
            lines_above.append(reader.line_num)
    header = tables.find_header(head, keys, form.header_row)
    return header, sum(map(len, lines[: lines_above[header.at]]))


def _row_lengths(name: str, text: str, mark: str, at: int) -> Codes:
    """The cells in each row. pandas pads a short row, and lets a stray quote swallow rows."""
    opening = rf'(?<![^{re.escape(mark)}\r\n]) *"'
    edge = rf"(?![^{re.escape(mark)}\r\n])"
    outline = re.sub(rf'{opening}(?:[^"]++|"")*+"{edge}', "q", text) if '"' in text else text
    outline = outline.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
    if '"' in outline and (stray := re.search(opening, outline)):
        row = at + 1 + outline.count("\n", 0, stray.start())
        raise InputError(
            f"{name}, row {row}: a quoted cell does not end properly; close the quote, and double "
            "any quote inside the cell"
        )
    lines = pc.split_pattern(pa.scalar(outline.encode(errors="replace"), pa.large_binary()), "\n")
    return pc.count_substring(lines.values, mark).to_numpy() + 1


def _json(name: str, text: str, *, is_list: bool) -> pd.DataFrame:
    def parsed(text: str, number: int) -> list | dict:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, row {number + error.lineno - 1}: not valid JSON "
                f"({printable(error.msg)}); write one object on each line, and no comments"
            ) from None

    if is_list:
        records: dict = dict(enumerate(parsed(text, 1), 1))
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
