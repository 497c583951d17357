"""From a file or a DataFrame to a `Table`: unpack it, and hand it to its format's reader."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias

import pandas as pd
import pyarrow as pa

from ppl_its.errors import InputError
from ppl_its.io import columnar, plain, workbooks
from ppl_its.io.grids import Format, check_bytes, from_frame
from ppl_its.io.table import Table, drop_idle_rows, header_key
from ppl_its.io.text import listed, printable

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_COMPRESSED: dict[str, Callable[[Path], IO[bytes] | io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pa.input_stream,
    ".lz4": pa.input_stream,
}
_WORKBOOK, _ZIP, _TAR = "an .xlsx workbook", "a zip archive", "a tar archive"
# How each format's bytes begin. Where a text could begin so too, a zero byte must follow.
_READ = {
    _ZIP: rb"PK\x03\x04",
    _TAR: rb".{257}ustar(\0|  \0)",
    "Parquet": rb"PAR1.*\0",
    "Feather": rb"ARROW1\0|FEA1\0",
    "Arrow": rb"\xff{4}...\0",
    "ORC": rb"ORC(?=.*\0).*ORC.\Z",
    "Stata": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01",
}
_SAVE = "save the table as CSV"
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file; save it as .xlsx or CSV",
    rb"RD[ABX][23]\n|[ABX]\n\0\0\0[\x02\x03]": "R data; save the table with write.csv",
    rb"\$FL[23]@": f"SPSS data; {_SAVE}",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": f"SAS data; {_SAVE}",
    rb"MATLAB \d\.\d MAT-file": f"MATLAB data; {_SAVE}",
    rb"\x89HDF": f"HDF5 or NetCDF; {_SAVE}",
    rb"\x93NUMPY": f"a NumPy array; {_SAVE}",
    rb"Obj\x01": f"Avro data; {_SAVE}",
    rb"SQLite format 3\0": f"an SQLite database; {_SAVE}",
    rb"\x80[\x02-\x05]": f"a Python pickle, which could run code when read; {_SAVE}",
    rb"%PDF-": f"a PDF; {_SAVE}",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it first",
    rb"\x1f\x8b": "compressed with gzip; end its name in .gz",
    rb"BZh\d1AY&SY": "compressed with bzip2; end its name in .bz2",
    rb"\xfd7zXZ": "compressed with xz; end its name in .xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard; end its name in .zst",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; end its name in .lz4",
}
# Formats that are zip archives, by a file that each holds.
_REFUSED_ZIPS = {
    "xl/workbook.bin": "an .xlsb workbook; save it as .xlsx or CSV",
    "content.xml": "an OpenDocument file; save it as .xlsx or CSV",
    "Index/Document.iwa": "an Apple Numbers file; export it as .xlsx or CSV",
    "word/document.xml": f"a Word document; {_SAVE}",
}


def load(source: Any, form: Format, expected: Mapping[str, int], what: str = "log") -> Table:
    """Read `source`. The header is the row whose `expected` names weigh most."""
    if isinstance(source, pd.DataFrame):
        table = from_frame(f"the {what} DataFrame", source)
    elif isinstance(source, str | os.PathLike):
        keys = {header_key(name): weight for name, weight in expected.items()}
        table = _from_file(Path(source), form, keys, what)
    else:
        raise InputError(f"the {what} must be a path or a DataFrame, not {type(source).__name__}")
    table.decimal = form.decimal
    drop_idle_rows(table)
    if not len(table):
        # Formulas that were never computed look like empty rows.
        raise next(
            iter(table.errors_if_read.values()), table.error("there are no rows below the header")
        )
    return table


def _from_file(path: Path, form: Format, keys: dict[str, int], what: str) -> Table:
    name = printable(path)
    if path.suffix.lower() in (".rds", ".rda", ".rdata"):  # From outside, these look like gzip.
        raise InputError(f"{name}: the file is R data; save the table with write.csv")
    data = _contents(name, path)
    kind = _kind(name, data)
    if kind in (_ZIP, _TAR):
        with _reading(name, kind):
            data = _only_member(name, data, kind)
        kind = _kind(name, data)
    if kind in (_ZIP, _TAR):
        raise InputError(f"{name}: the archive holds another archive; unpack it first")
    if form.sheet is not None and kind != _WORKBOOK:
        raise InputError(f"{name}: the file is not an Excel workbook; leave out --sheet")
    if kind is None:
        return plain.read(name, data, form, keys)
    with _reading(name, kind):
        if kind == _WORKBOOK:
            return workbooks.read(name, data, form, keys, what)
        return columnar.read(name, data, kind)


def _contents(name: str, path: Path) -> bytes:
    """The file's bytes, unpacked a piece at a time so as to stop at the limit."""
    suffix, data = path.suffix.lower(), io.BytesIO()
    with _reading(
        name, f"the {suffix} file that its name says it is" if suffix in _COMPRESSED else "a file"
    ):
        check_bytes(name, path.stat().st_size)
        with _COMPRESSED.get(suffix, io.FileIO)(path) as file:
            while piece := file.read(1 << 24):
                data.write(piece)
                check_bytes(name, data.tell())
    return data.getvalue()


def _kind(name: str, data: bytes) -> str | None:
    """The format of `data`, or None for text."""
    for start, refusal in _REFUSED.items():
        if re.match(start, data, re.DOTALL):
            raise InputError(f"{name}: the file is {refusal}")
    kind = next((kind for kind, start in _READ.items() if re.match(start, data, re.DOTALL)), None)
    if kind != _ZIP:
        return kind
    with _reading(name, f"{_WORKBOOK} or {_ZIP}"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    # zipfile unpacks no more than the sizes that the archive declares.
    check_bytes(name, sum(member.file_size for member in archive.infolist()))
    for part, refusal in _REFUSED_ZIPS.items():
        if part in archive.namelist():
            raise InputError(f"{name}: the file is {refusal}")
    return _WORKBOOK if "[Content_Types].xml" in archive.namelist() else _ZIP


def _only_member(name: str, data: bytes, kind: str) -> bytes:
    if kind == _ZIP:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = [member.filename for member in archive.infolist() if not member.is_dir()]
            return archive.read(_only(name, files))
    with tarfile.TarFile(fileobj=io.BytesIO(data)) as tar:
        members = {member.name: member for member in tar if member.isfile()}
        member = members[_only(name, list(members))]
        check_bytes(name, member.size)
        file = tar.extractfile(member)
        return file.read() if file else b""


def _only(name: str, files: list[str]) -> str:
    # macOS adds hidden files to each archive that it makes.
    files = [file for file in files if not PurePosixPath(file).name.startswith(".")]
    if len(files) != 1:
        raise InputError(
            f"{name}: the archive holds {listed(files) or 'no file'}; unpack it, and give one file"
        )
    return files[0]


@contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged file can fail anywhere in these libraries.
        cause = printable(getattr(error, "strerror", None) or error)
        raise InputError(f"{name}: cannot be read as {kind}: {cause}") from None
