"""A run folder on disk, NFS or S3, as a few whole-file operations. It takes no file lock."""

import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, urlsplit

from distsess import cache, files
from distsess.errors import InputError, RunError
from distsess.redaction import redact

PARTIAL = ".partial"


class StorageError(RunError):
    """The run folder could not be read or written."""


class Folder:
    """A write returns only once the store has confirmed it.

    A `patient` folder waits out an outage of S3; another gives up within seconds.
    """

    def __init__(self, uri: str, patient: bool = False) -> None:
        self.uri, self.remote = files.absolute(uri), files.is_remote(uri)
        self._bucket = files.bucket_of(uri, patient) if self.remote else None
        self._root = self._bucket.key if self._bucket else self.uri

    @cached_property
    def hasty(self) -> "Folder":
        """The same folder, for work that can be left to a later try."""
        return Folder(self.uri)

    @property
    def place(self) -> str:
        """Equal for two spellings of one folder."""
        bucket = self._bucket
        return f"s3://{bucket.name}/{bucket.key}" if bucket else os.path.realpath(self.uri)

    def sibling(self, place: str) -> "Folder | None":
        """Another folder's `place`, if it can be reached the way that this one is."""
        if files.is_remote(place) != self.remote:
            return None
        if not self.remote:
            return Folder(place)
        ours, (bucket, _, key) = urlsplit(self.uri), place.removeprefix("s3://").partition("/")
        credentials = "".join(ours.netloc.rpartition("@")[:2])
        return Folder(ours._replace(netloc=credentials + bucket, path=f"/{quote(key)}").geturl())

    def display(self, name: str = "") -> str:
        """Where `name` is, in a form that can be shown and opened."""
        base, mark, query = redact(self.uri).partition("?") if self.remote else (self.uri, "", "")
        return f"{base.rstrip('/')}/{name}".rstrip("/") + mark + query

    def check_usable(self) -> None:
        """Refuses, without writing, a place where no run could be kept."""
        if self._bucket:
            try:
                self._bucket.first_key(self._path(""))
            except OSError as error:
                if str(error).startswith("NoSuchBucket"):
                    raise InputError(f"run_dir: there is no bucket {self._bucket.name!r}") from None
                raise InputError(f"run_dir: cannot reach {self.display()}: {error}") from None
            return
        nearest = next(path for path in (Path(self.uri), *Path(self.uri).parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"run_dir: {nearest} is a file, not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"run_dir: no permission to write in {nearest}")

    def names(self, directory: str = "") -> list[str]:
        """The files in `directory` and below, relative to the run folder."""
        prefix = self._path(f"{directory}/" if directory else "")
        with self._doing("list", directory):
            paths = self._bucket.keys(prefix) if self._bucket else _files_under(prefix)
        return sorted(path.removeprefix(self._path("")) for path in paths)

    def holds(self, name: str) -> bool:
        """In one request, whatever a role may do."""
        path = self._path(name)
        with self._doing("look for", name):
            return self._bucket.first_key(path) == path if self._bucket else Path(path).exists()

    def age(self, name: str) -> float | None:
        """Seconds since the file was written."""
        path = self._path(name)
        with self._doing("look for", name), suppress(FileNotFoundError):
            if self._bucket:
                return self._bucket.stat(path).age
            return time.time() - Path(path).stat().st_mtime
        return None

    def read(self, name: str) -> bytes | None:
        path = self._path(name)
        with self._doing("read", name), suppress(FileNotFoundError, NotADirectoryError):
            return self._bucket.read(path) if self._bucket else Path(path).read_bytes()
        return None

    def read_into(self, name: str, spans: Sequence[tuple[int, memoryview]]) -> bool:
        """Fills each buffer from its offset, given in order. False if the file lacks any byte."""
        path = self._path(name)
        with self._doing("read", name), suppress(FileNotFoundError, NotADirectoryError):
            if self._bucket:
                return self._bucket.read_into(path, spans)
            with Path(path).open("rb") as file:
                return all(file.seek(at) == at and file.readinto(to) == len(to) for at, to in spans)
        return False

    @contextmanager
    def fetched(self, name: str) -> Iterator[Path]:
        """A local path with the file's bytes. If there is no such file, nothing is at the path."""
        if not self._bucket:
            yield Path(self._path(name))
            return
        with tempfile.TemporaryDirectory(prefix="distsess-") as scratch:
            path = Path(scratch, "file")
            with self._doing("read", name), suppress(FileNotFoundError):
                self._bucket.download(self._path(name), path)
            yield path

    def write(self, name: str, data: bytes) -> None:
        self.publish(name, lambda path: path.write_bytes(data))

    def publish(self, name: str, fill: Callable[[Path], object]) -> None:
        """Has `fill` write a local file, then gives it its name."""
        with self._doing("write", name), self._scratch_for(name) as scratch:
            fill(scratch)
            if self._bucket:
                self._bucket.upload(scratch, self._path(name))
            else:
                cache.sync(scratch)
                scratch.replace(self._path(name))
                cache.sync(scratch.parent)

    def create(self, name: str, data: bytes) -> bool:
        """Writes `name` unless it exists, as one step. No other writer may offer this `data`."""
        with self._doing("write", name):
            if self._bucket:
                return self._bucket.create(self._path(name), data)
            path = Path(self._path(name))
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(data)
                return True
        return False

    def delete(self, name: str) -> None:
        with self._doing("delete", name), suppress(FileNotFoundError):
            if self._bucket:
                self._bucket.delete(self._path(name))
            else:
                Path(self._path(name)).unlink()

    def hand_over(self, name: str, new_name: str) -> None:
        """Gives the file a new name. S3 cannot rename, so there the old one stays until deleted."""
        with self._doing("move", name):
            if self._bucket:
                self._bucket.copy(self._path(name), self._path(new_name))
            else:
                (target := Path(self._path(new_name))).parent.mkdir(parents=True, exist_ok=True)
                Path(self._path(name)).replace(target)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if self._root else name

    @contextmanager
    def _scratch_for(self, name: str) -> Iterator[Path]:
        stem = Path(tempfile.gettempdir(), "distsess") if self.remote else Path(self._path(name))
        stem.parent.mkdir(parents=True, exist_ok=True)
        scratch = stem.with_name(f"{stem.name}.{secrets.token_hex(8)}{PARTIAL}")
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)

    @contextmanager
    def _doing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error)
            if self.remote and error.errno:
                cause += f" in {tempfile.gettempdir()}, which TMPDIR chooses"
            raise StorageError(f"cannot {verb} {self.display(name)}: {cause}") from None


def _files_under(directory: str) -> list[str]:
    """A folder that cannot be read raises, or it would pass for one that holds no run."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    walk = os.walk(directory, onerror=refuse, followlinks=True)
    return [str(Path(parent, name)) for parent, _, names in walk for name in names]
