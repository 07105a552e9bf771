"""Workers on Ray Train, driven from a child process.

Ray takes over signal handlers, environment and standard error, and an embedded one dies with
its process group. In a child with a session of its own, none of that touches the caller, who
can always end it.
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

import distsess
from distsess.config.keys import ClusterConfig
from distsess.control.events import Event, Started
from distsess.engine.devices import local_gpus
from distsess.errors import InputError, RunError
from distsess.launch.cores import local_cores, local_threads
from distsess.launch.interrupts import Interrupts
from distsess.launch.messages import Lost, OutOfRestarts, deliver
from distsess.launch.packing import pack
from distsess.launch.ray.request import RayRequest
from distsess.launch.reaping import kill_descendants
from distsess.launch.watchdog import MARGIN, Pulse, Pulses
from distsess.worker.job import Job

logger = logging.getLogger("distsess")
CONNECT_SECONDS = 30
EMBEDDED_START_SECONDS = 150
"""What Ray's own processes may take to start on a busy machine, whatever the timeout."""
_SECONDS_BETWEEN_REMINDERS = 45
_LEAST_BYTES_A_WORKER = 100_000_000  # importing torch alone takes more


class RayLauncher:
    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._child: subprocess.Popen[bytes] | None = None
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
        self._start(cluster)
        if not self._link.poll(CONNECT_SECONDS):
            raise InputError(f"cluster.address: no Ray cluster answers at {cluster.address}")
        deliver(self._receive(), show=lambda ready: None)

    def run(self, job: Job, show: Callable[[Event], None], interrupts: Interrupts) -> None:
        cluster = job.plan.config.cluster
        count = cluster.most if cluster.fewest == cluster.most else "elastic"
        logger.info("Starting %s workers on %s", count, cluster.address or "this machine")
        if self._child is None:
            self._start(cluster)
        self._link.send(pack(job))
        pulses = Pulses(cluster.timeout.amount)
        with interrupts.watching(pulses.latest, cluster):
            self._listen(cluster, show, interrupts, pulses)

    def _listen(
        self,
        cluster: ClusterConfig,
        show: Callable[[Event], None],
        interrupts: Interrupts,
        pulses: Pulses,
    ) -> None:
        training = told = False
        last_loss = None
        waiting_since = heard = time.monotonic()
        while training or not interrupts.reason:  # with no workers there is nothing to save
            if interrupts.reason and not told:
                told = True
                self._link.send(interrupts.reason)
            if training:
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > _SECONDS_BETWEEN_REMINDERS:
                logger.info("Still waiting for workers. --verbose shows Ray's log.")
                waiting_since = time.monotonic()
            silence = time.monotonic() - heard
            if not self._link.poll(0.05):
                _refuse_long_silence(cluster, silence)
                continue
            message, heard = self._receive(), time.monotonic()
            match message:
                case None:
                    continue
                case Pulse():
                    pulses.hear(message)
                    continue
                case Started():
                    training = True
                    pulses.forget(from_rank=message.workers)
                case Lost(why):
                    training, last_loss = False, pulses.stall() or why
                    message = Lost(last_loss)
                    pulses.forget()
                case OutOfRestarts(why):
                    raise RunError(
                        f"workers were lost more than cluster.max_restarts "
                        f"({cluster.max_restarts}) times. The last: {last_loss or why}"
                    )
            if deliver(message, show):
                # A shared cluster should see the job end in good order.
                self._grace = 3.0 if cluster.address else 0.0
                return

    def close(self) -> None:
        child, self._child = self._child, None
        if child is None:
            return
        with suppress(subprocess.TimeoutExpired):
            child.wait(self._grace)
        if child.poll() is None:
            kill_descendants(child.pid)
            child.kill()
            child.wait()
        self._link.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self, cluster: ClusterConfig) -> None:
        # Ray keeps Unix sockets under this folder, and their paths may be only about 100 bytes.
        short = len(tempfile.gettempdir()) < 20
        self._scratch = Path(tempfile.mkdtemp(prefix="ds-", dir=None if short else "/tmp"))
        self._link, theirs = Pipe()
        paths = [str(Path(distsess.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        with theirs, (self._scratch / "driver.log").open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-Pm", "distsess.launch.ray.driver", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2 if self._verbose else log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            )
        joined_threads = 1 if cluster.threads == "auto" else cluster.threads
        self._link.send(
            RayRequest(
                address=cluster.address,
                fewest=cluster.fewest,
                most=cluster.most,
                threads=joined_threads if cluster.address else local_threads(cluster),
                device=cluster.device,
                local_gpus=0 if cluster.address else local_gpus(cluster.device),
                max_restarts=cluster.max_restarts,
                timeout=cluster.timeout.amount,
                scratch=str(self._scratch),
                verbose=self._verbose,
            )
        )

    def _receive(self) -> Any:
        try:
            return self._link.recv()
        except (EOFError, OSError):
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
