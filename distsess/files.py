"""Users' files on disk or S3."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distsess import cache
from distsess.errors import InputError

if TYPE_CHECKING:
    from distsess.s3 import Bucket

_brief: ContextVar[tuple[str, Path] | None] = ContextVar("brief", default=None)
"""The remote file whose copy is not to be kept, and the folder for it."""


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


@contextmanager
def downloading_briefly(uri: str) -> Iterator[None]:
    """In here, `local_copy` downloads `uri` at most once, to a file that goes at the end."""
    if not is_remote(uri):
        yield
        return
    with cache.workspace(cache.entry_of("downloads", uri)) as folder:
        token = _brief.set((uri, folder))
        try:
            yield
        finally:
            _brief.reset(token)


def _downloaded(uri: str) -> Path:
    bucket = bucket_of(uri)
    key, name = bucket.key, bucket.key.rpartition("/")[2]

    def download(folder: Path) -> None:
        bucket_of(uri, patient=True).download(key, folder / name)

    if (brief := _brief.get()) and brief[0] == uri:
        if not (brief[1] / name).exists():
            download(brief[1])
        return brief[1] / name
    try:
        version = bucket.stat(key).version
    except FileNotFoundError:
        if bucket.first_key(f"{key}/"):
            raise IsADirectoryError from None
        raise
    return cache.cached("downloads", [uri, version], download) / name


def digest(uri: str) -> str:
    """The SHA-256 of an input file, remembered until the file changes."""
    path = local_copy(uri)
    return remembered_digest(stamp_of(path), lambda: sha256_of(path))


def stamp_of(path: Path) -> Any:
    stat = path.stat()
    return [str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def known_digest(stamp: Any) -> str | None:
    return cache.look_up("digests", stamp, _read_digest)


def remembered_digest(stamp: Any, compute: Callable[[], str]) -> str:
    """A cache that cannot be written may yet hold all that is made from this content."""

    def write(folder: Path) -> None:
        (folder / "sha256").write_text(compute())

    try:
        return known_digest(stamp) or _read_digest(cache.cached("digests", stamp, write))
    except cache.UnwritableError:
        return compute()


def _read_digest(folder: Path) -> str:
    text = (folder / "sha256").read_text()
    if len(bytes.fromhex(text)) != hashlib.sha256().digest_size:
        raise ValueError("the digest is cut short")
    return text


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def written_whole(target: Path) -> Iterator[Path]:
    """Where to write a file or folder, which then takes the place of `target` in one step."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        partial = Path(scratch, target.name)
        yield partial
        cache.sync_files(Path(scratch))
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)  # this refuses a folder that has been filled meanwhile
