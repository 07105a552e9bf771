"""Parquet: a list of numbers is a vector, and a list of vectors or of strings is a sequence."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distsess import files
from distsess.data.source import Source
from distsess.data.streams import (
    CHUNK_VALUES,
    MAX_DENSE_WIDTH,
    MAX_STREAMS,
    Chunk,
    Fault,
    Stream,
    first,
    row_of,
    starts_of,
)
from distsess.errors import InputError

_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


def read_parquet(source: Source) -> Iterator[Chunk]:
    path, done = files.local_copy(source.path), 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if not file.metadata.num_rows:
                return
            if file.metadata.num_columns > MAX_STREAMS:
                raise InputError(f"{source.path}: more than the limit of {MAX_STREAMS:,} columns")
            group = file.metadata.row_group(0)
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            step = max(1, CHUNK_VALUES * max(1, group.num_rows) // max(100, values))
            for batch in file.iter_batches(step):
                batch.validate(full=True)
                streams = {
                    name: partial(_stream, column, partial(_fault, source.path, done, name))
                    for name, column in zip(batch.schema.names, batch.columns, strict=True)
                    if not name.startswith("__index_level_")  # pandas' row numbers
                }
                yield Chunk(source.path, "row", done + 1 + np.arange(len(batch)), streams)
                done += len(batch)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{source.path}, row {done + 1}: not valid Parquet: {error}") from None


def _fault(path: str, above: int, name: str, row: int, problem: str) -> InputError:
    return InputError(f"{path}, row {above + row + 1}: {name}: {problem}")


def _is_numeric(kind: pa.DataType) -> bool:
    return any(test(kind) for test in _NUMERIC)


def _stream(column: pa.Array, fault: Fault) -> Stream:
    if _is_numeric(column.type):
        exact = pa.types.is_integer(column.type) and not column.null_count  # ids may pass 2**53
        numbers = column if exact else column.cast(pa.float64(), safe=False)
        return Stream(numbers.to_numpy(zero_copy_only=False)[:, None])
    if not any(test(column.type) for test in _LISTS):
        try:
            return Stream(column.cast(pa.string()))
        except pa.ArrowException:
            raise fault(0, f"cannot use the type {column.type}; add it to `ignore`") from None
    lengths = np.asarray(pc.list_value_length(column).fill_null(0))
    if (row := first(lengths == 0)) is not None:
        raise fault(row, "the list is empty or missing")
    starts = starts_of(lengths)
    inner = _stream(column.flatten(), lambda step, problem: fault(row_of(starts, step), problem))
    if inner.starts is not None:
        raise fault(0, f"the type {column.type} is nested too deeply; add it to `ignore`")
    if not _is_numeric(column.type.value_type):
        return Stream(inner.values, starts)
    if (row := first(lengths != lengths[0])) is not None:
        advice = "store a sequence as a list of lists"
        raise fault(row, f"{lengths[row]} numbers, where other rows have {lengths[0]}; {advice}")
    if lengths[0] > MAX_DENSE_WIDTH:
        raise fault(0, f"wider than the limit of {MAX_DENSE_WIDTH:,} dense values")
    return Stream(inner.values.reshape(len(column), -1))
