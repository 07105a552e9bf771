"""Users' files on disk or S3, and this machine's cache of what is made from them."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from pyarrow import fs

from distsess.errors import InputError


def is_remote(uri: str) -> bool:
    return "://" in uri


def absolute(uri: str) -> str:
    return uri if is_remote(uri) else os.path.abspath(Path(uri).expanduser())  # noqa: PTH100


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds `uri`, and the path within it."""
    if not is_remote(uri):
        return fs.LocalFileSystem(), absolute(uri)
    if not uri.startswith("s3://"):
        raise InputError(f"{uri}: give a local path or an s3:// URI")
    try:
        system, path = fs.FileSystem.from_uri(uri)
    except (OSError, ValueError) as error:
        raise InputError(f"{uri}: {error}") from None
    return system, path.rstrip("/")


def is_file(name: str) -> bool:
    """Of any text, which need not be a path that we can read."""
    with suppress(InputError, OSError, ValueError):
        system, path = locate(name)
        return bool(system.get_file_info(path).is_file)
    return False


def local_copy(uri: str) -> Path:
    """The path of an input file, downloaded once if it is remote. Refuses missing or empty ones."""
    system, path = locate(uri)
    try:
        info = system.get_file_info(path)
        if info.type == fs.FileType.NotFound:
            raise InputError(f"{uri}: no such file")
        if info.type != fs.FileType.File:
            raise InputError(f"{uri}: expected a file, not a folder")
        if info.size == 0:
            raise InputError(f"{uri}: the file is empty")
        if not is_remote(uri):
            Path(path).open("rb").close()
            return Path(path)

        def download(folder: Path) -> None:
            fs.copy_files(path, str(folder / info.base_name), source_filesystem=system)

        return cached("downloads", [uri, info.size, info.mtime_ns], download) / str(info.base_name)
    except OSError as error:
        raise InputError(f"{uri}: cannot be read: {error}") from None


def digest(uri: str) -> str:
    """The SHA-256 of an input file, remembered until the file changes."""
    path = local_copy(uri)
    stat = path.stat()

    def compute(folder: Path) -> None:
        (folder / "sha256").write_text(sha256_of(path))

    key = [str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return (cached("digests", key, compute) / "sha256").read_text()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, built once on this machine for each JSON-like `key`.

    The folder appears whole or not at all, and other processes wait for the one that builds it.
    """
    root = Path(os.environ.get("DISTSESS_CACHE") or Path.home() / ".cache" / "distsess") / kind
    folder = root / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    if folder.exists():
        return folder
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        raise InputError(f"cannot write the cache in {root}; set DISTSESS_CACHE to another folder")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                _sync_files(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


@contextmanager
def written_whole(target: Path) -> Iterator[Path]:
    """Where to write a file or folder, which then takes the place of `target` in one step."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        partial = Path(scratch, target.name)
        yield partial
        _sync_files(Path(scratch))
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)  # this refuses a folder that has been filled meanwhile


def _sync_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        sync(path)


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
