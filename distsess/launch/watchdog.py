"""Notices that a worker makes no progress, says where, and ends it after `cluster.timeout`."""

import faulthandler
import gc
import logging
import math
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import walk_stack
from types import FrameType

from distsess.control.roster import Lost
from distsess.control.stragglers import PULSE_SECONDS, Effort
from distsess.feed.effort import METER
from distsess.launch.messages import Notice
from distsess.store import SAVING

MARGIN = 1.2
"""A rank is ended this much later than the collectives that wait for it time out."""
STUCK = 0.7
"""The share of the timeout after which a rank is asked where it is."""
_BETWEEN_SAVES = 1.0
"""Seconds after a write that still count as saving, since the next may be about to begin."""
_SECONDS_TO_COME_BACK, _SECONDS_TO_CONNECT = 20.0, 5.0
_WAITING = "waiting for the other workers"


@dataclass(frozen=True)
class Pulse:
    """How one rank is getting on, for the driver. The roster hears only its `Beat`."""

    rank: int = 0
    idle: float = 0.0
    """Seconds since it began its current command or stage of start-up."""
    longest: float = 0.0
    """The longest command that it has finished."""
    saving: bool = False
    doing: str = "busy"
    effort: Effort | None = None


class Pacer:
    """Times the commands of the thread that makes it. Other threads may take its pulse."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._since, self._longest, self._in_command = time.monotonic(), 0.0, False
        self._saving_until = 0.0

    def begin(self, command: bool = True) -> None:
        now = time.monotonic()
        if self._in_command:
            self._longest = max(self._longest, now - self._since)
        self._since, self._in_command = now, command

    def pulse(self, stuck_after: float = math.inf) -> Pulse:
        """Says what the thread is doing only once it has been at it for `stuck_after` seconds."""
        now = time.monotonic()
        if SAVING.is_set():
            self._saving_until = now + _BETWEEN_SAVES
        saving = now < self._saving_until
        pulse = Pulse(0, now - self._since, self._longest, saving, effort=METER.last)
        return replace(pulse, doing=_doing(self._thread)) if pulse.idle > stuck_after else pulse


_collector = threading.Lock()
# A child that was forked meanwhile would never collect garbage.
os.register_at_fork(
    before=_collector.acquire, after_in_parent=_collector.release, after_in_child=_collector.release
)


def _doing(thread: int) -> str:
    """Never for a healthy thread: CPython 3.11 can crash or deadlock over another's stack.

    It does so when it collects garbage meanwhile, so that is held off too.
    """
    with _collector:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            top = sys._current_frames().get(thread)
            return _describe([frame for frame, _ in walk_stack(top)] if top else [])
        finally:
            if was_enabled:
                gc.enable()


class Watchdog:
    """For a worker in a process of its own. One that `is_late` has no rank yet, and no pulse."""

    def __init__(self, rank: int, timeout: float, is_late: bool = False) -> None:
        self.rank, self._timeout = rank, timeout
        self._pacer, self._is_newcomer = Pacer(), is_late
        self._is_resting = self._has_warned = False

    def begin_stage(self, timeouts: int = 1) -> None:
        """Each stage of start-up has the whole timeout to itself."""
        self._pacer.begin(command=False)
        end_process_after(self._timeout * timeouts)

    def begin_command(self) -> None:
        self._pacer.begin()
        end_process_after(self._timeout)

    def hurry(self, is_connecting: bool) -> None:
        """Its group has broken up, and the others cannot go on until it comes back or ends.

        Nothing can interrupt gloo as it connects, and it would wait for the lost one.
        """
        pulse = self._pacer.pulse()
        if is_connecting:
            end_process_after(_SECONDS_TO_CONNECT / MARGIN)
        elif not pulse.saving:
            grace = max(_SECONDS_TO_COME_BACK, 3 * pulse.longest) / MARGIN
            end_process_after(max(0.01, min(grace, self._timeout - pulse.idle / MARGIN)))

    @contextmanager
    def resting(self) -> Iterator[None]:
        """A replacement may rightly take days."""
        faulthandler.cancel_dump_traceback_later()
        self._pacer.begin(command=False)
        self._is_resting = True
        yield
        self.begin_stage()
        self._is_resting = self._is_newcomer = False

    @contextmanager
    def watching(self, send: Callable[[Pulse | Notice], None]) -> Iterator[None]:
        done = threading.Event()

        def pulse() -> None:
            if self._is_resting:
                self._pacer.begin(command=False)
            if not self._is_newcomer:
                send(replace(self._pacer.pulse(STUCK * self._timeout), rank=self.rank))
            elif not self._has_warned and self._pacer.pulse().idle > self._timeout:
                self._has_warned = True
                text = f"A replacement has outlasted cluster.timeout, {self._timeout:g} seconds"
                send(Notice(logging.WARNING, f"{text}: it is {self._pacer.pulse(0).doing}"))

        def report() -> None:
            # Only rank 0's pulse says whether a stop is getting anywhere, so only it need be fresh.
            tenth, last = self._timeout / 10, time.monotonic()
            with suppress(OSError):  # the driver is gone
                while not done.wait(min(tenth, 0.5)):
                    if self.rank == 0 or time.monotonic() - last >= min(tenth, PULSE_SECONDS):
                        last = time.monotonic()
                        pulse()

        self.begin_stage()
        pulse()
        threading.Thread(target=report, name="distsess-pulse", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            faulthandler.cancel_dump_traceback_later()


def end_process_after(timeout: float) -> None:
    """Replaces any earlier deadline. It holds even while native code keeps Python's lock."""
    faulthandler.dump_traceback_later(timeout * MARGIN, exit=True, file=2)


