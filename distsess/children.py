"""Child processes that exchange messages with their parent, and never outlive it.

Each has a session of its own and ignores the signals that stop a run, since it may have work to do
after a Ctrl-C: the parent decides when it ends. Messages go through a socket pair, apart from any
output. The end of that link tells either side that the other is gone, however it died.
"""

import atexit
import ctypes
import gc
import logging
import multiprocessing
import os
import pickle
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any, Self
from weakref import WeakSet

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
"""A supervisor may send one to every process of a job."""
_SECONDS_TO_EXIT = 5.0
_PR_SET_PDEATHSIG = 1


class GoneError(Exception):
    """The other process has ended. A negative `status` is the signal that it got."""

    def __init__(self, status: int | None) -> None:
        self.how = f"got signal {-status}" if status and status < 0 else "ended"
        super().__init__(f"its helper process {self.how}")
        self.status = status


class Line:
    """One end of a link to another process. Any thread may send."""

    def __init__(self, link: Connection) -> None:
        self._link, self._sending, self._receiving = link, threading.RLock(), threading.RLock()
        _links.add(link)

    def fileno(self) -> int:
        """Readable when `receive` would not block."""
        return self._link.fileno()

    def send(self, message: Any) -> None:
        """A death is left for `receive` to report, after the other's last words."""
        pickled = pickle.dumps(message)
        with self._sending, suppress(OSError):
            self._link.send_bytes(pickled)

    def receive(self, seconds: float | None = None) -> Any:
        """Raises `GoneError`, or `TimeoutError` after `seconds`."""
        with self._receiving:
            try:
                pickled = self._link.recv_bytes() if self._link.poll(seconds) else None
            except (EOFError, OSError):
                raise self._gone() from None
        if pickled is None:
            raise TimeoutError
        return pickle.loads(pickled)

    def kill(self) -> None:
        """Both ends then find the other gone. Any thread may call it."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as link:
            link.shutdown(socket.SHUT_RDWR)

    def hang_up(self, seconds: float = _SECONDS_TO_EXIT) -> None:
        Line.kill(self)  # wakes any thread that is sending or receiving
        if self._receiving.acquire(timeout=seconds):
            with self._sending:
                self._link.close()
            self._receiving.release()

    def _gone(self) -> GoneError:
        return GoneError(None)


class Child(Line):
    """The parent's end. The three ways to start one each call `main(parent: Parent)` in it.

    A `scratch` folder goes when the child does, whichever side is the last to live.
    """

    pid: int
    _wait: Callable[[float], int | None]

    def __init__(self, scratch: Path | None) -> None:
        self._scratch = scratch

    @classmethod
    def spawn(
        cls,
        main: str,
        environment: Mapping[str, str],
        output: IO[bytes] | int = subprocess.DEVNULL,
        scratch: Path | None = None,
    ) -> Self:
        """A new interpreter, which imports only what `main`, given as `module:function`, needs."""
        child = cls(scratch)
        with child._starting() as link:
            process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, main, str(link.fileno()), str(scratch or "")],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[link.fileno()],
                start_new_session=True,
                env=environment,
            )
            child.pid, child._wait = process.pid, process.wait
        return child

    @classmethod
    def preloaded(cls, main: Callable[["Parent"], None], *modules: str) -> Self:
        """A copy of an idle server that has imported `modules`, so all but the first are quick."""
        context, child = multiprocessing.get_context("forkserver"), cls(None)
        context.set_forkserver_preload([main.__module__, *modules])

        def wait(seconds: float) -> int | None:
            process.join(seconds)
            return process.exitcode

        with child._starting() as link:
            process = context.Process(target=_live_preloaded, args=(main, link, dict(os.environ)))
            process.start()
            child.pid, child._wait = process.pid or 0, wait
        return child

    @classmethod
    def fork(cls, main: Callable[["Parent"], None], scratch: Path | None = None) -> Self:
        """A silent copy of this process, which shares its memory and needs nothing pickled."""
        child = cls(scratch)
        with child._starting() as link:
            if not (pid := os.fork()):
                _live_forked(main, link, scratch)
            child.pid, child._wait = pid, psutil.Process(pid).wait
        return child

    @contextmanager
    def _starting(self) -> Iterator[Connection]:
        with _no_other_fork:
            ours, theirs = multiprocessing.Pipe()
            super().__init__(ours)
            with theirs:
                try:
                    yield theirs
                except BaseException:
                    self._link.close()
                    _remove(self._scratch)
                    raise
        self._process = None
        with suppress(psutil.Error):  # unlike an id, this is never taken for a later process
            self._process = psutil.Process(self.pid)

    def kill(self) -> None:
        """Ends the child and its descendants at once. Any thread may call it."""
        with suppress(psutil.Error):
            if self._process:
                self._process.suspend()
                _kill_descendants(self._process)
                self._process.kill()

    def close(self, grace: float = 0.0, seconds: float = _SECONDS_TO_EXIT) -> None:
        """Gives the child `grace` to leave by itself, then kills it and waits at most `seconds`."""
        deadline = time.monotonic() + seconds + grace
        if grace:
            self._status(grace)
        self.kill()
        self.hang_up(max(0, deadline - time.monotonic()))
        self._status(max(0, deadline - time.monotonic()))
        _remove(self._scratch)

    def _gone(self) -> GoneError:
        return GoneError(self._status(_SECONDS_TO_EXIT))

    def _status(self, seconds: float) -> int | None:
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            return self._wait(seconds)
        return None


class Parent:
    """The child's end. Any thread may send."""

    def __init__(self, link: Connection, scratch: Path | None) -> None:
        self._link, self._scratch, self._sending = link, scratch, threading.Lock()
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        _links.add(link)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=self._listen, name="distsess-parent", daemon=True).start()

    def fileno(self) -> int:
        return self._link.fileno()

    def send(self, message: Any) -> None:
        self.pass_on(pickle.dumps(message))

    def pass_on(self, pickled: bytes) -> None:
        """Sends another process's message, without importing what it needs."""
        with self._sending, suppress(OSError):  # the listener is about to end this process
            self._link.send_bytes(pickled)

    def receive(self) -> Any:
        return pickle.loads(self._inbox.get())

    def await_end(self) -> None:
        """Never returns. If this process left first, nobody could find its descendants."""
        threading.Event().wait()

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._inbox.put(self._link.recv_bytes())
            _kill_descendants(psutil.Process())
            _remove(self._scratch)
        finally:
            os._exit(1)  # an orphan would race with the next start


