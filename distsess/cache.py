"""What is made from users' files, in a folder that many processes and machines may share.

An entry appears and goes by one rename, so nothing depends on locks: they only spare double work.
Its time of change says when it was last used, and every live process keeps its entries fresh.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from distsess.errors import InputError

T = TypeVar("T")

SECONDS_BETWEEN_MARKS = 300.0
UNFINISHED = "unfinished"
"""Beside the entries of a kind: the folder of those that are being made or removed."""

_in_use: set[Path] = set()


class UnwritableError(InputError):
    """The cache is read-only or full, or has no place."""


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("DISTSESS_CACHE") or Path.home() / ".cache" / "distsess")
    except RuntimeError:
        raise UnwritableError("this user has no home for the cache; set DISTSESS_CACHE") from None


def name_of(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def entry_of(kind: str, key: Any) -> Path:
    return cache_folder() / kind / name_of(key)


def cached(kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, built once for each JSON-like `key`.

    The folder appears whole or not at all, and other processes wait for the one that builds it.
    """
    entry = entry_of(kind, key)
    if not _claim(entry):
        with workspace(entry) as partial:
            if not entry.exists():
                try:
                    build(partial)
                    sync_files(partial)
                    partial.rename(entry)
                except OSError:
                    if not entry.exists():  # else a writer that no lock held back came first
                        raise
        _claim(entry)
        with suppress(OSError):
            entry.with_suffix(".lock").unlink()
    return entry


def look_up(kind: str, key: Any, read: Callable[[Path], T]) -> T | None:
    """What `read` finds in an entry. If it finds damage, the entry goes, to be built again."""
    if _claim(entry := entry_of(kind, key)):
        try:
            return read(entry)
        except (FileNotFoundError, ValueError):
            discard(entry)
    return None


@contextmanager
def workspace(entry: Path) -> Iterator[Path]:
    """An empty folder of the caller's own, for work on `entry`. Others wait, if locks allow."""
    root = entry.parent
    with suppress(OSError):
        (root / UNFINISHED).mkdir(parents=True, exist_ok=True)
    if not (os.access(root, os.W_OK) and os.access(root / UNFINISHED, os.W_OK)):
        raise UnwritableError(
            f"cannot write the cache in {root}; set DISTSESS_CACHE to another folder"
        )
    here = f"{entry.name}.{name_of(socket.gethostname())[:8]}"
    partial = root / UNFINISHED / f"{here}.{uuid.uuid4().hex}"
    try:
        with _lock(entry.with_suffix(".lock")) as held:
            # A lock may bind one machine only, so it proves only this machine's writers dead.
            for abandoned in list(partial.parent.glob(f"{here}.*")) if held else ():
                discard(abandoned)
            partial.mkdir()
            _claim(partial)
            yield partial
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UnwritableError(
            f"cannot write the cache in {root}: {os.strerror(error.errno)}. Make room there, as "
            "`distsess cache --max-size` does, or set DISTSESS_CACHE to another folder."
        ) from None
    finally:
        _in_use.discard(partial)
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _lock(path: Path) -> Iterator[bool]:
    """Whether it is held. A lock that is a mere file would outlive a kill, so none stands in."""
    descriptor, held = None, False
    try:
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held = _claim(path)
        yield held
    finally:
        _in_use.discard(path)
        if descriptor is not None:
            os.close(descriptor)


def discard(path: Path) -> None:
    """Moves it away first, so that nobody finds, or publishes, half of it."""
    bin_ = path.parent if path.parent.name == UNFINISHED else path.parent / UNFINISHED
    with suppress(OSError):
        bin_.mkdir(exist_ok=True)
        shutil.rmtree(path.rename(bin_ / uuid.uuid4().hex), ignore_errors=True)


def _claim(path: Path) -> bool:
    """Whether it exists. If so, it counts as in use for as long as this process lives."""
    try:
        idle = time.time() - path.stat().st_mtime
    except OSError:
        return False
    if idle > SECONDS_BETWEEN_MARKS:
        with suppress(OSError):  # a cache may be read-only
            os.utime(path)
    _in_use.add(path)
    _start_marking(os.getpid())
    return True


@cache
def _start_marking(process: int) -> None:
    def mark() -> None:
        while not threading.Event().wait(SECONDS_BETWEEN_MARKS):
            for path in _in_use.copy():
                _claim(path)

    threading.Thread(target=mark, name="distsess-cache", daemon=True).start()


def sync_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        sync(path)


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
