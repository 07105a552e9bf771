"""Stores each rank's pieces of a snapshot, but for those that an earlier snapshot holds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Protocol, TypeVar

from distsess.control.weights import Array, part_of
from distsess.store.folder import Folder
from distsess.store.index import Extent, Index, Piece, digests_of
from distsess.store.sharing import cut_otherwise, kept_whole, sharing
from distsess.store.snapshot import write_file

T = TypeVar("T")
_SMALL_BYTES = 64 * 1024
_UNSHARDED_BLOCK_BYTES = 2**20
"""xxhash keeps the GIL for a small block. A whole tensor is seldom read by rows."""
_MANY_WEIGHTS, _MANY_OTHERS = 2000, 500
"""In a part with more tensors the small ones are packed: HDF5 takes 0.1 ms to make a data set."""


class Peers(Protocol):
    """The ranks that hold pieces, joined apart from training so that threads may use it."""

    rank: int

    def broadcast(self, value: T | None) -> T: ...

    def gather(self, value: T) -> list[T]: ...


def write_together(
    peers: Peers,
    folder: Folder,
    arrays: Mapping[str, Array],
    orders: tuple[str, list[Index]] | None = None,
) -> Index:
    """Rank 0 gives the stem and the earlier indexes, and returns once every rank's are stored."""
    stem, earlier = peers.broadcast(orders)
    if peers.rank:
        stem, arrays = f"{stem}-rank{peers.rank}", {n: a for n, a in arrays.items() if a.rows}
    kept = _from_before_a_resize(peers, folder, arrays, earlier)
    names = {piece.name for piece in kept.pieces}
    own = {name: array for name, array in arrays.items() if name not in names}
    receipts = peers.gather(_or_error(lambda: write_pieces(folder, stem, own, earlier)))
    return Index.joined([*map(_or_raise, receipts), kept])


def _from_before_a_resize(
    peers: Peers, folder: Folder, arrays: Mapping[str, Array], earlier: list[Index]
) -> Index:
    """Frozen tensors stay in the pieces that they were stored in, if every rank finds its rows."""
    found = peers.gather(_or_error(lambda: cut_otherwise(folder, arrays, earlier)))

    def agreed() -> Index:
        first, *others = map(_or_raise, found)
        tensors = {n: each for n, each in first.items() if all(n in other for other in others)}
        return kept_whole(folder, tensors, earlier)

    return _or_raise(peers.broadcast(None if peers.rank else _or_error(agreed)))


def _or_error(work: Callable[[], T]) -> T | Exception:
    """The other ranks are waiting, so a failure is sent like any result."""
    try:
        return work()
    except Exception as error:
        return error


def _or_raise(outcome: T | Exception) -> T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def write_pieces(
    folder: Folder, stem: str, arrays: Mapping[str, Array], earlier: Iterable[Index]
) -> Index:
    """Writes `stem`.h5, and `stem`-steady.h5 with any pieces that later snapshots may share.

    Those stand apart so that sharing them does not keep an old optimiser state on the disk.
    """
    before, paths = Index.joined(earlier), _paths(arrays)
    digests = {a: digests_of(a.bytes.data, _block_bytes(a)) for a in set(arrays.values())}
    extents, steady = sharing(folder, arrays, digests, before)
    own = Index({f"{stem}.h5": 0, **{e.file: before.files[e.file] for e in extents.values()}})

    def write(file: str, names: list[str], links: Mapping[str, str]) -> None:
        def fill(scratch: Path) -> None:
            named = [(paths[name], arrays[name]) for name in names]
            starts = write_file(scratch, named, links, is_read_next=folder.remote)
            placed = {
                array: Extent(file, at, array.data.nbytes, _block_bytes(array), digests[array])
                for array, at in starts.items()
            }
            extents.update({name: placed[arrays[name]] for name in names})
            own.files[file] = sum(extent.size for extent in placed.values())
            own.frames.extend(_frames(scratch, file, placed.values()))

        folder.publish(file, fill)

    if steady:
        write(f"{stem}-steady.h5", steady, {})
    links = {path: PurePosixPath(e.file).name for n, e in extents.items() if (path := paths[n])}
    write(f"{stem}.h5", [name for name in arrays if name not in extents], links)
    own.pieces.extend(
        Piece(name, array.dtype, array.data.shape, array.first_row, extents[name])
        for name, array in arrays.items()
    )
    return own


def _paths(arrays: Mapping[str, Array]) -> dict[str, str | None]:
    """In HDF5, or None to be packed. A part stands under its own name only if all of it does."""
    counts = Counter(map(part_of, arrays))
    limits = {part: _MANY_WEIGHTS if part == "model" else _MANY_OTHERS for part in counts}
    crowded = {part for part, count in counts.items() if count > limits[part]}
    partial = crowded | {part_of(name) for name, array in arrays.items() if array.rows}
    paths: dict[str, str | None] = {}
    for name, array in arrays.items():
        is_packed = (part := part_of(name)) in crowded and array.data.nbytes < _SMALL_BYTES
        paths[name] = None if is_packed else f"partial/{name}" if part in partial else name
    return paths


def _block_bytes(array: Array) -> int:
    """Small enough that a rank reads little beyond its rows, and large enough for a short index."""
    least = _SMALL_BYTES if array.rows else _UNSHARDED_BLOCK_BYTES
    return max(least, -(-math.prod(array.whole_shape) * array.data.itemsize // 128))


def _frames(path: Path, file: str, pieces: Iterable[Extent]) -> list[Extent]:
    """What lies between the pieces."""
    spans = sorted((piece.at, piece.size) for piece in pieces if piece.size)
    frames, end = [], 0
    with path.open("rb", buffering=0) as stream:
        for at, size in (*spans, (path.stat().st_size, 0)):
            if at > end:
                stream.seek(end)
                data = memoryview(stream.read(at - end))
                frames.append(Extent(file, end, len(data), len(data), digests_of(data, len(data))))
            end = at + size
    return frames
