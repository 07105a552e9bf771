"""Workers as plain processes on this machine, with no Ray and no restarts.

They start in a fraction of a second, which is what `verify` needs to run a task many times.
"""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from distsess.children import Child, GoneError, Parent, local_cores
from distsess.config.keys import ClusterConfig
from distsess.control.events import Event
from distsess.control.roster import Lost
from distsess.engine.devices import local_device, local_gpus
from distsess.engine.group import Group, LostPeerError, join_group, use_interface_of
from distsess.errors import RunError
from distsess.launch.interrupts import Interrupts
from distsess.launch.messages import Stopping, deliver
from distsess.launch.remote import RemoteHost, announce_local_rank, pack
from distsess.launch.watchdog import Pulse, Pulses
from distsess.redaction import redact
from distsess.worker.assembly import work
from distsess.worker.job import Job


class WorkerDiedError(RunError):
    pass


class Processes:
    def __init__(self) -> None:
        self.workers: list[Child] = []

    def check(self, job: Job) -> None:
        local_gpus(job.plan.config.cluster.device)

    def run(self, job: Job, show: Callable[[Event], None], interrupts: Interrupts) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP's advice is not for our users
        size, packed = job.plan.config.cluster.most, pack(job)
        timeout = job.plan.config.cluster.timeout.amount
        with tempfile.TemporaryDirectory(prefix="distsess-") as scratch:
            for rank in range(size):
                self.workers.append(worker := Child.preloaded(_main, "torch._dynamo"))
                worker.send((packed, rank, size, timeout, Path(scratch, "group")))
            pulses = Pulses(timeout)
            with interrupts.watching(pulses.latest, job.plan.config.cluster):
                self._listen(show, interrupts, pulses)

    def _listen(
        self, show: Callable[[Event], None], interrupts: Interrupts, pulses: Pulses
    ) -> None:
        listening = list(self.workers)
        told, why = False, ""
        while listening:
            if interrupts.reason and not told:
                told = True
                self.workers[0].send(interrupts.reason)
            for worker in interrupts.wait(listening):
                try:
                    message = worker.receive()
                except GoneError as gone:
                    listening.remove(worker)
                    if gone.status and gone.status < 0:
                        raise WorkerDiedError(f"a worker got signal {-gone.status}") from None
                    if gone.status and (stall := pulses.stall()):
                        raise WorkerDiedError(stall) from None
                else:
                    if isinstance(message, Pulse):
                        pulses.hear(message)
                    elif isinstance(message, Stopping):
                        interrupts.ask(message.reason)
                    elif isinstance(message, Lost):
                        why = why or message.why
                    elif deliver(message, show):
                        return
        raise WorkerDiedError(pulses.stall() or f"the workers lost each other{why and ': '}{why}")

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()


def local_threads(cluster: ClusterConfig) -> int:
    """For each of several workers on this machine."""
    return max(1, local_cores() // cluster.most) if cluster.threads == "auto" else cluster.threads


def _main(parent: Parent) -> None:
    packed, rank, size, timeout, meeting = parent.receive()
    announce_local_rank(rank, size)
    host = RemoteHost(parent.send, rank, timeout)
    threading.Thread(target=_obey, args=(parent, host), daemon=True).start()
    with suppress(Exception), host.reporting():  # it has told the driver what there is to tell
        job = host.take(packed)
        cluster = job.plan.config.cluster
        use_interface_of("127.0.0.1")
        store, own_gpus = dist.FileStore(str(meeting), size), local_gpus(cluster.device) >= size

        def join() -> Group:
            host.watchdog.begin_stage()
            group = join_group(store, rank, size, own_gpus, timeout)
            host.watchdog.begin_stage()
            return group

        try:
            work(job, host, rank, local_device(cluster.device, rank), local_threads(cluster), join)
        except LostPeerError as error:
            parent.send(Lost(redact(str(error)).partition("\n")[0]))
            raise


def _obey(parent: Parent, host: RemoteHost) -> None:
    reason = parent.receive()
    host.reason = host.reason or reason
