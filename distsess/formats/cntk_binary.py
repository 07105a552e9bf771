"""CNTK's two binary layouts: blocks of streams (its "LibSVM binary"), and DSSM's sparse rows."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from distsess import files
from distsess.errors import InputError
from distsess.formats.columns import (
    CHUNK_VALUES,
    MAX_COLUMNS,
    MAX_DENSE_WIDTH,
    MAX_SPARSE_WIDTH,
    Chunk,
    Column,
    Indices,
    sparse_rows,
    starts_of,
)
from distsess.formats.source import Source

_INT32, _INT64 = "<i4", "<i8"
_MAX_NAME = 1000


class _Cursor:
    """Reads a mapped file. Each size is checked against what is left, and nothing is allocated."""

    def __init__(self, source: Source) -> None:
        self.path = source.path
        self.real = np.dtype(source.dtype).newbyteorder("<")
        self.bytes = np.asarray(np.memmap(files.local_copy(source.path), np.uint8, "r"))
        self.offset = 0

    def fault(self, offset: int, problem: str) -> InputError:
        advice = (
            f"the file is damaged, or reader.format or reader.dtype ({self.real.name}) is wrong"
        )
        return InputError(f"{self.path}, offset {offset}: {problem}; {advice}")

    def array(self, dtype: Any, count: int, what: str) -> Any:
        start, size = self.offset, count * np.dtype(dtype).itemsize
        if size > (left := len(self.bytes) - start):
            raise self.fault(start, f"{size:,} bytes are needed for {what}, and {left:,} are left")
        self.offset += size
        return self.bytes[start : self.offset].view(dtype)

    def count(self, dtype: str, what: str, least: int = 0, most: int = 2**63) -> int:
        start, value = self.offset, int(self.array(dtype, 1, what)[0])
        if not least <= value <= most:
            bound = f"below {least}" if value < least else f"above the limit of {most:,}"
            raise self.fault(start, f"{what} is {value:,}, which is {bound}")
        return value

    def entries(self) -> tuple[Any, Any]:
        count = self.count(_INT32, "the number of values")
        return self.array(self.real, count, "values"), self.array(_INT32, count, "indices")

    def expect(self, offset: int, what: str) -> None:
        """Parts lie end to end, which shows a wrong dtype and rules out overlaps."""
        if offset != self.offset:
            raise self.fault(self.offset, f"expected {what} here, but it is at offset {offset}")


def read_cntk_binary(source: Source) -> Iterator[Chunk]:
    file = _Cursor(source)
    rows, blocks = file.count(_INT64, "the row count"), file.count(_INT64, "the block count")
    counts = [file.count(_INT32, "a stream count", most=MAX_COLUMNS) for _ in range(2)]
    features = _stream_widths(file, counts[0], MAX_SPARSE_WIDTH)
    labels = _stream_widths(file, counts[1], MAX_DENSE_WIDTH)
    if len(features | labels) != sum(counts) or not sum(counts):
        raise file.fault(16, "expected one or more streams, each with its own name")
    index, base, done = file.array(_INT64, blocks, "the index"), file.offset, 0
    for block, offset in enumerate(index):
        file.expect(base + int(offset), f"block {block + 1}")
        size = file.count(_INT32, "a block's row count", least=1, most=rows - done)
        if block == 0 and source.minibatch not in (0, size):
            problem = f"its minibatch size is {size}, but reader.minibatch is {source.minibatch}"
            raise InputError(f"{source.path}: {problem}")
        streams = {
            name: _feature(file, size, source.dimension(name) or width)
            for name, width in features.items()
        }
        for name, width in labels.items():
            dense = file.array(file.real, size * width, "labels").reshape(size, width)
            streams[name] = np.where(np.isnan(dense), np.nan, dense)  # some NaNs would signal
        parsers = {name: partial(Column, values) for name, values in streams.items()}
        yield Chunk(source.path, "row", done + 1 + np.arange(size), parsers)
        done += size
    if done != rows:
        raise file.fault(0, f"the header counts {rows:,} rows, and the blocks hold {done:,}")
    file.expect(len(file.bytes), "the end of the file")


def read_dssm(source: Source) -> Iterator[Chunk]:
    """One file of a pair, as the stream `features`."""
    file = _Cursor(source)
    rows = file.count(_INT64, "the row count")
    stored_width = file.count(_INT32, "the column count", most=MAX_SPARSE_WIDTH)
    width = source.dimension("features") or stored_width
    total = file.count(_INT64, "the number of values")
    index, base = file.array(_INT64, rows, "the offsets"), file.offset
    if (size := base + 4 * rows + (4 + file.real.itemsize) * total) != len(file.bytes):
        raise file.fault(12, f"the header implies {size:,} bytes, not {len(file.bytes):,}")
    step = max(1, CHUNK_VALUES * rows // (total + 16 * rows or 1))
    for begin, end in pairwise([*range(0, rows, step), rows]):
        offsets, entries = [base + int(offset) for offset in index[begin:end]], []
        for row, offset in enumerate(offsets, begin + 1):
            file.expect(offset, f"row {row}")
            entries.append(file.entries())
        values, indices = map(np.concatenate, zip(*entries, strict=True))
        starts = starts_of([len(row) for row, _ in entries])
        matrix = _sparse(file, offsets, values, indices, starts, width)
        places = np.arange(begin, end) + 1
        yield Chunk(source.path, "row", places, {"features": partial(Column, matrix)})
    file.expect(len(file.bytes), "the end of the file")


def _stream_widths(file: _Cursor, count: int, widest: int) -> dict[str, int]:
    widths = {}
    for _ in range(count):
        length = file.count(_INT32, "a name's length", least=1, most=_MAX_NAME)
        name = file.array(np.uint8, length, "a name").tobytes().decode(errors="replace")
        widths[name] = file.count(_INT32, f"the dimension of {name!r}", least=1, most=widest)
    return widths


def _feature(file: _Cursor, rows: int, width: int) -> Any:
    offset = file.offset
    values, indices = file.entries()
    starts = file.array(_INT32, rows + 1, "row starts").astype(np.int64)
    if starts[0] != 0 or starts[-1] != len(values) or (np.diff(starts) < 0).any():
        raise file.fault(offset, f"the row starts do not run from 0 up to {len(values)}")
    return _sparse(file, [offset] * rows, values, indices, starts, width)


def _sparse(
    file: _Cursor, offsets: list[int], values: Any, indices: Any, starts: Indices, width: int
) -> Any:
    return sparse_rows(values, indices, starts, width, lambda i, why: file.fault(offsets[i], why))
