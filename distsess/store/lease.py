"""One writer for each run folder.

Whoever wants to write claims the next attempt number with an exclusive create, so of two that
start together one wins. It checks that its number is still the highest before it changes anything,
which fences a writer that was wrongly thought dead. No decision here reads a wall clock.
"""

import json
import logging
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
from pydantic import FiniteFloat, NonNegativeInt

from distsess.errors import InputError, RunError
from distsess.store.decoding import decoded
from distsess.store.folder import Folder, StorageError
from distsess.store.manifest import list_commits

BEAT_SECONDS = 10.0
POLL_SECONDS = 2.0
"""How often S3 is asked for a request to stop. With the beats, 0.85 requests a second."""
_DISK_POLL_SECONDS = 0.25
_BEATS_BETWEEN_LOOKS = 2
SILENCE_SECONDS = 25.0
"""A holder on another machine counts as dead once its heartbeat has stood still this long."""
_SECONDS_TO_FILL_A_CLAIM = 1.0
_STOP_REASON = "distsess stop"
_LEASE, _STOP = "lease.json", "stop"
_held_here: set[str] = set()  # a release cannot always be written down


class TakenError(InputError):
    """Another command has the run folder, or has just had it."""


class FencedError(RunError):
    """Another process has taken the run over."""


@dataclass(frozen=True)
class Holder:
    """One `train`. Its claims say who it is, and `lease.json` how it fares."""

    session: str
    machine: str
    pid: NonNegativeInt
    birth: str | None = None
    """Tells its process from a later one with the same id."""
    place: str | None = None
    """The folder that it holds, which a copy is not."""
    beat: FiniteFloat = 0
    waiting: bool = False
    """For workers."""
    released: bool = False
    failure: str | None = None
    generation: int = 0
    """In a claim: of the group whose rank 0 has made it."""
    asked_to_stop: bool = False
    """On release: whether `distsess stop` had asked, as against a signal."""

    def is_alive(self, folder: Folder) -> bool | None:
        """None if only its heartbeat can tell."""
        if self.released:
            return False
        if self.machine != _this_machine():
            return None
        if self.birth is None:  # format 1
            return None if _birth_of(self.pid) else False
        ours = self.pid == os.getpid()
        if _birth_of(self.pid) != self.birth or (ours and self.session not in _held_here):
            return False
        return self.place == folder.place or None

    def seems_alive(self, folder: Folder) -> bool:
        """Without waiting, and so only for people: it may go by the age of the last beat."""
        if (alive := self.is_alive(folder)) is not None:
            return alive
        ages = (folder.age(name) for name in (_LEASE, _claim_name(_newest_claim(folder))))
        return any(age is not None and age < 2 * SILENCE_SECONDS for age in ages)


def read_holder(folder: Folder) -> Holder | None:
    return _holder_under(folder, _newest_claim(folder))


def refuse_if_held(folder: Folder) -> int:
    """Returns the attempt number that is free to claim."""
    committed = _newest_committed(folder)  # first, or a rival's commit would lift us above it
    newest = _newest_claim(folder)
    holder = _holder_under(folder, newest)
    alive = holder and holder.is_alive(folder)
    if holder and alive is None:
        logging.getLogger("distsess").info(
            "Waiting up to %.0f s to see whether %s still trains this run",
            SILENCE_SECONDS,
            _describe(holder),
        )
        deadline = time.monotonic() + SILENCE_SECONDS
        while (latest := _holder_under(folder, newest)) == holder and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        alive = latest and latest != holder and not latest.released
    if holder and alive:
        raise TakenError(
            f"run_dir: {folder.display()} is being trained by {_describe(holder)}. "
            "Use `distsess stop`, or another run_dir."
        )
    return 1 + max(newest, committed)


def ask_to_stop(folder: Folder, holder: Holder) -> None:
    """The request names its session, so one that is left over cannot stop a later `train`."""
    folder.write(_STOP, holder.session.encode())


