"""Stores each rank's pieces of a snapshot, but for those that an earlier snapshot holds."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Protocol, TypeVar

from distsess.control.weights import Array, part_of
from distsess.store.folder import Folder
from distsess.store.index import Extent, Index, Piece, digests_of
from distsess.store.snapshot import path_of, write_file

T = TypeVar("T")
SMALL_BYTES = 64 * 1024
"""Less than this is not worth a file that other snapshots depend on."""
MANY_TENSORS = 512
"""Beyond this the small ones are packed, since HDF5 takes 0.1 ms to make a data set."""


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
    receipt: Index | Exception
    try:
        receipt = write_pieces(folder, stem, arrays, earlier)
    except Exception as error:  # rank 0 is waiting, and reports it
        receipt = error
    receipts = peers.gather(receipt)
    for failure in (each for each in receipts if isinstance(each, Exception)):
        raise failure
    return Index.joined(each for each in receipts if isinstance(each, Index))


def write_pieces(
    folder: Folder, stem: str, arrays: Mapping[str, Array], earlier: Iterable[Index]
) -> Index:
    """Writes `stem`.h5, and `stem`-steady.h5 with any pieces that later snapshots may share.

    Those stand apart so that sharing them does not keep an old optimiser state on the disk.
    """
    before = Index.joined(earlier)
    blocks = {array: _block_bytes(array) for array in arrays.values()}
    digests = {array: digests_of(array.bytes.data, block) for array, block in blocks.items()}
    places = {n: (n, a.dtype, a.data.shape, a.first_row) for n, a in arrays.items()}
    stored = {(piece[:4], piece.extent.digests): piece.extent for piece in before.pieces}
    same = {n: extent for n, a in arrays.items() if (extent := stored.get((places[n], digests[a])))}
    seen = {place for place, _ in stored}
    steady = _worth_sharing(
        {n: a for n, a in arrays.items() if n in same or (a.frozen and places[n] not in seen)}
    )
    kept = _worth_keeping(folder, {same[name] for name in steady if name in same}, before.files)
    extents = {name: same[name] for name in steady if name in same and same[name].file in kept}
    own = Index({f"{stem}.h5": 0, **kept})
    pack_under = SMALL_BYTES if len(arrays) > MANY_TENSORS else 0

    def write(file: str, names: list[str], links: Mapping[str, str]) -> None:
        def fill(path: Path) -> None:
            starts = write_file(path, {name: arrays[name] for name in names}, links, pack_under)
            placed = {
                a: Extent(file, at, a.data.nbytes, blocks[a], digests[a])
                for a, at in starts.items()
            }
            extents.update({name: placed[arrays[name]] for name in names})
            own.files[file] = sum(extent.size for extent in placed.values())
            own.frames.extend(_frames(path, file, placed.values()))

        folder.publish(file, fill)

    if fresh := [name for name in steady if name not in extents]:
        write(f"{stem}-steady.h5", fresh, {})
    links = {
        path_of(name, arrays[name]): PurePosixPath(extent.file).name
        for name, extent in extents.items()
        if extent.size >= pack_under
    }
    write(f"{stem}.h5", [name for name in arrays if name not in steady], links)
    own.pieces.extend(Piece(*places[name], extents[name]) for name in arrays)
    return own


def _block_bytes(array: Array) -> int:
    """Small enough that a rank reads little beyond its rows, and large enough for a short index."""
    return max(SMALL_BYTES, -(-math.prod(array.whole_shape) * array.data.itemsize // 128))


def _worth_sharing(arrays: dict[str, Array]) -> dict[str, Array]:
    """By part, so that a large vocabulary takes no constant buffer out of a model's own file."""
    sizes: Counter[str] = Counter()
    for name, array in arrays.items():
        sizes[part_of(name)] += array.data.nbytes
    return {name: array for name, array in arrays.items() if sizes[part_of(name)] >= SMALL_BYTES}


def _worth_keeping(
    folder: Folder, extents: Collection[Extent], sizes: Mapping[str, int]
) -> dict[str, int]:
    """The files that are still there, and of which at least half is still in use."""
    used: Counter[str] = Counter()
    for extent in extents:
        used[extent.file] += extent.size
    mostly_used = sorted(file for file, size in used.items() if 2 * size >= sizes[file])
    return {file: sizes[file] for file in mostly_used if folder.holds(file)}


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
