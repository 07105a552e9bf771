"""One worker, in the caller's own process."""

import math
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from distsess.control.account import News
from distsess.control.events import Event
from distsess.control.roster import Report, Seating
from distsess.engine.devices import local_device, local_gpus
from distsess.engine.group import Group
from distsess.errors import RunError
from distsess.launch.interrupts import Interrupts
from distsess.launch.watchdog import STUCK, Pacer, Pulse
from distsess.store.folder import Folder
from distsess.store.lease import StopListener
from distsess.worker.assembly import work
from distsess.worker.job import Job


class InProcess:
    def check(self, job: Job) -> None:
        local_gpus(job.plan.config.cluster.device)

    def run(self, job: Job, show: Callable[[News], None], interrupts: Interrupts) -> None:
        cluster = job.plan.config.cluster
        threads = None if cluster.threads == "auto" else cluster.threads
        pacer = Pacer()
        listener = StopListener(Folder(job.plan.config.run_dir), job.session, interrupts.ask)
        host = _LocalHost(show, interrupts, pacer, listener)

        def pulse() -> Pulse:
            return pacer.pulse(STUCK * cluster.timeout.amount if interrupts.reason else math.inf)

        with interrupts.watching(pulse, cluster), closing(listener):
            work(lambda: job, host, _OnlySeat(), local_device(cluster.device), threads)

    def close(self) -> None:
        pass


@dataclass
class _LocalHost:
    _show: Callable[[Event], None]
    _interrupts: Interrupts
    _pacer: Pacer
    _listener: StopListener

    def show(self, event: Event) -> None:
        self._show(event)

    def interruption(self) -> str | None:
        self._listener.start()
        return self._interrupts.reason

    def wants_commit(self) -> bool:
        return False

    def summons(self) -> None:
        return None

    def still_alive(self) -> None:
        self._pacer.begin()


class _OnlySeat:
    first_rank, is_late = 0, False

    def ask(self, report: Report) -> Seating:
        if report.trouble:  # from a collective of the task's own
            raise RunError(report.trouble)
        return Seating(1, 0, (socket.gethostname(),), door="")

    def connect(self, seating: Seating, group: Group) -> None:
        pass
