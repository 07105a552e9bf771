"""Workers on Ray Train, driven from a child process.

Ray takes over signal handlers, environment and standard error, and an embedded one dies with
its process group. In a child with a session of its own, none of that touches the caller, who
can always end it.
"""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

import distsess
from distsess.children import Child, GoneError, local_cores
from distsess.config.keys import ClusterConfig
from distsess.control.account import News
from distsess.engine.devices import local_gpus
from distsess.errors import InputError, RunError
from distsess.formats.parallel import Spread
from distsess.launch.desk import Desk, deliver
from distsess.launch.interrupts import Interrupts
from distsess.launch.processes import local_threads
from distsess.launch.ray.relay import Failed, RayRequest, threads_of
from distsess.launch.remote import pack
from distsess.launch.watchdog import MARGIN
from distsess.worker.job import Job

logger = logging.getLogger("distsess")
CONNECT_SECONDS = 30
EMBEDDED_START_SECONDS = 150
"""What Ray's own processes may take to start on a busy machine, whatever the timeout."""
_DRIVER = "distsess.launch.ray.driver:main"
_SECONDS_BETWEEN_REMINDERS = 45
_SECONDS_BETWEEN_LOOKS_AT_THE_CLOCK = 1.0
_LEAST_BYTES_A_WORKER = 100_000_000  # importing torch alone takes more


class RayLauncher:
    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._child: Child | None = None
        self._grace = 0.0

    def check(self, job: Job) -> None:
        cluster = job.plan.config.cluster
        pack(job)
        if not cluster.address:
            gpus = local_gpus(cluster.device)
            if cluster.most > (fit := psutil.virtual_memory().total // _LEAST_BYTES_A_WORKER):
                raise InputError(
                    f"cluster.workers: this machine's memory cannot hold more than {fit}, "
                    f"whatever the model (got {cluster.most:,})"
                )
            if cluster.most > (room := gpus or local_cores()):
                kind = "GPUs" if gpus else "cores"
                logger.warning("%d workers will share %d %s.", cluster.most, room, kind)
            return
        self._join(cluster)

    def run_calls(self, cluster: ClusterConfig, calls: Sequence[Callable[[], Any]]) -> Spread:
        failed = []
        with closing(self):
            packed = pack(calls)
            child = self._join(cluster, trains=False)
            logger.info("Reading %d shards on %s", len(calls), cluster.address)
            child.send((packed, len(calls)))
            while True:
                try:
                    message = self._receive(child, _SECONDS_BETWEEN_LOOKS_AT_THE_CLOCK)
                except TimeoutError:
                    message = None
                if isinstance(message, Failed):
                    logger.info("Reading the rest on this machine. A node said: %s", message.why)
                    failed.append(message.index)
                elif message is None or isinstance(message, tuple):
                    yield message
                elif deliver(message):
                    return failed

    def _join(self, cluster: ClusterConfig, trains: bool = True) -> Child:
        child = self._start(cluster, trains)
        try:
            deliver(self._receive(child, CONNECT_SECONDS))
        except TimeoutError:
            raise InputError(
                f"cluster.address: no Ray cluster answers at {cluster.address}"
            ) from None
        return child

    def run(self, job: Job, show: Callable[[News], None], interrupts: Interrupts) -> None:
        cluster = job.plan.config.cluster
        count = cluster.most if cluster.fewest == cluster.most else "elastic"
        logger.info("Starting %s workers on %s", count, cluster.address or "this machine")
        child = self._child or self._start(cluster)
        child.send(pack(job))
        desk = Desk(cluster, show, interrupts)
        with desk.watching():
            self._listen(child, cluster, desk, interrupts)

    def _listen(
        self, child: Child, cluster: ClusterConfig, desk: Desk, interrupts: Interrupts
    ) -> None:
        told = False
        waiting_since = heard = time.monotonic()
        while desk.has_workers or not interrupts.reason:  # with none there is nothing to save
            if interrupts.reason and not told:
                told = True
                child.send(interrupts.reason)
            if desk.has_workers:
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > _SECONDS_BETWEEN_REMINDERS:
                logger.info("Still waiting for workers. --verbose shows Ray's log.")
                waiting_since = time.monotonic()
            silence = time.monotonic() - heard  # taken first, so that a frozen job is not charged
            if not interrupts.wait([child], _SECONDS_BETWEEN_LOOKS_AT_THE_CLOCK):
                _refuse_long_silence(cluster, silence)
                continue
            message, heard = self._receive(child), time.monotonic()
            if desk.hear(message):
                # A shared cluster should see the job end in good order.
                self._grace = 3.0 if cluster.address else 0.0
                return

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close(self._grace)

    def _start(self, cluster: ClusterConfig, trains: bool = True) -> Child:
        # Ray keeps Unix sockets under this folder, and their paths may be only about 100 bytes.
        short = len(tempfile.gettempdir()) < 20
        self._scratch = Path(tempfile.mkdtemp(prefix="ds-", dir=None if short else "/tmp"))
        paths = [str(Path(distsess.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        with (self._scratch / "driver.log").open("wb") as log:
            output = 2 if self._verbose else log
            self._child = child = Child.spawn(_DRIVER, environment, output, self._scratch)
        child.send(
            RayRequest(
                address=cluster.address,
                fewest=cluster.fewest,
                most=cluster.most,
                threads=threads_of(cluster) if cluster.address else local_threads(cluster),
                device=cluster.device,
                local_gpus=0 if cluster.address else local_gpus(cluster.device),
                max_restarts=cluster.max_restarts,
                timeout=cluster.timeout.amount,
                scratch=str(self._scratch),
                verbose=self._verbose,
                trains=trains,
            )
        )
        return child

    def _receive(self, child: Child, seconds: float | None = None) -> Any:
        try:
            return child.receive(seconds)
        except GoneError:
            log = self._scratch / "driver.log"
            tail = log.read_text(errors="replace").splitlines()[-15:] if log.exists() else []
            raise RunError("\n".join(["Ray ended without warning.", *tail])) from None


def _refuse_long_silence(cluster: ClusterConfig, seconds: float) -> None:
    """A shared cluster may rightly take days to find room. Our own has nothing to wait for."""
    if not cluster.address and seconds > cluster.timeout.amount * MARGIN + EMBEDDED_START_SECONDS:
        raise RunError(
            f"Ray on this machine gave no sign of a worker for {seconds:.0f} seconds, well past "
            "cluster.timeout. --verbose shows its log, and cluster.workers=1 trains without it."
        )
