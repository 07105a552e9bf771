"""What the cache holds, and the removal of what has not been used for longest."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distsess import cache

SECONDS_IN_USE = 3 * cache.SECONDS_BETWEEN_MARKS
"""A live process marks an entry that has gone one interval unmarked, and looks once in each."""

# The folder may hold other programs' files, even with names like ours.
_KINDS = re.compile(
    r"(sequences|word-counts|tables|downloads|digests|listings|model-descriptions)(-\d+)?"
)
_ENTRY = re.compile(r"[0-9a-f]{32}(\.lock|\.partial|\.[0-9a-f]{8}\.[0-9a-f]{32})?")
_NOTES = ("digests", "listings")
"""Kept unless all is to go. They are tiny, and without a digest its file must be read again."""


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    """`unfinished` for what a writer is making, or left when it was killed."""
    size: int
    idle: float
    """Seconds since it was last used."""


def entries() -> list[Entry]:
    """The longest unused first."""
    found = []
    for kind, path in _paths():
        with suppress(OSError):  # it has just gone
            size = sum(file.lstat().st_size for file in path.rglob("*"))
            is_whole = not path.suffix and path.parent.name != cache.UNFINISHED
            found.append(Entry(path, kind if is_whole else cache.UNFINISHED, size, _idle(path)))
    return sorted(found, key=lambda entry: -entry.idle)


def prune(most_bytes: int) -> list[Entry]:
    """Returns what it removed, which is never what a live process uses."""
    found, removed = entries(), []
    size = sum(entry.size for entry in found)
    for entry in sorted(found, key=lambda entry: entry.kind != cache.UNFINISHED):
        is_too_much = not most_bytes or (size > most_bytes and entry.kind not in _NOTES)
        if (is_too_much or entry.kind == cache.UNFINISHED) and _remove(entry.path):
            size -= entry.size
            removed.append(entry)
    return removed


def _remove(path: Path) -> bool:
    with suppress(OSError):
        if _idle(path) < SECONDS_IN_USE:  # asked again, since a run may have begun meanwhile
            return False
        if path.suffix == ".lock":
            path.unlink()
        else:
            cache.discard(path)
    return not path.exists()


def _idle(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _paths() -> Iterator[tuple[str, Path]]:
    for folder in cache.cache_folder().glob("*"):
        if kind := _KINDS.fullmatch(folder.name):
            for path in (*folder.glob("*"), *folder.glob(f"{cache.UNFINISHED}/*")):
                if _ENTRY.fullmatch(path.name) and not path.is_symlink():
                    yield kind[1], path
