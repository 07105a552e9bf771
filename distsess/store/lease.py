"""One writer for each run folder.

A `train` holds the lease, which refuses a second one. Whoever commits holds an attempt number
and checks that it is still the highest, which fences a writer that was wrongly thought dead.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from distsess.errors import InputError, RunError
from distsess.store.folder import Folder, StorageError
from distsess.store.manifest import list_commits

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 8.0
"""A holder on another machine counts as dead once its heartbeat has stood still this long."""
_LEASE, _STOP = "lease.json", "stop"
_held_here: set[str] = set()  # on a full disk, a release cannot be written down


class FencedError(RunError):
    """Another process has taken the run over."""


@dataclass(frozen=True)
class Holder:
    session: str
    machine: str
    pid: int
    born: float
    beat: float
    released: bool = False
    failure: str | None = None

    def seems_alive(self) -> bool:
        """Without waiting. For another machine this trusts the clocks, within a generous margin."""
        if self.released:
            return False
        if self.machine != _this_machine():
            return time.time() - self.beat < 4 * SILENCE_SECONDS
        if self.pid == os.getpid():
            return self.session in _held_here
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.born) < 2 and process.status() != "zombie"
        except psutil.Error:
            return False


def read_holder(folder: Folder) -> Holder | None:
    try:
        return Holder(**json.loads(folder.read(_LEASE) or b""))
    except (ValueError, TypeError):  # no lease yet, or a damaged one, which holds nothing
        return None


def refuse_if_held(folder: Folder) -> None:
    holder = read_holder(folder)
    if holder is None or holder.released:
        return
    if holder.machine == _this_machine():
        held = holder.seems_alive()
    else:
        deadline = time.monotonic() + SILENCE_SECONDS
        while not (held := read_holder(folder) != holder) and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 2)
    if held:
        raise InputError(
            f"run_dir: {folder.display()} is being trained by process {holder.pid} on "
            f"{holder.machine.partition(' ')[0]}. Use `distsess stop`, or another run_dir."
        )


def ask_to_stop(folder: Folder, holder: Holder) -> None:
    """The request names its session, so one that is left over cannot stop a later `train`."""
    folder.write(_STOP, holder.session.encode())


class Attempt:
    def __init__(self, folder: Folder, session: str, *, take_over: bool = False) -> None:
        self._folder = folder
        newest = self._newest()
        if not take_over and folder.read(_attempt_name(newest)) != session.encode():
            raise self._fenced()
        # Above every commit too, in case the folder was copied without its attempts.
        self.number = 1 + max([newest, *(stamp.attempt for stamp in list_commits(folder))])
        if not folder.create(_attempt_name(self.number), session.encode()):
            raise self._fenced()

    def check(self) -> None:
        if self._newest() != self.number:
            raise self._fenced()

    def _newest(self) -> int:
        numbers = (name.removeprefix("attempts/") for name in self._folder.names("attempts"))
        return max((int(number) for number in numbers if number.isdigit()), default=0)

    def _fenced(self) -> FencedError:
        where = self._folder.display()
        return FencedError(f"another process has taken over {where}, so this one writes no more")


class Lease:
    """Held from construction until `release`. `on_stop` is called when `distsess stop` asks."""

    def __init__(self, folder: Folder, on_stop: Callable[[], None]) -> None:
        self._folder, self._on_stop = folder, on_stop
        self.session = uuid.uuid4().hex
        born = psutil.Process().create_time()
        self._holder = Holder(self.session, _this_machine(), os.getpid(), born, time.time())
        self.attempt = Attempt(folder, self.session, take_over=True)
        self._write()
        _held_here.add(self.session)
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="distsess-lease", daemon=True)
        self._heart.start()

    def release(self, failure: str | None = None) -> None:
        _held_here.discard(self.session)
        self._released.set()
        self._heart.join(2 * BEAT_SECONDS)
        self._holder = replace(self._holder, released=True, failure=failure)
        with suppress(StorageError):  # an unreleased lease only costs the next start a wait
            if self._is_mine():
                self._write()
                self._folder.delete(_STOP)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(StorageError):  # commits report an outage; the heart just tries again
                if self._folder.read(_STOP) == self.session.encode():
                    self._on_stop()
                if self._is_mine() and not self._released.is_set():
                    self._write()

    def _is_mine(self) -> bool:
        newest = self._folder.names("attempts")[-1:]
        return bool(newest) and self._folder.read(newest[0]) == self.session.encode()

    def _write(self) -> None:
        holder = replace(self._holder, beat=time.time())
        self._folder.write(_LEASE, json.dumps(asdict(holder)).encode())


def prove_access(folder: Folder, session: str, rank: int) -> None:
    """Raises unless this process sees the folder that `session` holds, and can write there."""
    holder = read_holder(folder)
    problem = "it does not see the files that the driver wrote there"
    if holder and holder.session != session and not holder.released:
        raise FencedError(f"another process has taken over {folder.display()}")
    if holder and holder.session == session:
        try:
            folder.write(probe := f"probe-{session}-{rank}", b"")
            folder.delete(probe)
            return
        except StorageError as error:
            problem = str(error)
    raise InputError(
        f"run_dir: the worker on {socket.gethostname()} cannot use {folder.display()}: {problem}. "
        "Use storage that every node shares, such as NFS or an s3:// URI."
    )


def _attempt_name(number: int) -> str:
    return f"attempts/{number:08d}"


def _this_machine() -> str:
    """Equal only where process ids mean the same: containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    boot = Path("/proc/sys/kernel/random/boot_id")
    if not (namespace.exists() and boot.exists()):
        return socket.gethostname()
    return f"{socket.gethostname()} {boot.read_text().strip()} {namespace.stat().st_ino}"