class Pulses:
    """The driver's view of the workers: the last that it heard from each."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._heard: dict[int, tuple[float, Pulse]] = {}

    def hear(self, pulse: Pulse) -> None:
        self._heard[pulse.rank] = time.monotonic(), pulse

    def forget(self, from_rank: int = 0) -> None:
        self._heard = {rank: last for rank, last in self._heard.items() if rank < from_rank}

    def latest(self, rank: int = 0) -> Pulse:
        """A rank that has fallen silent is taken to have got no further."""
        when, pulse = self._heard.get(rank, (time.monotonic(), Pulse(rank)))
        silence = time.monotonic() - when
        if silence > max(self._timeout / 2, pulse.idle):
            pulse = replace(pulse, doing="silent, in native code or cut off")
        return replace(pulse, idle=pulse.idle + silence)

    def explain(self, loss: Lost) -> Lost:
        """With what the ranks were doing, if they took too long. Ranks are about to change."""
        stall = self.stall()
        self.forget()
        return replace(loss, why=stall, cause="worker hung") if stall else loss

    def is_culprit(self, rank: int) -> bool:
        """Whether it has outlasted the timeout, and not by waiting for another."""
        pulse = self.latest(rank)
        return pulse.idle > self._timeout and pulse.doing != _WAITING

    def stall(self) -> str | None:
        """Why workers were lost, if it was for taking too long."""
        pulses = map(self.latest, sorted(self._heard))
        stalled = [pulse for pulse in pulses if pulse.idle > self._timeout]
        if not stalled:
            return None
        culprits = [pulse for pulse in stalled if self.is_culprit(pulse.rank)] or stalled
        ranks = {pulse.doing: pulse.rank for pulse in reversed(culprits)}  # one for each place
        places = sorted((rank, doing) for doing, rank in ranks.items())[:3]
        return (
            f"no progress within cluster.timeout, {self._timeout:g} seconds: "
            + ", and ".join(f"rank {rank} was {doing}" for rank, doing in places)
            + "; raise it if that can rightly take longer"
        )


def _describe(stack: list[FrameType]) -> str:
    """`stack` begins with the innermost call."""
    for frame in stack:
        if _is_in(frame, "distsess.store"):
            return "waiting for the run folder's storage, in a long transfer or an outage"
        if _is_in(frame, "distsess.feed.loader_pool"):
            return "waiting for a loader process"
        if _is_in(frame, "torch.distributed", "distsess.engine.group", "distsess.engine.transport"):
            return _WAITING
        if _is_in(frame, "distsess") or not _is_library(frame):
            code = frame.f_code
            return f"in {code.co_name} ({Path(code.co_filename).name}:{frame.f_lineno})"
    return "starting"


def _is_in(frame: FrameType, *packages: str) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)


_LIBRARIES = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


def _is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)
