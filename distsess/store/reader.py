"""Reads a run's stored files, and gives out no byte that it has not checked."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from distsess.control.weights import (
    Array,
    Bytes,
    Lender,
    Share,
    empty_arrays,
    hollow_array,
    new_memory,
    part_of,
)
from distsess.files import sha256_of
from distsess.store.folder import Folder
from distsess.store.index import Block, Extent, Index, Piece
from distsess.store.manifest import DamageError, StoredFile, StoredSnapshot
from distsess.store.snapshot import DOCUMENTS, Snapshot, read_snapshot

_BYTES_AT_ONCE = 64 * 2**20
"""Of what is only checked. It keeps S3's parallel requests busy."""


class _Wanted(NamedTuple):
    """A tensor, or this rank's rows of it. Tied tensors are equal."""

    dtype: str
    shape: tuple[int, ...]
    rows: tuple[int, int] | None
    spans: tuple[tuple[Extent, int, int], ...]
    """Its bytes in order, each as an extent with a start and a stop within that."""


class Reader:
    """Raises `DamageError`. It remembers what it has checked, since snapshots share files."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._indexes: dict[StoredFile, Index] = {}
        self._sound: set[Block | StoredFile] = set()

    def whole(self, file: StoredFile) -> bytes:
        data = self._folder.read(file.name)
        if data is None:
            raise self._damage(file.name, "missing")
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise self._damage(file.name, "damaged")
        return data

    def index(self, stored: StoredSnapshot) -> Index:
        """Format 1 has none, and so nothing that a later snapshot could share."""
        if stored.is_format_1:
            return Index()
        if stored.index not in self._indexes:
            self._indexes[stored.index] = Index.decode(self.whole(stored.index))
        return self._indexes[stored.index]

    def glance(self, stored: StoredSnapshot) -> None:
        """Finds a missing file without reading any tensor."""
        for name in stored.names:
            if not self._folder.holds(name):
                raise self._damage(name, "missing")
        self.index(stored)

    def check(
        self, stored: StoredSnapshot, share: Share | None = None, frames: bool = True
    ) -> None:
        """Reads whatever of it, or of this rank's share of it, has not been read yet."""
        if stored.is_format_1 and stored.index not in self._sound:
            with self._format_1(stored):
                return
        index = self.index(stored)
        spans = [span for wanted in _wanted(index, None, share).values() for span in wanted.spans]
        spans += [(frame, 0, frame.size) for frame in index.frames if frames]
        self.check_blocks({block for extent, *span in spans for block in extent.blocks(*span)})

    def check_blocks(self, blocks: set[Block]) -> None:
        waiting: list[tuple[Block, Bytes]] = []
        size = 0
        for block in sorted(blocks - self._sound):
            if (size := size + block.size) > _BYTES_AT_ONCE:
                self._fill(waiting)
                waiting, size = [], block.size
            waiting.append((block, np.empty(block.size, np.uint8)))
        self._fill(waiting)

    def read(
        self,
        stored: StoredSnapshot,
        parts: tuple[str, ...] | None = None,
        lend: Lender = new_memory,
        share: Share | None = None,
    ) -> Snapshot:
        """With the tensors of `parts`, or of all: whole or as `share`, however they were cut."""
        if stored.is_format_1:
            with self._format_1(stored) as path:
                snapshot = read_snapshot(path, parts)
            for name, array in snapshot.weights.arrays.items():
                if share and (rows := share(name, array.data.shape, None)) is not None:
                    array.rows = rows.start, len(array.data)
                    array.data = array.data[rows.start : rows.stop].copy()
            return snapshot
        named = None if parts is None else (*parts, *DOCUMENTS)
        arrays = self._arrays(_wanted(self.index(stored), named, share), lend)
        return Snapshot.of({name: arrays.pop(name) for name in DOCUMENTS}, arrays, parts)

    def stream(self, stored: StoredSnapshot, parts: tuple[str, ...]) -> Snapshot:
        """The same, but each tensor is read whenever it is asked for, and is not kept."""
        if stored.is_format_1:
            return self.read(stored, parts)
        index = self.index(stored)
        tensors = _OnDemand(_wanted(index, parts, None), self._arrays)
        return Snapshot.of(self._arrays(_wanted(index, DOCUMENTS, None)), tensors, parts)

    def rows(self, pieces: Sequence[Piece], rows: range) -> Array:
        """Of the one tensor that these pieces make up."""
        (array,) = self._arrays(_wanted(Index(pieces=[*pieces]), None, lambda *_: rows)).values()
        return array

    def _arrays(self, wanted: Mapping[str, _Wanted], lend: Lender = new_memory) -> dict[str, Array]:
        by_part: dict[str, dict[_Wanted, None]] = defaultdict(dict)
        for name, each in wanted.items():
            by_part[part_of(name)][each] = None
        arrays = {}
        for part, distinct in by_part.items():
            memory = empty_arrays([(each.shape, each.dtype) for each in distinct], part, lend)
            for each, data in zip(distinct, memory, strict=True):
                arrays[part, each] = Array(data, each.dtype, each.rows)
        self._read_into((each, array.bytes) for (_, each), array in arrays.items())
        return {name: arrays[part_of(name), each] for name, each in wanted.items()}

    def _read_into(self, tensors: Iterable[tuple[_Wanted, Bytes]]) -> None:
        targets, edges = [], []
        for wanted, memory in tensors:
            filled = 0
            for extent, start, stop in wanted.spans:
                for block in extent.blocks(start, stop):
                    first = max(0, extent.at + start - block.at)
                    end = min(block.size, extent.at + stop - block.at)
                    place = whole = memory[filled : filled + end - first]
                    filled += len(place)
                    if len(place) < block.size:  # the rest is of another rank's rows
                        whole = np.empty(block.size, np.uint8)
                        edges.append((place, whole[first:end]))
                    targets.append((block, whole))
        self._fill(targets)
        for place, data in edges:
            place[:] = data

    def _fill(self, targets: list[tuple[Block, Bytes]]) -> None:
        for file, group in groupby(sorted(targets, key=itemgetter(0)), lambda each: each[0].file):
            wanted = list(group)
            if not self._folder.read_into(file, [(b.at, memory.data) for b, memory in wanted]):
                raise self._damage(file, "damaged" if self._folder.holds(file) else "missing")
            if any(xxh3_128_hexdigest(memory.data) != block.digest for block, memory in wanted):
                raise self._damage(file, "damaged")
        self._sound.update(block for block, _ in targets)

    @contextmanager
    def _format_1(self, stored: StoredSnapshot) -> Iterator[Path]:
        file = stored.index
        with self._folder.fetched(file.name) as path:
            try:
                digest = sha256_of(path)
            except FileNotFoundError:
                raise self._damage(file.name, "missing") from None
            if digest != file.sha256:
                raise self._damage(file.name, "damaged")
            self._sound.add(file)
            yield path

    def _damage(self, name: str, kind: str) -> DamageError:
        return DamageError(f"{self._folder.display(name)} is {kind}")