class StopListener:
    """For the rank that leads. From `start` to `close`, a thread looks for a request to stop."""

    def __init__(self, folder: Folder, session: str, on_stop: Callable[[str], None]) -> None:
        self._folder, self._session, self._on_stop = folder, session, on_stop
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="distsess-stop", daemon=True)

    def start(self) -> None:
        """Does nothing after the first time."""
        if not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _listen(self) -> None:
        while not self._closed.wait(_poll_seconds(self._folder)):
            if _is_asked_to_stop(self._folder, self._session):
                self._on_stop(_STOP_REASON)
                return


def _is_asked_to_stop(folder: Folder, session: str) -> bool:
    with suppress(StorageError):  # commits report an outage
        return folder.holds(_STOP) and folder.read(_STOP) == session.encode()
    return False


def _poll_seconds(folder: Folder) -> float:
    return POLL_SECONDS if folder.remote else min(POLL_SECONDS, _DISK_POLL_SECONDS)


@dataclass(frozen=True)
class Attempt:
    folder: Folder
    number: int

    @staticmethod
    def claim(folder: Folder, number: int, holder: Holder) -> "Attempt | None":
        claim = json.dumps(asdict(holder) | {"claim": uuid.uuid4().hex}).encode()
        return Attempt(folder, number) if folder.create(_claim_name(number), claim) else None

    @staticmethod
    def within(folder: Folder, session: str, generation: int = 0) -> "Attempt":
        """The next one of a `train` that holds the lease, for the rank 0 of this generation.

        One that was dropped before it could claim must not wake and fence its own successor.
        """
        newest = _newest_claim(folder)
        while True:
            holder = _last_claimant(folder, newest)
            if not holder or holder.session != session or holder.generation > generation:
                raise _fenced(folder)
            newest += 1
            if attempt := Attempt.claim(folder, newest, replace(holder, generation=generation)):
                return attempt

    def check(self) -> None:
        if _newest_claim(self.folder) != self.number:
            raise _fenced(self.folder)

    def has_heir(self, session: str) -> bool:
        """Whether another rank 0 of the same `train` has taken over."""
        newest = _newest_claim(self.folder)
        holder = _last_claimant(self.folder, newest) if newest > self.number else None
        return holder is not None and holder.session == session


class Lease:
    """Held from construction until `release`. `on_stop` is called when `distsess stop` asks.

    While there are workers, their `StopListener` has that duty, and the lease looks only now and
    then, in case they are too stuck to. So the two together stay under a request a second.
    """

    def __init__(self, folder: Folder, on_stop: Callable[[str], None]) -> None:
        self._folder, self._on_stop = folder.hasty, on_stop
        self.session, pid = uuid.uuid4().hex, os.getpid()
        self._holder = Holder(
            self.session, _this_machine(), pid, _birth_of(pid), folder.place, waiting=True
        )
        _held_here.add(self.session)
        try:
            while not (attempt := Attempt.claim(folder, refuse_if_held(folder), self._holder)):
                pass  # another was quicker, and is judged in its turn
        except BaseException:
            _held_here.discard(self.session)
            raise
        self.attempt, self._waiting = attempt, True
        self._last_claim = attempt.number, True
        """The newest that was seen, and whether it is this session's."""
        self._released, self._wake = False, threading.Event()
        self._heart = threading.Thread(target=self._beat, name="distsess-lease", daemon=True)
        self._heart.start()

    def set_waiting(self, waiting: bool) -> None:
        """Whether the run is without workers."""
        self._waiting = waiting
        self._wake.set()

    def is_held(self) -> bool:
        """On S3, as of the last beat, which costs no request."""
        return self._last_claim[1] if self._folder.remote else self._is_mine()

    def release(self, failure: str | None = None) -> None:
        _held_here.discard(self.session)
        self._released = True
        self._wake.set()
        self._heart.join(POLL_SECONDS)
        with suppress(StorageError):  # an unreleased lease only costs the next start a wait
            if self._is_mine():
                if failure and not self._folder.remote:
                    self._folder.delete(_LEASE)  # on a full disk, this is the room for the next
                asked = _is_asked_to_stop(self._folder, self.session)
                self._write(
                    replace(self._holder, released=True, failure=failure, asked_to_stop=asked)
                )
                self._folder.delete(_STOP)

    def _beat(self) -> None:
        last_beat = last_look = time.monotonic()
        while True:
            self._wake.wait(_poll_seconds(self._folder) if self._waiting else POLL_SECONDS)
            self._wake.clear()
            if self._released:
                return
            holder, now = replace(self._holder, waiting=self._waiting), time.monotonic()
            with suppress(StorageError):  # commits report an outage; the heart just tries again
                due = holder != self._holder or now - last_beat >= BEAT_SECONDS
                if due and self._is_mine() and not self._released:
                    self._write(holder)
                    last_beat = now
            if holder.waiting or now - last_look >= _BEATS_BETWEEN_LOOKS * BEAT_SECONDS:
                last_look = now
                if _is_asked_to_stop(self._folder, self.session):
                    self._on_stop(_STOP_REASON)

    def _is_mine(self) -> bool:
        newest = _newest_claim(self._folder)
        if self._folder.remote and self._last_claim == (newest, True):  # a claim never changes
            return True
        claimant = _decode(self._folder.read(_claim_name(newest)))
        is_mine = claimant is not None and claimant.session == self.session
        self._last_claim = newest, is_mine
        return is_mine

    def _write(self, holder: Holder) -> None:
        holder = replace(holder, beat=holder.beat + 1)
        self._folder.write(_LEASE, json.dumps(asdict(holder)).encode())
        self._holder = holder


