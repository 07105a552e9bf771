"""A worker's end of its line to the roster."""

import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from distsess.control.roster import (
    Alarm,
    Arrival,
    Beat,
    Dismissal,
    Farewell,
    Report,
    Seating,
    Summons,
)
from distsess.engine.group import Group
from distsess.engine.transport import LostPeerError, naming_lost_peers, use_interface_of
from distsess.launch.meeting import Meeting
from distsess.launch.watchdog import Watchdog

_SECONDS_BETWEEN_BEATS = 1.0
LAST_ALARM = Alarm(sys.maxsize)
"""With a `Farewell`, it brings a worker back from wherever it waits."""


@dataclass(frozen=True)
class Site:
    """What its launcher has given a worker."""

    device: torch.device
    threads: int
    own_gpus: bool
    meeting: Meeting
    knows_local_rank: bool = False
    """torchrun has set it, and a script may have chosen its GPU by it."""


class RemoteSeat:
    """`hear` is called on the launcher's thread, and all else on the worker's."""

    site: Site

    def __init__(
        self, send: Callable[[Any], None], watchdog: Watchdog, timeout: float, is_late: bool
    ) -> None:
        self.first_rank, self.is_late = watchdog.rank, is_late
        self.seating: Seating | None = None
        self._send, self._watchdog, self._timeout = send, watchdog, timeout
        self._answers: queue.SimpleQueue[Seating | None] = queue.SimpleQueue()
        self._summons: Summons | None = None
        self._alarmed = 0
        self._group: Group | None = None
        """While it is in use."""
        self._is_connecting = False
        self._lock = threading.Lock()

    def hear(self, message: object) -> None:
        match message:
            case Seating():
                self._answers.put(message)
            case Farewell():
                self._answers.put(None)
            case Summons():
                self._summons = message
            case Alarm(generation):
                with self._lock:
                    self._alarmed = max(self._alarmed, generation)
                    if self._group and self._is_alarmed:
                        self._watchdog.hurry(self._is_connecting)
                        self._group.cut()
            case Dismissal():
                os._exit(1)  # unwinding could write to the run folder, or to MLflow

    def ask(self, report: Report) -> Seating | None:
        with self._lock:
            self._group = None
        with self._watchdog.resting():
            self._send(Arrival(socket.gethostname(), self.site.meeting.open_door(), report))
            seating = self._answers.get()
        if seating:
            self.seating, self._watchdog.rank = seating, seating.rank
        if seating and not self.site.knows_local_rank:
            here = [r for r, host in enumerate(seating.hosts) if host == socket.gethostname()]
            announce_local_rank(here.index(seating.rank), len(here))
        return seating

    def connect(self, seating: Seating, group: Group) -> None:
        self._watchdog.begin_stage(timeouts=2)  # a peer that starts over may be a stage behind
        group.leave()
        with self._lock:
            self._group, self._is_connecting = group, True
            self._refuse_if_alarmed()
        use_interface_of(self.site.meeting.address)
        wait = timedelta(seconds=self._timeout)
        with naming_lost_peers():
            store = self.site.meeting.store(seating, wait)
        group.join(store, seating.rank, seating.size, self.site.own_gpus, wait)
        with self._lock:
            self._is_connecting = False
            self._refuse_if_alarmed()
            self._watchdog.begin_stage()

    def summons(self) -> Summons | None:
        summons, seating = self._summons, self.seating
        return summons if summons and seating and summons.generation == seating.generation else None

    @contextmanager
    def beating(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            with suppress(OSError):  # the driver is gone
                while not done.wait(_SECONDS_BETWEEN_BEATS):
                    self._send(Beat())

        threading.Thread(target=beat, name="distsess-beat", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with self._lock:  # a late alarm must not end a process that has other work to do
                self._group = None

    @property
    def _is_alarmed(self) -> bool:
        return self.seating is not None and self.seating.generation <= self._alarmed

    def _refuse_if_alarmed(self) -> None:
        if self._is_alarmed:
            raise LostPeerError("a worker was lost while the group was forming")


def announce_local_rank(rank: int, size: int) -> None:
    """Among the workers of one machine. Libraries look for it where torchrun puts it."""
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
