"""Users' files on disk or S3, and this machine's cache of what is made from them."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from distsess.errors import InputError

if TYPE_CHECKING:
    from distsess.s3 import Bucket


def is_remote(uri: str) -> bool:
    return "://" in uri


def absolute(uri: str) -> str:
    return uri if is_remote(uri) else os.path.abspath(Path(uri).expanduser())  # noqa: PTH100


def bucket_of(uri: str, patient: bool = False) -> "Bucket":
    from distsess.s3 import Bucket  # boto3 is slow to import

    return Bucket(uri, patient)


def is_file(name: str) -> bool:
    """Of any text, which need not be a path that we can read.

    A store that does not answer raises: taking that for a no would change the run's recipe.
    """
    if not name.startswith("s3://"):
        return os.path.isfile(absolute(name))  # noqa: PTH113  # unlike Path's, it never raises
    try:
        bucket = bucket_of(name)
        return bool(bucket.key and bucket.stat(bucket.key))
    except (InputError, FileNotFoundError, PermissionError):
        return False
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error}") from None


def local_copy(uri: str) -> Path:
    """The path of an input file, downloaded once if it is remote. Refuses missing or empty ones."""
    try:
        path = _downloaded(uri) if is_remote(uri) else Path(absolute(uri))
        if path.exists() and not path.is_file():
            raise IsADirectoryError
        with path.open("rb") as file:
            if not file.read(1):
                raise InputError(f"{uri}: the file is empty")
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{uri}: no such file") from None
    except IsADirectoryError:
        raise InputError(f"{uri}: expected a file, not a folder") from None
    except OSError as error:
        raise InputError(f"{uri}: cannot be read: {error}") from None
    return path


def _downloaded(uri: str) -> Path:
    bucket = bucket_of(uri)
    key, name = bucket.key, bucket.key.rpartition("/")[2]
    try:
        version = bucket.stat(key).version
    except FileNotFoundError:
        if bucket.first_key(f"{key}/"):
            raise IsADirectoryError from None
        raise

    def download(folder: Path) -> None:
        bucket_of(uri, patient=True).download(key, folder / name)

    return cached("downloads", [uri, version], download) / name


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
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _build_whole(folder, build)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"cannot write the cache in {root}: {os.strerror(error.errno)}. Make room there, or "
            "set DISTSESS_CACHE to another folder."
        ) from None
    return folder


def _build_whole(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        _sync_files(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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
