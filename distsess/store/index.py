"""A snapshot's index: where each piece of each tensor lies. docs/format.md specifies it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Extent(NamedTuple):
    """Consecutive bytes of a stored file."""

    file: str
    at: int
    size: int
    digest: str


class Piece(NamedTuple):
    """Consecutive rows of a tensor, which may be all of it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    first_row: int
    extent: Extent


@dataclass(frozen=True)
class Index:
    files: dict[str, int] = field(default_factory=dict)
    """The bytes of all the pieces that each was written with. Rank 0's own file is the first."""
    pieces: list[Piece] = field(default_factory=list)
    frames: list[Extent] = field(default_factory=list)
    """HDF5's own bytes in the files written for this snapshot, so that a check misses none."""

    @staticmethod
    def joined(parts: Iterable["Index"]) -> "Index":
        whole = Index()
        for part in parts:
            whole.files.update(part.files)
            whole.pieces.extend(part.pieces)
            whole.frames.extend(part.frames)
        return whole

    @property
    def extents(self) -> set[Extent]:
        return {*self.frames, *(piece.extent for piece in self.pieces)}

    def encode(self) -> bytes:
        number = {file: at for at, file in enumerate(self.files)}
        body = {
            "files": list(self.files.items()),
            "pieces": [(*piece[:4], number[piece[4][0]], *piece[4][1:]) for piece in self.pieces],
            "frames": [(number[file], *rest) for file, *rest in self.frames],
        }
        return json.dumps(body, separators=(",", ":")).encode()

    @staticmethod
    def decode(data: bytes) -> "Index":
        body = json.loads(data)
        files = [name for name, _ in body["files"]]
        pieces = [
            Piece(name, dtype, tuple(shape), first_row, Extent(files[file], *place))
            for name, dtype, shape, first_row, file, *place in body["pieces"]
        ]
        frames = [Extent(files[file], *place) for file, *place in body["frames"]]
        return Index(dict(body["files"]), pieces, frames)
