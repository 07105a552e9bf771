"""Workers as plain processes on this machine, with no Ray and no restarts.

They start in a fraction of a second, which is what `verify` needs to run a task many times.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist

from distsess.control.events import Event
from distsess.engine.devices import local_device, local_gpus
from distsess.engine.group import Group, join_group, use_interface_of
from distsess.errors import RunError
from distsess.launch.cores import local_threads
from distsess.launch.interrupts import Interrupts
from distsess.launch.messages import deliver
from distsess.launch.packing import pack, unpack
from distsess.launch.remote import RemoteHost
from distsess.launch.watchdog import Pulse, Pulses
from distsess.worker.assembly import work
from distsess.worker.job import Job


class WorkerDiedError(RunError):
    pass


class Processes:
    def __init__(self) -> None:
        self.workers: list[BaseProcess] = []

    def check(self, job: Job) -> None:
        local_gpus(job.plan.config.cluster.device)

    def run(self, job: Job, show: Callable[[Event], None], interrupts: Interrupts) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP's advice is not for our users
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        size, packed = job.plan.config.cluster.most, pack(job)
        timeout = job.plan.config.cluster.timeout.amount
        with tempfile.TemporaryDirectory(prefix="distsess-") as scratch:
            links: list[Any] = []
            for rank in range(size):
                ours, theirs = context.Pipe()
                meeting = Path(scratch, "group")
                arguments = (packed, rank, size, timeout, meeting, dict(os.environ), theirs)
                worker = context.Process(target=_main, args=arguments)
                worker.start()
                theirs.close()
                self.workers.append(worker)
                links.append(ours)
            pulses = Pulses(timeout)
            with interrupts.watching(pulses.latest, job.plan.config.cluster):
                self._listen(links, show, interrupts, pulses)

    def _listen(
        self,
        links: list[Any],
        show: Callable[[Event], None],
        interrupts: Interrupts,
        pulses: Pulses,
    ) -> None:
        listening = dict(zip(links, self.workers, strict=True))
        told = False
        while listening:
            if interrupts.reason and not told:
                told = True
                with suppress(OSError):
                    links[0].send(interrupts.reason)
            link: Any
            for link in wait(list(listening), timeout=0.05):
                try:
                    message = link.recv()
                except (EOFError, OSError):
                    worker = listening.pop(link)
                    worker.join()
                    if worker.exitcode and worker.exitcode < 0:
                        raise WorkerDiedError(f"a worker got signal {-worker.exitcode}") from None
                    if worker.exitcode and (stall := pulses.stall()):
                        raise WorkerDiedError(stall) from None
                else:
                    if isinstance(message, Pulse):
                        pulses.hear(message)
                    elif deliver(message, show):
                        return
        raise WorkerDiedError(pulses.stall() or "the workers lost each other")

    def close(self) -> None:
        while self.workers:
            worker = self.workers.pop()
            worker.kill()
            worker.join()


def _main(
    packed: bytes,
    rank: int,
    size: int,
    timeout: float,
    meeting: Path,
    environment: dict[str, str],
    link: Connection,
) -> None:
    os.environ.update(environment)
    for number in (signal.SIGINT, signal.SIGTERM):  # the driver decides when to stop
        signal.signal(number, signal.SIG_IGN)
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock:
            link.send(message)

    host = RemoteHost(send, rank, timeout)
    threading.Thread(target=_obey, args=(link, host), daemon=True).start()
    with suppress(Exception), host.reporting():  # it has told the driver what there is to tell
        job = unpack(packed)
        cluster = job.plan.config.cluster
        host.watchdog.begin_stage()
        use_interface_of("127.0.0.1")
        store, own_gpus = dist.FileStore(str(meeting), size), local_gpus(cluster.device) >= size

        def join() -> Group:
            host.watchdog.begin_stage()
            group = join_group(store, rank, size, own_gpus, timeout)
            host.watchdog.begin_stage()
            return group

        work(job, host, rank, local_device(cluster.device, rank), local_threads(cluster), join)


def _obey(link: Connection, host: RemoteHost) -> None:
    with suppress(EOFError, OSError):
        while True:
            host.reason = link.recv()
    os._exit(1)  # the driver is gone
