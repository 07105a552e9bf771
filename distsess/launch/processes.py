"""Workers as plain processes on this machine, with no Ray.

They start in a fraction of a second, which is what `verify` needs to run a task many times.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from distsess.children import Child, GoneError, Parent, local_cores
from distsess.config.keys import ClusterConfig
from distsess.control.events import Started
from distsess.control.roster import Arrival, Beat, Dismissal, Farewell, Lost, OutOfRestarts, Roster
from distsess.engine.devices import local_device, local_gpus
from distsess.errors import RunError
from distsess.launch.interrupts import Interrupts
from distsess.launch.meeting import FileMeeting
from distsess.launch.messages import Interrupt, Stopping, deliver
from distsess.launch.remote import RemoteHost, pack, serve
from distsess.launch.seat import Site, announce_local_rank
from distsess.launch.watchdog import Pulse, Pulses
from distsess.worker.job import Job

_SECONDS_BETWEEN_TICKS = 0.5


class WorkerDiedError(RunError):
    pass


class Processes:
    """Unless it `replaces` workers, as Ray does, the first loss ends the attempt."""

    def __init__(self, replaces: bool = False) -> None:
        self.workers: list[Child] = []
        self._replaces, self._serials = replaces, count()
        self._names: list[str] = []
        self._told: Interrupt | None = None

    def check(self, job: Job) -> None:
        local_gpus(job.plan.config.cluster.device)

    def run(self, job: Job, show: Callable[[Any], None], interrupts: Interrupts) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP's advice is not for our users
        cluster = job.plan.config.cluster
        self._roster = Roster(cluster.most, cluster.max_restarts if self._replaces else 0)
        self._pulses = Pulses(cluster.timeout.amount)
        with tempfile.TemporaryDirectory(prefix="distsess-", ignore_cleanup_errors=True) as scratch:
            self._orders = pack(job), cluster, scratch
            for place in range(cluster.most):
                self._start(place)
            with interrupts.watching(self._pulses.latest, cluster):
                while not self._listen(show, interrupts):
                    self._roster.tick(time.monotonic())
                    self._deliver_mail(show)

    def _start(self, place: int) -> None:
        worker = Child.preloaded(_main, "torch._dynamo")
        self.workers[place : place + 1] = [worker]
        self._names[place : place + 1] = [f"{place:06d}-{next(self._serials)}"]
        worker.send((*self._orders, place, self._roster.is_under_way))
        if self._told:
            worker.send(self._told)

    def _listen(self, show: Callable[[Any], None], interrupts: Interrupts) -> bool:
        """Returns whether the run has ended."""
        if interrupts.reason and not self._told:
            self._told = Interrupt(interrupts.reason)
            for worker in self.workers:
                worker.send(self._told)
        for worker in interrupts.wait(self.workers, _SECONDS_BETWEEN_TICKS):
            place = self.workers.index(worker)
            try:
                message = worker.receive()
            except GoneError as gone:
                how = f"got signal {-gone.status}" if gone.status and gone.status < 0 else "ended"
                self._roster.lose(self._names[place], f"a worker {how}", time.monotonic())
                self._deliver_mail(show)
                worker.close()
                self._start(place)
                continue
            if isinstance(message, Started):
                self._pulses.forget(from_rank=message.workers)
            if isinstance(message, Arrival | Beat | Farewell):
                self._roster.hear(self._names[place], message, time.monotonic())
            elif isinstance(message, Pulse):
                self._pulses.hear(message)
            elif isinstance(message, Stopping):
                interrupts.ask(message.reason)
            elif deliver(message, show):
                return True
        return False

    def _deliver_mail(self, show: Callable[[Any], None]) -> None:
        for name, message in self._roster.mail():
            if name in self._names:
                worker = self.workers[self._names.index(name)]
                worker.kill() if isinstance(message, Dismissal) else worker.send(message)
            elif isinstance(message, Lost):
                self._last_loss = message = self._pulses.explain(message)
                if self._replaces:
                    deliver(message, show)
            elif isinstance(message, OutOfRestarts):
                why, is_mutual = self._last_loss.why, self._last_loss.cause == "connection lost"
                raise WorkerDiedError(f"the workers lost each other: {why}" if is_mutual else why)
            elif name is None:
                deliver(message, show)

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()


def local_threads(cluster: ClusterConfig) -> int:
    """For each of several workers on this machine."""
    return max(1, local_cores() // cluster.most) if cluster.threads == "auto" else cluster.threads


def _main(parent: Parent) -> None:
    packed, cluster, scratch, place, is_late = parent.receive()
    announce_local_rank(place, cluster.most)
    host = RemoteHost(parent.send, place, cluster.timeout.amount, is_late)
    threading.Thread(target=_obey, args=(parent, host), daemon=True).start()

    def site() -> Site:
        device, own_gpus = cluster.device, local_gpus(cluster.device) >= cluster.most
        threads = local_threads(cluster)
        return Site(local_device(device, place), threads, own_gpus, FileMeeting(scratch))

    with suppress(Exception):  # it has told the driver what there is to tell
        serve(packed, host, site)
    parent.await_end()  # or its end might be heard of before rank 0's last words


def _obey(parent: Parent, host: RemoteHost) -> None:
    while True:
        host.hear(parent.receive())
