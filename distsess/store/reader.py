"""Reads a run's stored files, and gives out no byte that it has not checked."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from distsess.control.weights import Array, Bytes, Lender, empty_arrays, new_memory, part_of
from distsess.files import sha256_of
from distsess.store.folder import Folder
from distsess.store.index import Extent, Index, Piece
from distsess.store.manifest import DamageError, StoredFile, StoredSnapshot
from distsess.store.snapshot import DOCUMENTS, Snapshot, read_snapshot

_Target = tuple[Extent, Bytes]
_BYTES_AT_ONCE = 64 * 2**20
"""Of what is only checked. It keeps S3's parallel requests busy."""


class Reader:
    """Raises `DamageError`. It remembers what it has checked, since snapshots share files."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._indexes: dict[StoredFile, Index] = {}
        self._sound: set[Extent | StoredFile] = set()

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

    def check(self, stored: StoredSnapshot) -> None:
        """Reads whatever of it has not been read yet."""
        if stored.is_format_1 and stored.index not in self._sound:
            with self._format_1(stored):
                return
        waiting: list[_Target] = []
        size = 0
        for extent in sorted(self.index(stored).extents - self._sound):
            if (size := size + extent.size) > _BYTES_AT_ONCE:
                self._fill(waiting)
                waiting, size = [], extent.size
            waiting.append((extent, np.empty(extent.size, np.uint8)))
        self._fill(waiting)

    def read(
        self,
        stored: StoredSnapshot,
        parts: tuple[str, ...] | None = None,
        lend: Lender = new_memory,
    ) -> Snapshot:
        """With the tensors of `parts`, or of all parts, each whole however it was cut."""
        if stored.is_format_1:
            with self._format_1(stored) as path:
                return read_snapshot(path, parts)
        by_part: dict[str, dict[str, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        for piece in self.index(stored).pieces:
            part = part_of(piece.name)
            if parts is None or part in parts or part in DOCUMENTS:
                by_part[part][piece.name].append(piece)
        arrays: dict[str, Array] = {}
        targets: list[_Target] = []
        for part, tensors in by_part.items():
            arrays |= _laid_out(tensors, part, lend, targets)
        self._fill(targets)
        return Snapshot.of(arrays, parts)

    def _fill(self, targets: list[_Target]) -> None:
        targets = sorted((target for target in targets if target[0].size), key=itemgetter(0))
        for file, group in groupby(targets, lambda target: target[0].file):
            wanted = list(group)
            if not self._folder.read_into(file, [(e.at, memory.data) for e, memory in wanted]):
                raise self._damage(file, "damaged" if self._folder.holds(file) else "missing")
            if any(xxh3_128_hexdigest(memory.data) != e.digest for e, memory in wanted):
                raise self._damage(file, "damaged")
        self._sound.update(extent for extent, _ in targets)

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


def _laid_out(
    tensors: Mapping[str, list[Piece]], part: str, lend: Lender, targets: list[_Target]
) -> dict[str, Array]:
    """Empty arrays for `tensors`. Adds to `targets` the memory that each extent is to fill."""
    # Tied tensors have the same pieces but for their name.
    identities = {name: tuple(piece[1:] for piece in pieces) for name, pieces in tensors.items()}
    distinct = {identity: tensors[name] for name, identity in identities.items()}
    layouts = [(_whole_shape(pieces), pieces[0].dtype) for pieces in distinct.values()]
    arrays = {}
    for (identity, pieces), data in zip(
        distinct.items(), empty_arrays(layouts, part, lend), strict=True
    ):
        arrays[identity] = Array(data, pieces[0].dtype)
        for piece in pieces:
            targets.append((piece.extent, _rows_of(data, piece).reshape(-1).view(np.uint8)))
    return {name: arrays[identity] for name, identity in identities.items()}


def _whole_shape(pieces: Collection[Piece]) -> tuple[int, ...]:
    first = next(iter(pieces)).shape
    return first and (sum(piece.shape[0] for piece in pieces), *first[1:])


def _rows_of(data: NDArray[Any], piece: Piece) -> NDArray[Any]:
    return data[piece.first_row : piece.first_row + piece.shape[0]] if piece.shape else data
