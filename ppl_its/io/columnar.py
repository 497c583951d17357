"""Formats whose columns have types: Parquet, Feather, ORC and Stata."""

import io
from collections.abc import Iterable

import pandas as pd
import pyarrow as pa

from ppl_its.io.grids import check_bytes, check_size, from_frame
from ppl_its.io.table import Table


def read(name: str, data: bytes, kind: str) -> Table:
    table = from_frame(name, READERS[kind](name, data))
    table.cells.index = pd.RangeIndex(1, len(table) + 1)
    return table


def _parquet(name: str, data: bytes) -> pd.DataFrame:
    from pyarrow import parquet

    file = parquet.ParquetFile(pa.BufferReader(data))
    check_size(name, file.metadata.num_rows, file.metadata.num_columns)
    return _gather(name, file.schema_arrow, file.iter_batches(batch_size=4096))


def _feather(name: str, data: bytes) -> pd.DataFrame:
    if data.startswith(b"FEA1"):  # The first version has neither batches nor compression.
        from pyarrow import feather

        return feather.read_feather(pa.BufferReader(data))
    file = pa.ipc.open_file(data)
    return _gather(name, file.schema, map(file.get_batch, range(file.num_record_batches)))


def _stream(name: str, data: bytes) -> pd.DataFrame:
    stream = pa.ipc.open_stream(data)
    return _gather(name, stream.schema, stream)


def _orc(name: str, data: bytes) -> pd.DataFrame:
    from pyarrow import orc

    file = orc.ORCFile(pa.BufferReader(data))
    check_size(name, file.nrows, len(file.schema))
    return _gather(name, file.schema, map(file.read_stripe, range(file.nstripes)))


def _stata(name: str, data: bytes) -> pd.DataFrame:
    return pd.read_stata(io.BytesIO(data))


def _gather(name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pd.DataFrame:
    """Unpack a batch at a time, so as to stop at the limits."""
    kept, rows, size = [], 0, 0
    for batch in batches:
        rows, size = rows + batch.num_rows, size + batch.nbytes
        check_size(name, rows, len(schema))
        check_bytes(name, size)
        kept.append(batch)
    return pa.Table.from_batches(kept, schema).to_pandas(integer_object_nulls=True)


READERS = {"Parquet": _parquet, "Feather": _feather, "Arrow": _stream, "ORC": _orc, "Stata": _stata}
