"""The mirror's work in child processes, which can be ended at any instant."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from distsess.children import Child, GoneError, Parent, importing


class CallError(Exception):
    """The method raised. The object lives on."""


class Sidecar:
    """An instance of `module:Class`. The first call must be to `__init__`."""

    def __init__(self, kind: str, environment: Mapping[str, str]) -> None:
        paths = os.pathsep.join(sys.path)
        self._child = Child.spawn(f"{__name__}:serve", {**environment, "PYTHONPATH": paths})
        self._child.send(kind)

    def call(self, method: str, *arguments: Any) -> Any:
        self._child.send((method, arguments))
        failure, result = self._child.receive()
        if failure:
            raise CallError(failure)
        return result

    def kill(self) -> None:
        """From any thread. A call in progress raises `GoneError`."""
        self._child.kill()

    def close(self) -> None:
        self._child.close()


def serve(parent: Parent) -> None:
    kind, served = parent.receive(), None
    while True:
        method, arguments = parent.receive()
        failure = result = None
        try:
            if method == "__init__":
                with importing():
                    served = resolve_name(kind)(*arguments)
            else:
                result = getattr(served, method)(*arguments)
        except Exception as error:
            failure = _describe(error)
        parent.send((failure, result))


class Attachment:
    """Writes a finished run's slow artifacts into `folder` while its metrics are being sent.

    It is a fork: the task need not be picklable, and neither it nor torch takes memory twice.
    """

    folder: Path

    def __init__(self, write: Callable[[Path], None]) -> None:
        self._child: Child | None = None
        self._outcome: list[str | None] = []
        try:
            scratch = Path(tempfile.mkdtemp(prefix="distsess-"))
            self.folder = scratch / "artifacts"
            self._child = Child.fork(partial(_attach, write, self.folder), scratch)
        except OSError as error:
            self._outcome.append(_describe(error))

    def wait(self) -> str | None:
        """Returns why the folder could not be written, if it could not."""
        if self._child and not self._outcome:
            try:
                self._outcome.append(self._child.receive())
            except GoneError as error:
                self._outcome.append(str(error))
        return self._outcome[0]

    def discard(self, seconds: float) -> None:
        """From any thread. Ends the writing and removes the folder."""
        if self._child:
            self._child.close(seconds=seconds)


def _attach(write: Callable[[Path], None], folder: Path, parent: Parent) -> None:
    tempfile.tempdir = str(folder.parent)  # so that a kill leaves no download behind
    try:
        folder.mkdir()
        write(folder)
    except Exception as error:
        parent.send(_describe(error))
    else:
        parent.send(None)
    parent.await_end()  # to remove the folder, should the parent be killed


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
