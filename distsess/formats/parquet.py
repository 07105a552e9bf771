"""Parquet: a list of numbers is a vector, and a list of vectors or of strings is a sequence."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distsess import files
from distsess.errors import InputError
from distsess.formats.columns import (
    CHUNK_BYTES,
    CHUNK_VALUES,
    LEAVE_OUT,
    MAX_COLUMNS,
    MAX_DENSE_WIDTH,
    Chunk,
    Column,
    Fault,
    first,
    row_of,
    starts_of,
)
from distsess.formats.memory import TRIFLE, check_room
from distsess.formats.progress import note_share_read
from distsess.formats.source import Source

_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
_COPIES = 4  # of a batch, while it is decoded and converted
_RECORDS, _RECORDS_BYTES = 256, 2**23  # the most that become Python objects at once
_FAILURES = (MemoryError, pa.ArrowException, OSError, UnicodeError)
_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


def read_parquet(source: Source) -> Iterator[Chunk]:
    path, done = files.local_copy(source.path), 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if not file.metadata.num_rows:
                return
            if file.metadata.num_columns > MAX_COLUMNS:
                raise InputError(f"{source.path}: more than the limit of {MAX_COLUMNS:,} columns")
            group = file.metadata.row_group(0)
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            step = max(1, CHUNK_VALUES * max(1, group.num_rows) // max(100, values))
            harmless = min(CHUNK_BYTES // min(step, file.metadata.num_rows), TRIFLE // _COPIES)
            row_size = max(_row_sizes(path, file.metadata, harmless))
            check_room(_COPIES * row_size, f"{source.path}: a row, once expanded,")
            for batch in file.iter_batches(min(step, max(1, CHUNK_BYTES // row_size))):
                batch.validate(full=True)
                parsers = {
                    name: partial(_column, column, partial(_fault, source.path, done, name))
                    for name, column in zip(batch.schema.names, batch.columns, strict=True)
                    if not name.startswith("__index_level_")  # pandas' row numbers
                }
                yield Chunk(source.path, "row", done + 1 + np.arange(len(batch)), parsers)
                done += len(batch)
    except _FAILURES as error:
        raise _unreadable(source.path, done + 1, error) from None


def read_records(uri: str, columns: Collection[str]) -> Iterator[dict[str, Any]]:
    """Those of `columns` that the file has. If none, its own are there as None, for a message."""
    path, done = files.local_copy(uri), 0
    try:
        with pq.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            names, rows = file.schema_arrow.names, file.metadata.num_rows
            wanted = [name for name in names if name in columns]
            if not (wanted and rows):
                yield from (dict.fromkeys(names) for _ in range(rows))
                return
            row_size = max(_row_sizes(path, file.metadata, _RECORDS_BYTES // _RECORDS))
            check_room(_COPIES * row_size, f"{uri}: a row, once expanded,")
            step = min(_RECORDS, max(1, _RECORDS_BYTES // row_size))
            # Group by group, since pyarrow cannot join the dictionaries of a nested column.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(step, [group], wanted, use_threads=False):
                    for record in _records_in(batch):
                        yield record
                        done += 1
                    note_share_read(done / rows)
    except _FAILURES as error:
        raise _unreadable(uri, done + 1, error) from None


def _records_in(batch: pa.RecordBatch) -> Iterable[dict[str, Any]]:
    try:
        return _as_in_json(batch)
    except _FAILURES:  # one by one, to fail at the row that is at fault
        return (_as_in_json(batch.slice(row, 1))[0] for row in range(len(batch)))


def _as_in_json(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Spark writes messages as maps, and Impala and Hive write text as bytes."""
    types = str(batch.schema.types)  # both conversions are slow, and few files need them
    records = batch.to_pylist(maps_as_pydicts="lossy" if "map<" in types else None)
    return list(map(_with_text, records) if "binary" in types else records)


def _with_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_text(key): _with_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_text, value))
    if isinstance(value, bytes):
        with suppress(UnicodeError):  # left as it is, to be refused only where text is needed
            return value.decode()
    return value


def _unreadable(uri: str, row: int, error: Exception) -> InputError:
    problem = f"not valid Parquet: {error}"
    if isinstance(error, MemoryError):
        problem = "once expanded, the rows from here on do not fit in memory"
    return InputError(f"{uri}, row {row}: {problem}")


