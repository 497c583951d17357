"""From a file, a folder or a frame to a `Sheet`. Text and workbooks have readers of their own."""

import io
import lzma
import os
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import IO, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa

from ppl_its.errors import InputError
from ppl_its.io import idle, plain
from ppl_its.io.table import Format, Sheet, check_size, from_frame, header_key
from ppl_its.runtime.text import listed, printable, quoted


@runtime_checkable
class ArrowStream(Protocol):
    """A Polars frame, an Arrow table, or anything else that Arrow's own interface can read."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


@runtime_checkable
class _PolarsFrame(Protocol):
    columns: list[str]

    def get_columns(self) -> list[Iterable[object]]: ...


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


def load(source: object, form: Format, expected: Mapping[str, int], what: str = "log") -> Sheet:
    """Read `source`. The header is the row whose `expected` names weigh most."""
    if isinstance(source, str | os.PathLike):
        keys = {header_key(name): weight for name, weight in expected.items()}
        table = _from_path(Path(source), form, keys, what)
    else:
        table = from_memory(source, form, what)
    idle.skip_blank_rows(table)
    return table


def from_memory(source: object, form: Format, what: str) -> Sheet:
    if isinstance(source, pd.DataFrame):
        return from_frame(f"the {what} DataFrame", source, form)
    if not isinstance(source, ArrowStream):
        raise InputError(
            f"the {what} must be a path, a pandas or Polars DataFrame or an Arrow table, not "
            + type(source).__name__
        )
    with _reading(name := f"the {what} {type(source).__name__}", "an Arrow table"):
        if isinstance(source, _PolarsFrame):
            source = pa.table(list(map(_as_arrow, source.get_columns())), source.columns)
        stream = pa.RecordBatchReader.from_stream(source)
        return _from_batches(name, stream.schema, stream, form)


def _as_arrow(column: Iterable[object]) -> pa.ChunkedArray | pa.Array:
    try:
        return pa.chunked_array(column)
    except pa.ArrowInvalid:  # Arrow lacks some of Polars' types, such as Int128.
        return pa.array([None if cell is None else str(cell) for cell in column], pa.string())


def _from_path(path: Path, form: Format, keys: dict[str, int], what: str) -> Sheet:
    name = printable(path)
    with _reading(name, "a folder of Parquet files" if path.is_dir() else "a file"):
        if path.is_dir():
            return _from_folder(name, path, form)
        check_size(name, 0, 0, path.stat().st_size)
        data = _contents(name, path.open("rb"))
    if (kind := _kind(name, data)) in _COMPRESSED:
        with _reading(name, kind):
            file = io.BytesIO(data)
            with lzma.open(file) if kind == "xz" else pa.input_stream(file, kind) as unpacked:
                data = _contents(name, unpacked)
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
            from ppl_its.io import workbooks  # Slow to import, and most logs are not workbooks.

            return workbooks.read(name, data, form, keys, what)
        if kind == "Stata":
            return _from_stata(name, data, form)
        return _from_batches(name, *_batches(data, kind), form)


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
    if kind == _ZIP:
        archive = zipfile.ZipFile(file)
        files = archive.namelist()
    else:
        tar = tarfile.TarFile(fileobj=file)
        files = [member.name for member in tar if member.isfile()]
    # macOS adds hidden files to each archive that it makes.
    files = [x for x in files if not (x.endswith("/") or PurePosixPath(x).name.startswith("."))]
    if len(files) != 1:
        held = listed(files) or "no file"
        raise InputError(f"{name}: the archive holds {held}; unpack it, and give one file")
    return archive.open(files[0]) if kind == _ZIP else tar.extractfile(files[0]) or io.BytesIO()


def _batches(data: bytes, kind: str) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    from pyarrow import feather, parquet  # Slow to import.

    buffer = pa.BufferReader(data)
    if kind == "Parquet":
        file = parquet.ParquetFile(buffer)
        return file.schema_arrow, file.iter_batches(batch_size=4096)
    if kind == "ORC":
        file = import_module("pyarrow.orc").ORCFile(buffer)  # Not every build of Arrow has it.
        return file.schema, map(file.read_stripe, range(file.nstripes))
    if data.startswith(b"ARROW1"):
        file = pa.ipc.open_file(buffer)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    file = pa.ipc.open_stream(buffer) if kind == "Arrow" else feather.read_table(buffer).to_reader()
    return file.schema, file


def _from_folder(name: str, path: Path, form: Format) -> Sheet:
    """Its Parquet files in the order of their paths. A subfolder such as day=3 adds a column."""
    from pyarrow import dataset

    if (path / "_delta_log").exists() or (path / ".hoodie").exists():
        raise InputError(
            f"{name}: a Delta Lake or Hudi table keeps the files of rows that were removed; read "
            "it with its own library, such as by polars.read_delta, and give or save that table"
        )
    path = path.resolve()
    files = list(dataset.dataset(path).get_fragments())
    if not files:
        raise FileNotFoundError("it is empty")
    # Left to itself, Arrow takes the first file's columns only, and reads arm=007 as 7.
    held = pa.unify_schemas([file.physical_schema for file in files], promote_options="permissive")
    subfolders = (part for file in files for part in Path(file.path).relative_to(path).parts[:-1])
    keys = dict.fromkeys(part.partition("=")[0] for part in subfolders if "=" in part)
    added = pa.schema([(key, pa.string()) for key in keys if key not in held.names])
    schema = pa.unify_schemas([held, added])
    whole = dataset.dataset(path, schema, partitioning=dataset.partitioning(added, flavor="hive"))
    return _from_batches(name, schema, whole.to_batches(), form)


def _from_batches(name: str, schema: pa.Schema, batches: Iterable, form: Format) -> Sheet:
    """Unpack a batch at a time, so as to stop at the limits."""
    kept = []
    rows = size = 0
    for batch in batches:
        rows += batch.num_rows
        size += batch.get_total_buffer_size()
        check_size(name, rows, len(schema), size)
        kept.append(batch)
    whole = pa.Table.from_batches(kept, schema)
    suited = [at for at, field in enumerate(schema) if _suits_pandas(field.type)]
    table = _numbered(name, whole.select(suited).to_pandas(integer_object_nulls=True), form)
    for at in sorted(set(range(len(schema))) - set(suited)):
        table.packed[table.append(schema.names[at], np.arange(rows))] = whole[at]
    return table


def _suits_pandas(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):  # Polars numbers its categories in a way that pandas lacks.
        return pa.types.is_signed_integer(kind.index_type)
    return not (pa.types.is_nested(kind) or pa.types.is_time(kind))


def _from_stata(name: str, data: bytes, form: Format) -> Sheet:
    try:
        return _numbered(name, pd.read_stata(io.BytesIO(data)), form)
    except ValueError:  # pandas refuses a whole file if two codes of one column share a label.
        table = _numbered(name, pd.read_stata(io.BytesIO(data), convert_categoricals=False), form)
    for at, header in enumerate(table.headers):
        try:
            table.cells[at] = pd.read_stata(io.BytesIO(data), columns=[header])[header].array
        except ValueError:
            table.faults[at] = table.error(
                f"several codes of {quoted(header)} share a label; give each its own, or decode it"
            )
    return table


def _numbered(name: str, frame: pd.DataFrame, form: Format) -> Sheet:
    table = from_frame(name, frame, form)
    table.cells.index = pd.RangeIndex(1, len(table) + 1)
    return table


@contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged file can fail anywhere in these libraries.
        cause = printable(getattr(error, "strerror", None) or error)
        raise InputError(f"{name}: cannot be read as {kind}: {cause}") from None
