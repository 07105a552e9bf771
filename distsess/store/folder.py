"""A run folder on disk, NFS or S3, as a few whole-file operations. It takes no file lock."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from distsess import files
from distsess.errors import InputError, RunError
from distsess.redaction import redact

PARTIAL = ".partial"


class StorageError(RunError):
    """The run folder could not be read or written."""


class Folder:
    def __init__(self, uri: str) -> None:
        self.uri, self.remote = files.absolute(uri), files.is_remote(uri)
        self._system, self._root = files.locate(uri)

    def display(self, name: str = "") -> str:
        """Where `name` is, in a form that can be shown and opened."""
        base, mark, query = redact(self.uri).partition("?") if self.remote else (self.uri, "", "")
        return f"{base.rstrip('/')}/{name}".rstrip("/") + mark + query

    def check_usable(self) -> None:
        """Refuses, without writing, a place where no run could be kept."""
        if self.remote:
            bucket = self._root.partition("/")[0]
            try:
                found = self._system.get_file_info(bucket).type != fs.FileType.NotFound
            except OSError as error:
                raise InputError(f"run_dir: cannot reach {self.display()}: {error}") from None
            if not found:
                raise InputError(f"run_dir: there is no bucket {bucket!r}")
            return
        nearest = next(path for path in (Path(self.uri), *Path(self.uri).parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"run_dir: {nearest} is a file, not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"run_dir: no permission to write in {nearest}")

    def names(self, directory: str = "") -> list[str]:
        """The files in `directory` and below, relative to the run folder."""
        selector = fs.FileSelector(self._path(directory), allow_not_found=True, recursive=True)
        with self._doing("list", directory):
            found = self._system.get_file_info(selector)
        return sorted(info.path[len(self._root) + 1 :] for info in found if info.is_file)

    def read(self, name: str) -> bytes | None:
        with (
            self._doing("read", name),
            suppress(FileNotFoundError),
            self._system.open_input_stream(self._path(name), compression=None) as stream,
        ):
            return bytes(stream.read())
        return None

    @contextmanager
    def fetched(self, name: str) -> Iterator[Path]:
        """A local path with the file's bytes. If there is no such file, nothing is at the path."""
        if not self.remote:
            yield Path(self._path(name))
            return
        with tempfile.TemporaryDirectory(prefix="distsess-") as scratch:
            path = Path(scratch, "file")
            with self._doing("read", name), suppress(FileNotFoundError):
                fs.copy_files(self._path(name), str(path), source_filesystem=self._system)
            yield path

    def write(self, name: str, data: bytes) -> None:
        self.publish(name, lambda path: path.write_bytes(data))

    def publish(self, name: str, fill: Callable[[Path], object]) -> str:
        """Has `fill` write a local file, then gives it its name. Returns its SHA-256."""
        with self._doing("write", name), self._scratch_for(name) as scratch:
            fill(scratch)
            digest = files.sha256_of(scratch)
            if self.remote:
                # Not copy_files, which drops the status of the request that ends an upload.
                target = self._system.open_output_stream(self._path(name), compression=None)
                with target, scratch.open("rb") as file:
                    shutil.copyfileobj(file, target)
            else:
                files.sync(scratch)
                scratch.replace(self._path(name))
                files.sync(scratch.parent)
        return digest

    def create(self, name: str, data: bytes) -> bool:
        """Writes `name` unless it exists. On S3 this is best effort: write, then read back."""
        if self.remote:
            if self.read(name) is None:
                self.write(name, data)
            return self.read(name) == data
        path = Path(self._path(name))
        with self._doing("write", name):
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(data)
                return True
        return False

    def delete(self, name: str) -> None:
        with self._doing("delete", name), suppress(FileNotFoundError):
            self._system.delete_file(self._path(name))

    def move(self, name: str, new_name: str) -> None:
        with self._doing("move", name):
            if not self.remote:
                Path(self._path(new_name)).parent.mkdir(parents=True, exist_ok=True)
            self._system.move(self._path(name), self._path(new_name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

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
            raise StorageError(f"cannot {verb} {self.display(name)}: {cause}") from None