def prove_access(folder: Folder, session: str, rank: int) -> None:
    """Raises unless this process sees the folder that `session` holds, and can write there."""
    problem = "it does not see the files that the driver wrote there"
    try:
        holder = read_holder(folder)
        if holder and holder.session == session:
            folder.write(probe := f"probe-{session}-{rank}", b"")
            folder.delete(probe)
            return
        if holder and not holder.released:
            raise _fenced(folder)
    except StorageError as error:
        problem = str(error)
    raise InputError(
        f"run_dir: the worker on {socket.gethostname()} cannot use {folder.display()}: {problem}. "
        "Use storage that every node shares, such as NFS or an s3:// URI."
    )


def _holder_under(folder: Folder, number: int) -> Holder | None:
    """Who made this claim, with its latest news. Format 1 has only the news."""
    claimant, news = _decode(_filled_claim(folder, number)), _decode(folder.read(_LEASE))
    return claimant if claimant and not (news and news.session == claimant.session) else news


def _last_claimant(folder: Folder, newest: int) -> Holder | None:
    """It looks past a claim that stays empty, as one does whose maker is killed at that moment."""
    claims = (_filled_claim(folder, number) for number in range(newest, 0, -1))
    return _decode(next((claim for claim in claims if claim != b""), None))


def _filled_claim(folder: Folder, number: int) -> bytes | None:
    deadline = time.monotonic() + _SECONDS_TO_FILL_A_CLAIM
    while (claim := folder.read(_claim_name(number))) == b"" and time.monotonic() < deadline:
        time.sleep(0.01)  # on a disk, a file is created first and then filled
    return claim


def _decode(data: bytes | None) -> Holder | None:
    """A damaged one holds nothing."""
    return decoded(Holder, data)


def _claim_name(number: int) -> str:
    return f"attempts/{number:08d}"


def _newest_claim(folder: Folder) -> int:
    numbers = (name.removeprefix("attempts/") for name in folder.names("attempts"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _newest_committed(folder: Folder) -> int:
    """Higher than any claim in a folder that was copied without its attempts."""
    return max((stamp.attempt for stamp in list_commits(folder)), default=0)


def _fenced(folder: Folder) -> FencedError:
    return FencedError(
        f"another process has taken over {folder.display()}, so this one writes no more"
    )


def _describe(holder: Holder) -> str:
    return f"process {holder.pid} on {holder.machine.partition(' ')[0]}"


def _birth_of(pid: int) -> str | None:
    """None unless the process lives."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if psutil.LINUX:  # ticks since boot, to which psutil would add a time that the clock moves
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return str(process.create_time())
    return None


def _this_machine() -> str:
    """Equal only where process ids mean the same: containers may share a host name."""
    marks = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these two, and a sandbox may hide either
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with suppress(OSError):
        marks.append(str(Path("/proc/self/ns/pid").stat().st_ino))
    return " ".join(marks)
