"""A worker in a process of its own: how its job gets there, and how it reports back."""

import io
import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, Literal

import cloudpickle

from distsess.control.events import Event
from distsess.engine.group import LostPeerError
from distsess.engine.process_settings import adopt_process_settings, process_settings
from distsess.errors import ExplainedError, InputError, RunError, users_traceback
from distsess.launch.messages import Ended, Notice, Printed, Stopping
from distsess.launch.watchdog import Watchdog
from distsess.redaction import redact
from distsess.store.folder import Folder
from distsess.store.lease import StopListener
from distsess.worker.job import Job


def pack(job: object) -> bytes:
    try:
        return pickle.dumps((str(Path.cwd()), sys.path, process_settings(), cloudpickle.dumps(job)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"the task, hooks and callbacks must be picklable to reach other workers: {error}. "
            "Open files and connections inside their methods, not in __init__."
        ) from None


def unpack(packed: bytes) -> Any:
    """Relative paths, the user's modules and torch then mean here what they meant in the driver."""
    folder, paths, settings, pickled = pickle.loads(packed)
    adopt_process_settings(settings)
    with suppress(OSError):
        os.chdir(folder)
    sys.path += [path for path in (folder, *paths) if path not in sys.path]
    try:
        return cloudpickle.loads(pickled)
    except ModuleNotFoundError as error:
        raise InputError(
            f"the worker on {socket.gethostname()} cannot import {error.name!r}. Install it on "
            "every node, or use `distsess submit`, which ships the current folder."
        ) from None


def announce_local_rank(rank: int, size: int) -> None:
    """Among the workers of one machine. Libraries look for it where torchrun puts it."""
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))


class RemoteHost:
    """The driver, as seen from a worker. The launcher sets `reason` and `commit_asked`."""

    def __init__(self, send: Callable[[Any], None], rank: int, timeout: float) -> None:
        self.send, self._rank = send, rank
        self.watchdog = Watchdog(rank, timeout)
        self.reason: str | None = None
        self.commit_asked = False
        self._listener: StopListener | None = None

    def take(self, packed: bytes) -> Job:
        job: Job = unpack(packed)
        self._listener = StopListener(Folder(job.plan.config.run_dir), job.session, self._stop)
        self.watchdog.begin_stage()
        return job

    def _stop(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.send(Stopping(reason))

    def show(self, event: Event) -> None:
        self.send(event)

    def interruption(self) -> str | None:
        if self._listener:  # only the rank that leads asks, and so only one looks
            self._listener.start()
        return self.reason

    def wants_commit(self) -> bool:
        asked, self.commit_asked = self.commit_asked, False
        return asked

    def still_alive(self) -> None:
        self.watchdog.begin_command()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Sends prints, log messages and the outcome. Only the loss of a peer is worth a retry."""
        handler, logger = _Forwarder(self.send), logging.getLogger("distsess")
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if self._rank == 0 else logging.WARNING)
        logger.propagate = False
        try:
            with (
                redirect_stdout(_Stream("stdout", self.send)),
                redirect_stderr(_Stream("stderr", self.send)),
                self.watchdog.watching(self.send),
            ):
                yield
        except Exception as error:
            if not isinstance(error, LostPeerError):
                explained = isinstance(error, ExplainedError)
                self.send(Ended(error if explained else RunError(users_traceback(error))))  # type: ignore[arg-type]
            raise
        else:
            if self._rank == 0:
                self.send(Ended())
        finally:
            logger.removeHandler(handler)
            if self._listener:
                self._listener.close()


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Notice(record.levelno, record.getMessage()))


class _Stream(io.TextIOBase):
    """Sends whole lines, so that ranks do not interleave within one."""

    def __init__(self, name: Literal["stdout", "stderr"], send: Callable[[Any], None]) -> None:
        self._name, self._send, self._pending = name, send, ""

    def write(self, text: str) -> int:
        self._pending += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._pending = self._pending, ""
        if text:
            self._send(Printed(self._name, redact(text)))

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2
