"""Tables whose columns have types: Arrow's formats, frames that speak Arrow, and Stata."""

import io
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ppl_its.io.grids import check_size, from_frame
from ppl_its.io.table import Format, Table
from ppl_its.runtime.text import quoted


def read(name: str, data: bytes, kind: str, form: Format) -> Table:
    from pyarrow import feather, parquet  # Slow to import.

    file: Any = pa.BufferReader(data)
    if kind == "Stata":
        return _stata(name, data, form)
    if kind == "Parquet":
        file = parquet.ParquetFile(file)
        return _gather(name, file.schema_arrow, file.iter_batches(batch_size=4096), form)
    if kind == "ORC":
        file = import_module("pyarrow.orc").ORCFile(file)  # Not every build of Arrow has it.
        return _gather(name, file.schema, map(file.read_stripe, range(file.nstripes)), form)
    if data.startswith(b"ARROW1"):
        file = pa.ipc.open_file(file)
        return _gather(name, file.schema, map(file.get_batch, range(file.num_record_batches)), form)
    opened = pa.ipc.open_stream if kind == "Arrow" else feather.read_table
    return from_arrow(name, opened(file), form)


def from_arrow(name: str, source: Any, form: Format) -> Table:
    """From anything with Arrow's stream interface, as a Polars frame has."""
    stream = pa.RecordBatchReader.from_stream(source)
    return _gather(name, stream.schema, stream, form)


def from_folder(name: str, path: Path, form: Format) -> Table:
    """Its Parquet files in the order of their paths. A subfolder such as day=3 adds a column."""
    from pyarrow import dataset

    found = dataset.dataset(path, partitioning="hive")
    if not (schemas := [file.physical_schema for file in found.get_fragments()]):
        raise FileNotFoundError("it is empty")
    # Left to itself, Arrow takes the first file's columns only, and reads arm=007 as 7.
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    for key in found.schema.names:
        schema = schema if key in schema.names else schema.append(pa.field(key, pa.string()))
    whole = dataset.dataset(path, schema, partitioning=dataset.partitioning(schema, flavor="hive"))
    return _gather(name, schema, whole.to_batches(), form)


def _gather(name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], form: Format) -> Table:
    """Unpack a batch at a time, so as to stop at the limits."""
    kept, rows, size = [], 0, 0
    for batch in batches:
        rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
        check_size(name, rows, len(schema), size)
        kept.append(batch)
    whole = pa.Table.from_batches(kept, schema)
    for at, field in enumerate(schema):  # Polars numbers its categories in a way that pandas lacks.
        if pa.types.is_unsigned_integer(getattr(field.type, "index_type", pa.int32())):
            whole = whole.set_column(at, field.name, pa.array(whole[at].to_pylist()))
    frame = whole.to_pandas(integer_object_nulls=True)
    return _numbered(from_frame(name, frame, form))


def _stata(name: str, data: bytes, form: Format) -> Table:
    try:
        return _numbered(from_frame(name, pd.read_stata(io.BytesIO(data)), form))
    except ValueError:  # pandas refuses a whole file if two codes of one column share a label.
        codes = pd.read_stata(io.BytesIO(data), convert_categoricals=False)
    table = _numbered(from_frame(name, codes, form))
    for at, header in enumerate(table.headers):
        try:
            table.cells[at] = pd.read_stata(io.BytesIO(data), columns=[header])[header].array
        except ValueError:
            table.faults[at] = table.error(
                f"several codes of {quoted(header)} share a label; give each its own, or decode it"
            )
    return table


def _numbered(table: Table) -> Table:
    table.cells.index = pd.RangeIndex(1, len(table) + 1)
    return table
