"""From a file or a frame to a `Table`: unpack it, and hand it to its format's reader."""

import io
import lzma
import os
import re
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, TypeAlias, runtime_checkable

import pandas as pd
import pyarrow as pa

from ppl_its.errors import InputError
from ppl_its.io import columnar, plain, workbooks
from ppl_its.io.grids import check_size, from_frame
from ppl_its.io.table import Format, Table, drop_idle_rows, header_key
from ppl_its.runtime.text import listed, printable


@runtime_checkable
class ArrowStream(Protocol):
    """A Polars frame, an Arrow table, or anything else that Arrow's own interface can read."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | ArrowStream

_WORKBOOK, _ZIP, _TAR = "an .xlsx workbook", "a zip archive", "a tar archive"
# How each format's bytes begin. Where a text could begin so too, a zero byte must follow.
_COMPRESSED = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}
_READ = {
    _ZIP: rb"PK\x03\x04",
    _TAR: rb".{257}ustar(\0|  \0)",
    "Parquet": rb"PAR1.*\0",
    "Feather": rb"ARROW1\0|FEA1\0",
    "Arrow": rb"\xff{4}...\0",
    "ORC": rb"ORC(?=.*\0).*ORC.\Z",
    "Stata": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01",
}
_REFUSED = {
    "an old or encrypted Excel file": rb"\xd0\xcf\x11\xe0",
    "an OpenDocument file": rb"PK\x03\x04.{26}mimetype",
    "R data, which write.csv converts": rb"RD[ABX][23]\n|[ABX]\n\0\0\0[\x02\x03]",
    "SPSS data": rb"\$FL[23]@",
    "SAS data": rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}",
    "an SQLite database": rb"SQLite format 3\0",
    "a Python pickle, which could run code when read": rb"\x80[\x02-\x05]",
    "a PDF": rb"%PDF-",
}


def load(source: Any, form: Format, expected: Mapping[str, int], what: str = "log") -> Table:
    """Read `source`. The header is the row whose `expected` names weigh most."""
    if isinstance(source, str | os.PathLike):
        keys = {header_key(name): weight for name, weight in expected.items()}
        table = _from_path(Path(source), form, keys, what)
    else:
        table = from_memory(source, form, what)
    drop_idle_rows(table)
    if not len(table):  # Formulas that were never computed look like empty rows.
        errors = (fault for fault in table.faults.values() if isinstance(fault, InputError))
        raise next(errors, table.error("there are no rows below the header"))
    return table


def from_memory(source: Any, form: Format, what: str) -> Table:
    if isinstance(source, pd.DataFrame):
        return from_frame(f"the {what} DataFrame", source, form)
    if not isinstance(source, ArrowStream):
        raise InputError(
            f"the {what} must be a path, a pandas or Polars DataFrame or an Arrow table, not "
            + type(source).__name__
        )
    with _reading(name := f"the {what} {type(source).__name__}", "an Arrow table"):
        return columnar.from_arrow(name, source, form)


def _from_path(path: Path, form: Format, keys: dict[str, int], what: str) -> Table:
    name = printable(path)
    with _reading(name, "a folder of Parquet files" if path.is_dir() else "a file"):
        if path.is_dir():
            return columnar.from_folder(name, path, form)
        check_size(name, 0, 0, path.stat().st_size)
        data = _contents(name, path.open("rb"))
    if (kind := _kind(name, data)) in _COMPRESSED:
        with _reading(name, kind):
            file = io.BytesIO(data)
            data = _contents(name, lzma.open(file) if kind == "xz" else pa.input_stream(file, kind))  # noqa: SIM115
    if (kind := _kind(name, data)) in (_ZIP, _TAR):
        with _reading(name, kind):
            data = _contents(name, _only_member(name, data, kind))
    if (kind := _kind(name, data)) in (_ZIP, _TAR, *_COMPRESSED):
        raise InputError(f"{name}: the archive holds another archive; unpack it first")
    if form.sheet is not None and kind != _WORKBOOK:
        raise InputError(f"{name}: the file is not an Excel workbook; leave out `sheet`")
    with _reading(name, kind):
        if kind == "text":
            return plain.read(name, data, form, keys)
        if kind == _WORKBOOK:
            return workbooks.read(name, data, form, keys, what)
        return columnar.read(name, data, kind, form)


def _contents(name: str, file: IO[bytes] | io.BufferedIOBase) -> bytes:
    """Unpacked a piece at a time, so as to stop at the limit."""
    with file, io.BytesIO() as data:
        while data.write(file.read(1 << 24)):
            check_size(name, 0, 0, data.tell())
        return data.getvalue()


def _kind(name: str, data: bytes) -> str:
    starts = (_REFUSED | _COMPRESSED | _READ).items()
    kind = next((kind for kind, start in starts if re.match(start, data, re.DOTALL)), "text")
    if kind == _ZIP:
        with _reading(name, f"{_WORKBOOK} or {_ZIP}"):
            archive = zipfile.ZipFile(io.BytesIO(data))
        # zipfile unpacks no more than the sizes that the archive declares.
        check_size(name, 0, 0, sum(member.file_size for member in archive.infolist()))
        kind = _WORKBOOK if "[Content_Types].xml" in archive.namelist() else _ZIP
        kind = "an .xlsb workbook" if "xl/workbook.bin" in archive.namelist() else kind
    if kind not in ("text", _WORKBOOK, *_COMPRESSED, *_READ):
        raise InputError(f"{name}: the file is {kind}; save the table as CSV")
    return kind


def _only_member(name: str, data: bytes, kind: str) -> IO[bytes]:
    file = io.BytesIO(data)
    archive: Any = zipfile.ZipFile(file) if kind == _ZIP else tarfile.TarFile(fileobj=file)
    files = archive.namelist() if kind == _ZIP else [x.name for x in archive if x.isfile()]
    # macOS adds hidden files to each archive that it makes.
    files = [x for x in files if not (x.endswith("/") or PurePosixPath(x).name.startswith("."))]
    if len(files) != 1:
        held = listed(files) or "no file"
        raise InputError(f"{name}: the archive holds {held}; unpack it, and give one file")
    return archive.open(files[0]) if kind == _ZIP else archive.extractfile(files[0])


@contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged file can fail anywhere in these libraries.
        cause = printable(getattr(error, "strerror", None) or error)
        raise InputError(f"{name}: cannot be read as {kind}: {cause}") from None
