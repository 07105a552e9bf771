"""A worker in the user's own process, which goes on after the run. It trains on the main thread."""

import queue
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from distsess import files
from distsess.children import GoneError, Line
from distsess.config.keys import ClusterConfig, Config
from distsess.control.result import Result
from distsess.control.roster import Farewell
from distsess.engine.devices import local_device
from distsess.errors import RunError
from distsess.launch.environment.gathering import call_in
from distsess.launch.environment.place import Place, repeaters
from distsess.launch.interrupts import Interrupts
from distsess.launch.meeting import SocketMeeting
from distsess.launch.messages import Stopping
from distsess.launch.remote import RemoteHost, serve
from distsess.launch.seat import LAST_ALARM, Site

_SECONDS_BETWEEN_LOOKS_FOR_A_SIGNAL = 0.1


@dataclass(frozen=True)
class Greeting:
    run_dir: str
    gpu: str | None
    """Its identity, since Slurm may show each task a different one as number 0."""
    repeaters: dict[str, str]


@dataclass(frozen=True)
class Orders:
    packed: bytes
    cluster: ClusterConfig
    address: str
    """The worker's own, on the network that they share."""
    own_gpus: bool

    def site(self, place: Place) -> Site:
        device = local_device(self.cluster.device, place.local_rank)
        threads = place.cores if self.cluster.threads == "auto" else self.cluster.threads
        meeting, is_told = SocketMeeting(self.address), place.starter == "torchrun"
        return Site(device, threads, self.own_gpus, meeting, knows_local_rank=is_told)


@dataclass(frozen=True)
class Outcome:
    """Rank 0's last message: how its `train` ended. None is that they are separate runs."""

    ending: Result | BaseException | None


def greeting(place: Place, config: Config) -> Greeting:
    gpu = None
    if config.cluster.device != "cpu" and torch.cuda.device_count():
        device = local_device(config.cluster.device, place.local_rank)
        gpu = str(torch.cuda.get_device_properties(device).uuid)
    return Greeting(files.absolute(config.run_dir), gpu, repeaters())


def follow(place: Place, config: Config) -> Result | None:
    """All of `train` for a rank other than 0.

    It ends only when rank 0's does, since torchrun ends every process once one has failed.
    """
    line = call_in(place, greeting(place, config), config.cluster.timeout.amount)
    interrupts = Interrupts(follows=True)
    with interrupts.from_signals(), Receiver(line, place.rank, interrupts) as receiver:
        news = receiver.take()
        if isinstance(news, Orders):
            orders = news
            # A job brings rank 0's folder along. Any error goes to rank 0, which tells all.
            with chdir("."), own_process_group(), suppress(Exception):
                serve(orders.packed, receiver.host_for(orders), lambda: orders.site(place))
            news = receiver.take()
    if not isinstance(news, Outcome):
        raise RunError(
            f"rank {place.rank} has lost rank 0. The last commit is whole: start again to resume."
        )
    if isinstance(news.ending, BaseException):
        raise news.ending
    return news.ending


class Receiver:
    """A thread that reads the line for this worker, and dismisses it when the driver has done."""

    def __init__(self, line: Line, rank: int, interrupts: Interrupts | None = None) -> None:
        self._line, self._rank, self._interrupts = line, rank, interrupts
        self._news: queue.SimpleQueue[Orders | Outcome | None] = queue.SimpleQueue()
        self._for_host: list[Any] = []
        self._host: RemoteHost | None = None
        self._has_farewell, self._lock = False, threading.Lock()

    def __enter__(self) -> "Receiver":
        threading.Thread(target=self._listen, name="distsess-receiver", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._line.hang_up()

    def take(self) -> Orders | Outcome | None:
        """Waits for as long as rank 0 lives. None means that it is gone."""
        return self._news.get()

    def host_for(self, orders: Orders) -> RemoteHost:
        host = RemoteHost(self._line.send, self._rank, orders.cluster.timeout.amount, is_late=False)
        with self._lock:
            self._host = host
        self._hand_on()
        return host

    def _listen(self) -> None:
        interrupts, last = self._interrupts, None
        with suppress(GoneError):
            while not last:
                if interrupts and interrupts.reason:  # a signal to one rank stops them all
                    self._line.send(Stopping(interrupts.reason))
                    interrupts = None
                with suppress(TimeoutError):
                    message = self._line.receive(_SECONDS_BETWEEN_LOOKS_FOR_A_SIGNAL)
                    if isinstance(message, Outcome):
                        last = message
                    elif isinstance(message, Orders):
                        self._news.put(message)
                    else:
                        self._has_farewell |= isinstance(message, Farewell)
                        self._hand_on(message)
        self._line.kill()  # at once, for rank 0 waits to see that its last message has come
        if not self._has_farewell:
            self._hand_on(LAST_ALARM, Farewell())
        self._news.put(last)

    def _hand_on(self, *messages: Any) -> None:
        with self._lock:
            self._for_host += messages
            while self._host and self._for_host:
                self._host.hear(self._for_host.pop(0))


@contextmanager
def own_process_group() -> Iterator[None]:
    """torch has one default group. A script that had made one finds the run's in its place."""
    had_one = dist.is_initialized()
    if had_one:
        dist.destroy_process_group()
    try:
        yield
    finally:
        if dist.is_initialized() and not had_one:
            dist.destroy_process_group()