def outline_of(arrays: Mapping[str, Array]) -> Mapping[str, Array]:
    """For their shapes, types and ties only: those that are streamed are not read."""
    return arrays.outline() if isinstance(arrays, _OnDemand) else arrays


class _OnDemand(Mapping[str, Array]):
    def __init__(
        self,
        wanted: Mapping[str, _Wanted],
        read: Callable[[Mapping[str, _Wanted]], Mapping[str, Array]],
    ) -> None:
        self._wanted, self._read = wanted, read

    def __getitem__(self, name: str) -> Array:
        return self._read({name: self._wanted[name]})[name]

    def outline(self) -> dict[str, Array]:
        distinct = dict.fromkeys(self._wanted.values())
        hollow = {each: hollow_array(each.shape, each.dtype) for each in distinct}
        return {name: hollow[each] for name, each in self._wanted.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._wanted)

    def __len__(self) -> int:
        return len(self._wanted)


def _wanted(index: Index, parts: tuple[str, ...] | None, share: Share | None) -> dict[str, _Wanted]:
    tensors: dict[str, list[Piece]] = defaultdict(list)
    for piece in index.pieces:  # in the order of their rows
        if parts is None or part_of(piece.name) in parts:
            tensors[piece.name].append(piece)
    wanted, knows = {}, index.is_sharded
    for name, pieces in tensors.items():
        _, dtype, shape, first_row, _ = pieces[0]
        shape = shape and (sum(piece.shape[0] for piece in pieces), *shape[1:])
        was_sharded = first_row is not None if knows else None
        rows = share(name, shape, was_sharded) if share and name not in DOCUMENTS else None
        if rows is None:
            spans = tuple((piece.extent, 0, piece.extent.size) for piece in pieces)
            wanted[name] = _Wanted(dtype, shape, None, spans)
        else:
            spans = tuple(filter(None, (_span_of(rows, piece) for piece in pieces)))
            wanted[name] = _Wanted(dtype, (len(rows), *shape[1:]), (rows.start, shape[0]), spans)
    return wanted


def _span_of(rows: range, piece: Piece) -> tuple[Extent, int, int] | None:
    first, count = piece.first_row or 0, piece.shape[0]
    start, stop = max(rows.start - first, 0), min(rows.stop - first, count)
    if start >= stop:
        return None
    width = piece.extent.size // count
    return piece.extent, start * width, stop * width
