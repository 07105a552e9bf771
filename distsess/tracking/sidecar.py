"""An object that lives in a child process, which can be ended at any instant."""

import gc
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any


class CallError(Exception):
    """The method raised. The object lives on."""


class GoneError(Exception):
    """The process has ended."""


class Sidecar:
    """An instance of `module:Class`. The first call must be to `__init__`."""

    def __init__(self, kind: str, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # it has work to do after a Ctrl-C
        )

    def call(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            failure, result = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise GoneError("its helper process ended") from None
        if failure:
            raise CallError(failure)
        return result

    def kill(self) -> None:
        """From any thread. A call in progress raises `GoneError`."""
        self._process.kill()

    def close(self) -> None:
        """From the calling thread."""
        with suppress(BrokenPipeError), self._process:
            self.kill()


def _serve(kind: str) -> None:
    gc.set_threshold(100_000)  # the default spends a second looking through fresh imports
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever libraries print must not mix with the replies
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the parent is gone: an orphan would race with the next start

    threading.Thread(target=listen, daemon=True).start()
    served = None
    while True:
        method, arguments = requests.get()
        failure = result = None
        try:
            if method == "__init__":
                served = resolve_name(kind)(*arguments)
            else:
                result = getattr(served, method)(*arguments)
        except Exception as error:
            failure = str(error) or type(error).__name__
        pickle.dump((failure, result), replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
