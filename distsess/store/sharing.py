"""Which pieces of a snapshot an earlier one holds already, and which a later one may want."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from xxhash import xxh3_128_digest

from distsess.control.weights import Array, part_of
from distsess.store.folder import Folder
from distsess.store.index import Extent, Index, Piece
from distsess.store.manifest import DamageError
from distsess.store.reader import Reader

LEAST_BYTES = 64 * 1024
"""Less than this is not worth a file that other snapshots depend on."""
SCRUBBED_BYTES = 32 * 2**20
_ALWAYS_OWN = ("structure", "progress", "config")


class Sharing(NamedTuple):
    stored: dict[str, Extent]
    steady: list[str]
    """Not stored yet, and expected to stay as they are."""


def sharing(
    folder: Folder, arrays: Mapping[str, Array], digests: Mapping[Array, str], earlier: Index
) -> Sharing:
    known: dict[object, dict[str, Extent]] = defaultdict(dict)
    for piece in earlier.pieces:
        known[piece[:4]][piece.extent.digests] = piece.extent
    unchanged: dict[str, Extent | None] = {}
    for name, array in arrays.items():
        versions = known.get((name, array.dtype, array.data.shape, array.first_row), {})
        if (extent := versions.get(digests[array])) or (array.frozen and not versions):
            unchanged[name] = extent
    # By part, so that a large vocabulary takes no constant buffer out of a model's own file.
    sizes: Counter[str] = Counter()
    for name in unchanged:
        sizes[part_of(name)] += 0 if name in _ALWAYS_OWN else arrays[name].data.nbytes
    shared = {name: at for name, at in unchanged.items() if sizes[part_of(name)] >= LEAST_BYTES}
    files = _worth_keeping(folder, set(filter(None, shared.values())), earlier.files)
    stored = {name: extent for name, extent in shared.items() if extent and extent.file in files}
    return Sharing(stored, [name for name in shared if name not in stored])


def cut_otherwise(
    folder: Folder, arrays: Mapping[str, Array], earlier: Iterable[Index]
) -> dict[str, tuple[Piece, ...]]:
    """The frozen tensors that hold this rank's rows as they are, in another number of pieces."""
    shards = {name: array for name, array in arrays.items() if array.frozen and array.rows}
    stored: dict[str, list[Piece]] = {}
    for index in earlier if shards else ():
        own = defaultdict(list)
        for piece in (piece for piece in index.pieces if piece.name in shards):
            own[piece.name].append(piece._replace(first_row=piece.first_row or 0))
        stored |= own
    found: dict[str, tuple[Piece, ...]] = {}
    for name, array in shards.items():
        if not (pieces := tuple(stored.get(name, ()))):
            continue
        first, dtype, shape = array.first_row or 0, pieces[0].dtype, pieces[0].shape
        whole = (sum(piece.shape[0] for piece in pieces), *shape[1:]) if shape else ()
        is_cut_alike = any((p.shape, p.first_row) == (array.data.shape, first) for p in pieces)
        if (dtype, whole) == (array.dtype, array.whole_shape) and not is_cut_alike:
            digest = _digest_of_rows(folder, pieces, range(first, first + len(array.data)))
            found |= {name: pieces} if digest == xxh3_128_digest(array.bytes.data) else {}
    return found


@lru_cache(maxsize=2**16)  # so that a process reads them at its first commit alone
def _digest_of_rows(folder: Folder, pieces: tuple[Piece, ...], rows: range) -> bytes | None:
    try:
        return xxh3_128_digest(Reader(folder).rows(pieces, rows).bytes.data)
    except DamageError:
        return None


def kept_whole(
    folder: Folder, tensors: Mapping[str, tuple[Piece, ...]], earlier: Iterable[Index]
) -> Index:
    """Those of these tensors whose files are worth keeping for them."""
    sizes = {file: size for index in earlier for file, size in index.files.items()}
    files = _worth_keeping(folder, {p.extent for each in tensors.values() for p in each}, sizes)
    kept = [each for each in tensors.values() if all(p.extent.file in files for p in each)]
    pieces = [piece for each in kept for piece in each]
    return Index({piece.extent.file: sizes[piece.extent.file] for piece in pieces}, pieces)


def _worth_keeping(
    folder: Folder, extents: Collection[Extent], sizes: Mapping[str, int]
) -> set[str]:
    """The files of which at least half is still in use, and that seem sound."""
    by_file = defaultdict(list)
    for extent in sorted(extents):
        by_file[extent.file].append(extent)
    return {
        file
        for file, used in by_file.items()
        if 2 * sum(extent.size for extent in used) >= sizes[file] and _seems_sound(folder, used)
    }


def _seems_sound(folder: Folder, extents: list[Extent]) -> bool:
    """The run still has these bytes in memory, so this is the time to find that the file has not.

    Of a large file it reads the end, which a truncation takes first, and another stretch each time.
    """
    blocks = [block for extent in extents for block in extent.blocks()]
    first = random.SystemRandom().randrange(len(blocks) or 1)  # the global generator is the task's
    turned = blocks[first:] + blocks[:first]
    ends = accumulate(block.size for block in turned)
    stretch = [block for block, end in zip(turned, ends, strict=True) if end <= SCRUBBED_BYTES]
    try:
        Reader(folder).check_blocks({*stretch, *blocks[-1:]})
    except DamageError:
        return False
    return bool(blocks)
