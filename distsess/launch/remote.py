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
from distsess.control.roster import Farewell, Summons
from distsess.engine.process_settings import adopt_process_settings, process_settings
from distsess.errors import ExplainedError, InputError, RunError, users_traceback
from distsess.launch.messages import CommitNow, Ended, Interrupt, Notice, Printed, Stopping
from distsess.launch.seat import RemoteSeat, Site
from distsess.launch.watchdog import Watchdog
from distsess.redaction import redact
from distsess.store.folder import Folder
from distsess.store.lease import StopListener
from distsess.worker.assembly import work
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
            "every node, or use `distsess submit`, which ships the current folder and installs "
            "the packages that --pip names."
        ) from None


def serve(packed: bytes, host: "RemoteHost", site: Callable[[], Site]) -> None:
    """A worker's whole life. It raises any error that it has reported."""
    with host.relaying_output(), host.reporting():
        host.seat.site = place = site()
        work(lambda: host.adopt(unpack(packed)), host, host.seat, place.device, place.threads)


class RemoteHost:
    """The driver, as seen from a worker. The launcher has it `hear` all that is sent to it."""

    def __init__(
        self, send: Callable[[Any], None], first_rank: int, timeout: float, is_late: bool
    ) -> None:
        self.send = send
        self.watchdog = Watchdog(first_rank, timeout, is_late)
        self.seat = RemoteSeat(send, self.watchdog, timeout, is_late)
        self._reason: str | None = None
        self._commit_asked = False
        self._listener: StopListener | None = None

    def hear(self, message: object) -> None:
        if isinstance(message, Interrupt):
            self._reason = self._reason or message.reason
        elif isinstance(message, CommitNow):
            self._commit_asked = True
        else:
            self.seat.hear(message)

    def adopt(self, job: Job) -> Job:
        folder = Folder(job.plan.config.run_dir)
        self._listener = self._listener or StopListener(folder, job.session, self._stop)
        self.watchdog.begin_stage()
        return job

    def _stop(self, reason: str) -> None:
        self._reason = self._reason or reason
        self.send(Stopping(reason))

    def show(self, event: Event) -> None:
        self.send(event)

    def interruption(self) -> str | None:
        if self._listener:  # only the rank that leads asks, and so only one looks
            self._listener.start()
        return self._reason

    def wants_commit(self) -> bool:
        asked, self._commit_asked = self._commit_asked, False
        return asked

    def summons(self) -> Summons | None:
        return self.seat.summons()

    def still_alive(self) -> None:
        self.watchdog.begin_command()

    @property
    def _speaks(self) -> bool:
        """For all of them, as rank 0 does."""
        return self.watchdog.rank == 0 and bool(self.seat.seating or not self.seat.is_late)

    @contextmanager
    def relaying_output(self) -> Iterator[None]:
        """Sends prints and log messages, for a worker in another process than the driver's."""
        handler, logger = _Forwarder(self.send), logging.getLogger("distsess")
        handler.addFilter(lambda record: record.levelno >= logging.WARNING or self._speaks)
        before = logger.level, logger.propagate
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            with (
                redirect_stdout(_Stream("stdout", self.send)),
                redirect_stderr(_Stream("stderr", self.send)),
            ):
                yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(before[0])
            logger.propagate = before[1]

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Sends signs of life and the outcome. No error here is worth a retry."""
        try:
            with self.watchdog.watching(self.send), self.seat.beating():
                yield
        except Exception as error:
            explained = isinstance(error, ExplainedError)
            self.send(Ended(error if explained else RunError(users_traceback(error))))  # type: ignore[arg-type]
            raise
        else:
            if self._speaks:
                self.send(Ended())  # first: after the other, nobody would be left to say it
                self.send(Farewell())
        finally:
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
