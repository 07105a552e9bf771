"""A snapshot's index: where each piece of each tensor lies. docs/format.md specifies it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

_DIGITS = 32


class Block(NamedTuple):
    """The least that can be read and checked."""

    file: str
    at: int
    size: int
    digest: str


class Extent(NamedTuple):
    """Consecutive bytes of a stored file."""

    file: str
    at: int
    size: int
    block: int
    digests: str
    """Of each `block` bytes in turn, so that a rank can check just the rows that it reads."""

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Block]:
        """Those that hold any of these bytes, counted from the extent's first."""
        stop = self.size if stop is None else stop
        for number in range(start // self.block, -(-stop // self.block)) if start < stop else ():
            at, digest = number * self.block, self.digests[_DIGITS * number :][:_DIGITS]
            yield Block(self.file, self.at + at, min(self.block, self.size - at), digest)


def digests_of(data: memoryview, block: int) -> str:
    return "".join(xxh3_128_hexdigest(data[at : at + block]) for at in range(0, len(data), block))


class Piece(NamedTuple):
    """Consecutive rows of a tensor, which may be all of it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    first_row: int | None
    """None unless it is one rank's shard."""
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
    def is_sharded(self) -> bool:
        return any(piece.first_row is not None for piece in self.pieces)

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
