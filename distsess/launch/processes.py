"""Workers as plain processes on this machine, with no Ray.

They start in a fraction of a second, which is what `verify` needs to run a task many times.
"""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress

from distsess.children import Child, Parent, local_cores
from distsess.config.keys import ClusterConfig
from distsess.control.account import News
from distsess.control.roster import Roster
from distsess.engine.devices import local_device, local_gpus
from distsess.launch.desk import Desk
from distsess.launch.interrupts import Interrupts
from distsess.launch.meeting import FileMeeting
from distsess.launch.remote import RemoteHost, pack, serve
from distsess.launch.seat import Site, announce_local_rank
from distsess.launch.switchboard import Switchboard
from distsess.worker.job import Job


class Processes:
    """Unless it `replaces` workers, as Ray does, the first loss ends the attempt at once."""

    def __init__(self, replaces: bool = False) -> None:
        self.workers: list[Child] = []
        self._replaces = replaces

    def check(self, job: Job) -> None:
        local_gpus(job.plan.config.cluster.device)

    def run(self, job: Job, show: Callable[[News], None], interrupts: Interrupts) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # c10d's advice is not for our users
        cluster = job.plan.config.cluster
        desk = Desk(cluster, show, interrupts, bears_losses=self._replaces)
        self._board = Switchboard(Roster(cluster.most, cluster.max_restarts), desk, interrupts)
        with tempfile.TemporaryDirectory(prefix="distsess-", ignore_cleanup_errors=True) as scratch:
            self._orders = pack(job), cluster, scratch
            for place in range(cluster.most):
                self._start(place)
            with desk.watching():
                for place, gone in self._board.departures():
                    self._board.lose(place, f"a worker {gone.how}")
                    self.workers[place].close()
                    self._start(place)

    def _start(self, place: int) -> None:
        worker = Child.preloaded(_main, "torch._dynamo", "h5py")
        self.workers[place : place + 1] = [worker]
        worker.send((*self._orders, place, self._board.roster.is_under_way))
        self._board.connect(place, worker)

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