@contextmanager
def importing() -> Iterator[None]:
    """For large libraries, in a process that is ours and not a caller's.

    They leave a million objects and little garbage. The collector would look through them again
    and again, which takes half as long as the imports do.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # not `disable`, which the watchdog's thread may undo
    try:
        yield
        gc.freeze()
        atexit.register(gc.unfreeze)  # or a file that a task left open might never be flushed
    finally:
        gc.set_threshold(*thresholds)


def local_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)


def die_with(parent: int) -> None:
    """The kernel does it, so it works in stuck native code too. Elsewhere a link's end must do."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)


def _live_preloaded(
    main: Callable[[Parent], None], link: Connection, environment: dict[str, str]
) -> None:
    os.setsid()
    gc.freeze()  # collecting would copy the server's pages
    os.environ.update(environment)  # the server has what there was when it started
    main(Parent(link, None))


def _live_forked(main: Callable[[Parent], None], link: Connection, scratch: Path | None) -> None:
    try:
        os.setsid()
        gc.freeze()  # collecting would copy the parent's pages, and finalise its objects
        # The inherited streams and handlers lead to the parent's console, through its locks.
        _inherited = sys.stdout, sys.stderr  # held, since freeing one would flush it
        sys.stdout = sys.stderr = nowhere = Path(os.devnull).open("w")  # noqa: SIM115
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
        logging.disable()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP would wait for threads that the fork left behind
            torch.cuda.is_available = lambda: False  # it would say yes, yet a fork cannot use CUDA
        main(Parent(link, scratch))
    finally:
        os._exit(0)  # the parent's `finally` blocks and exit handlers are not ours to run


def _kill_descendants(ancestor: psutil.Process) -> None:
    """Stops them all before killing any, so that none can start another or lose its parent."""
    stopped: set[psutil.Process] = set()
    with suppress(psutil.Error):
        while running := set(ancestor.children(recursive=True)) - stopped:
            for process in running:
                with suppress(psutil.Error):
                    process.suspend()
            stopped |= running
    for process in stopped:
        with suppress(psutil.Error):
            process.kill()


def _remove(scratch: Path | None) -> None:
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


# A fork that kept a copy of a link would hide a death from the other end.
_links: WeakSet[Connection] = WeakSet()
_no_other_fork = threading.RLock()


def _drop_links() -> None:
    for link in _links:
        with suppress(OSError):
            link.close()
    _no_other_fork.release()


os.register_at_fork(
    before=_no_other_fork.acquire,
    after_in_parent=_no_other_fork.release,
    after_in_child=_drop_links,
)

if __name__ == "__main__":
    _main, _descriptor, _folder = sys.argv[1:]
    os.set_inheritable(int(_descriptor), False)
    _parent = Parent(Connection(int(_descriptor)), Path(_folder) if _folder else None)
    resolve_name(_main)(_parent)
