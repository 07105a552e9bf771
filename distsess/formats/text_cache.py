"""Sequences of token ids, written once for each shard and then read one at a time.

A shard's file holds the tokens and then a record for each sequence. Both carry checksums, so
damage shows in just what is read, and the shard is then tokenised again.
"""

import json
import logging
import os
import shutil
import struct
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np

from distsess import cache
from distsess.errors import RunError
from distsess.formats.conversion import Conversion, convert
from distsess.formats.shards import Shard, tell

T = TypeVar("T")
Tokeniser = Callable[[Counter[str]], Iterable[Sequence[int] | np.ndarray]]

_RECORD, _SEAL = struct.Struct("<qII"), struct.Struct("<I")
"""A sequence's offset, length and checksum; and the checksum of those three and its number."""
_RECORD_BYTES = _RECORD.size + _SEAL.size
_MOST_OPEN_FILES, _TRIES = 128, 3


class Summary(NamedTuple):
    sequences: int
    tokens: int
    checksum: int
    counts: dict[str, int]


def tokenising(shard: Shard, cache_key: Any, sequences: Tokeniser) -> Conversion[Summary]:
    """`cache_key` is JSON-like, and holds all that `sequences` depend on beside the content."""
    write = partial(_write, sequences if shard.size else None)
    return Conversion(shard, "sequences-4", cache.name_of(cache_key), write, _read_summary)


class Tokenised:
    """One shard's sequences. Nothing is opened until one is asked for."""

    def __init__(self, conversion: Conversion[Summary], summary: Summary) -> None:
        self.conversion, self.summary = conversion, summary

    def tokens(self, index: int) -> np.ndarray:
        return self._mending(self._tokens, index)

    def length(self, index: int) -> int:
        return self._mending(self._record, index)[1]

    @cached_property
    def _path(self) -> str:
        return str(self.conversion.entry / "sequences")

    def _tokens(self, index: int) -> np.ndarray:
        start, length, checksum = self._record(index)
        data = _opened(self._path).read(start, 4 * length)
        if crc32(data) != checksum:
            raise ValueError("a sequence fails its checksum")
        return np.frombuffer(data, np.int32)

    def _record(self, index: int) -> tuple[int, ...]:
        place = 4 * self.summary.tokens + index * _RECORD_BYTES
        data = _opened(self._path).read(place, _RECORD_BYTES)
        if _sealed(data[: _RECORD.size], index) != data:
            raise ValueError("a record fails its checksum")
        return _RECORD.unpack_from(data)

    def _mending(self, read: Callable[[int], T], index: int) -> T:
        for tried in range(_TRIES):
            try:
                return read(index)
            except (OSError, ValueError) as error:
                _opened.cache_clear()
                if tried:  # at first, the open file may be one that is already replaced
                    self._make_again(error)
        return read(index)

    def _make_again(self, error: Exception) -> None:
        uri, entry = self.conversion.shard.uri, self.conversion.entry
        if isinstance(error, ValueError):
            problem = f"its tokens in the cache are damaged, and are made again: {error}"
            tell(f"{uri}: {problem}", logging.WARNING)
            cache.discard(entry)
        if self.conversion.run()[1] != self.summary:
            raise RunError(f"{uri}: tokenising it again gave other tokens than at the run's start")
        self._path = str(entry / "sequences")


def tokenise(conversions: Sequence[Conversion[Summary]], doing: str) -> list[Tokenised]:
    summaries = dict(convert(conversions, doing))
    return [Tokenised(each, summaries[index]) for index, each in enumerate(conversions)]


class Sequences:
    """Random access to some shards' sequences, as if they were one file's."""

    def __init__(self, shards: Sequence[Tokenised]) -> None:
        self.shards = shards
        self._starts = [0, *accumulate(shard.summary.sequences for shard in shards)]

    @cached_property
    def counts(self) -> Counter[str]:
        """What was noted as they were made."""
        counts: Counter[str] = Counter()
        for shard in self.shards:
            counts.update(shard.summary.counts)
        return counts

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> np.ndarray:
        shard, index = self._locate(index)
        return shard.tokens(index)

    def length(self, index: int) -> int:
        """Reads no token."""
        shard, index = self._locate(index)
        return shard.length(index)

    def _locate(self, index: int) -> tuple[Tokenised, int]:
        index = range(self._starts[-1])[index]
        owner = bisect_right(self._starts, index) - 1
        return self.shards[owner], index - self._starts[owner]


class _OpenFile:
    """Not a memory map, which kills its process when the file is cut short or its server fails."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, size: int) -> bytes:
        if len(data := os.pread(self._descriptor, size, start)) != size:
            raise ValueError("the file is cut short")
        return data


_opened = lru_cache(_MOST_OPEN_FILES)(_OpenFile)


def _sealed(record: bytes, index: int) -> bytes:
    return record + _SEAL.pack(crc32(record, index))


def _write(sequences: Tokeniser | None, folder: Path) -> None:
    counts: Counter[str] = Counter()
    number = tokens = checksum = 0
    with (folder / "sequences").open("wb") as file, tempfile.TemporaryFile(dir=folder) as records:
        for ids in sequences(counts) if sequences else ():
            is_packed = isinstance(ids, np.ndarray) and ids.dtype == np.int32
            data = np.asarray(ids).tobytes() if is_packed else array("i", ids).tobytes()
            record = _RECORD.pack(4 * tokens, len(ids), crc32(data))
            file.write(data)
            records.write(_sealed(record, number))
            number, tokens, checksum = number + 1, tokens + len(ids), crc32(record, checksum)
        records.seek(0)
        shutil.copyfileobj(records, file)
    (folder / "summary.json").write_text(json.dumps([number, tokens, checksum, counts]))


def _read_summary(folder: Path) -> Summary:
    summary = Summary(*json.loads((folder / "summary.json").read_text()))
    size = 4 * summary.tokens + _RECORD_BYTES * summary.sequences
    if (folder / "sequences").stat().st_size != size:
        raise ValueError("the file is cut short")
    return summary