def _row_sizes(path: Path, metadata: pq.FileMetaData, harmless: int) -> Iterator[int]:
    """The expanded bytes of a row in each group. A value that recurs is stored only once.

    Up to `harmless` bytes a bound from the metadata will do, and nothing is read.
    """
    texts = [c.path for c in metadata.schema if c.physical_type == "BYTE_ARRAY"]
    with pq.ParquetFile(
        path, metadata=metadata, read_dictionary=texts, buffer_size=2**20, pre_buffer=False
    ) as file:
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            columns = list(map(group.column, range(group.num_columns)))
            size = _row_size(columns, group.num_rows, lambda c: c.total_uncompressed_size)
            if size > harmless and (coded := [c.path_in_schema for c in columns if _is_coded(c)]):
                top = next(file.iter_batches(1, [index], coded, use_threads=False))
                longest: dict[str, int] = {}
                for name, column in zip(top.schema.names, top.columns, strict=True):
                    longest[name] = max(longest.get(name, 0), _longest_entry(column))
                size = _row_size(columns, group.num_rows, partial(_of_its_field, longest))
            yield size


def _row_size(
    columns: list[pq.ColumnChunkMetaData],
    rows: int,
    longest_entry: Callable[[pq.ColumnChunkMetaData], int],
) -> int:
    size = 0
    for column in columns:
        each = 8 + (longest_entry(column) if _is_coded(column) else 0)
        size += max(column.total_uncompressed_size, column.num_values * each)
    return 1 + size // max(1, rows)


def _is_coded(column: pq.ColumnChunkMetaData) -> bool:
    is_text = column.physical_type == "BYTE_ARRAY"
    return bool(is_text and column.has_dictionary_page and column.num_values)


def _of_its_field(sizes: dict[str, int], column: pq.ColumnChunkMetaData) -> int:
    """A column's path begins with the name of its field, which may itself hold dots."""
    names = accumulate(column.path_in_schema.split("."), "{}.{}".format)
    return max(sizes.get(name, 0) for name in names)


def _longest_entry(column: pa.Array) -> int:
    """Of the dictionary, which comes whole with the first row."""
    if pa.types.is_dictionary(column.type):
        return int(pc.max(pc.binary_length(column.dictionary)).as_py() or 0)
    return _longest_entry(column.values) if any(test(column.type) for test in _LISTS) else 0


def _fault(path: str, above: int, name: str, row: int, problem: str) -> InputError:
    return InputError(f"{path}, row {above + row + 1}: {name}: {problem}")


def _is_numeric(kind: pa.DataType) -> bool:
    return any(test(kind) for test in _NUMERIC)


def _column(column: pa.Array, fault: Fault) -> Column:
    if _is_numeric(column.type):
        exact = pa.types.is_integer(column.type) and not column.null_count  # ids may pass 2**53
        numbers = column if exact else column.cast(pa.float64(), safe=False)
        return Column(numbers.to_numpy(zero_copy_only=False)[:, None])
    if not any(test(column.type) for test in _LISTS):
        try:
            return Column(column.cast(pa.string()))
        except pa.ArrowException:
            raise fault(0, f"cannot use the type {column.type}; {LEAVE_OUT}") from None
    lengths = np.asarray(pc.list_value_length(column).fill_null(0))
    if (row := first(lengths == 0)) is not None:
        raise fault(row, "the list is empty or missing")
    starts = starts_of(lengths)
    inner = _column(column.flatten(), lambda step, problem: fault(row_of(starts, step), problem))
    if inner.starts is not None:
        raise fault(0, f"the type {column.type} is nested too deeply; {LEAVE_OUT}")
    if not _is_numeric(column.type.value_type):
        return Column(inner.values, starts)
    if (row := first(lengths != lengths[0])) is not None:
        advice = "store a sequence as a list of lists"
        raise fault(row, f"{lengths[row]} numbers, where other rows have {lengths[0]}; {advice}")
    if lengths[0] > MAX_DENSE_WIDTH:
        raise fault(0, f"wider than the limit of {MAX_DENSE_WIDTH:,} dense values")
    return Column(inner.values.reshape(len(column), -1))
