"""One Ray Train worker."""

import os
import pickle
import queue
import threading
from typing import Any

import ray
import torch

from distsess.control.events import RolledBack, Started, Validated
from distsess.control.roster import Arrival, Beat, Farewell
from distsess.launch.meeting import FileMeeting, SocketMeeting
from distsess.launch.messages import Ended, Stopping
from distsess.launch.ray.relay import Berth, Placement
from distsess.launch.remote import RemoteHost, serve
from distsess.launch.seat import Site, announce_local_rank

_SECONDS_BETWEEN_POSTS = 0.5
"""Quick updates would otherwise cost a call each, which wakes three processes."""


def work(
    packed: bytes, placement: Placement, mailbox: Any, member: str, slot: int, berth: Berth
) -> None:
    if placement.home:
        os.environ["HOME"] = placement.home
    announce_local_rank(berth.local_rank, berth.local_size)
    courier = _Courier(mailbox, member)
    host = RemoteHost(courier.send, slot, placement.timeout, berth.is_late)
    threading.Thread(target=courier.fetch, args=(host,), daemon=True).start()
    try:
        serve(packed, host, lambda: _site(placement, berth))
    finally:
        courier.close()


def _site(placement: Placement, berth: Berth) -> Site:
    device = _show_gpus(berth) if placement.gpu_share else torch.device("cpu")
    scratch, address = placement.scratch, ray.util.get_node_ip_address()
    meeting = FileMeeting(scratch) if scratch else SocketMeeting(address)
    return Site(device, placement.threads, placement.gpu_share == 1, meeting)


def _show_gpus(berth: Berth) -> torch.device:
    """NCCL must see every peer on the node, and a later one may be given any of its GPUs.

    The run's own come first, so that the local rank is the device's index, as libraries assume.
    """
    if allowed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        others = allowed.split(",")
    else:
        here = ray.get_runtime_context().get_node_id()
        count = next(node["Resources"]["GPU"] for node in ray.nodes() if node["NodeID"] == here)
        others = [str(index) for index in range(int(count))]
    gpus = list(dict.fromkeys([*berth.gpus, *others]))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return torch.device("cuda", gpus.index(berth.gpus[berth.local_rank]))


class _Courier:
    """Reaches the mailbox on threads that sleep until there is news."""

    def __init__(self, mailbox: Any, member: str) -> None:
        self._mailbox, self._member = mailbox, member
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._hurry = threading.Event()
        self._carrier = threading.Thread(target=self._carry, daemon=True)
        self._carrier.start()

    def send(self, message: Any) -> None:
        for_roster = isinstance(message, Arrival | Beat | Farewell)
        self._outbox.put(message if for_roster else pickle.dumps(message))
        # The console should not lose a verdict with the worker that was about to send it.
        is_verdict = isinstance(message, Validated | RolledBack)
        if is_verdict or isinstance(message, Arrival | Started | Stopping | Farewell | Ended):
            self._hurry.set()

    def fetch(self, host: RemoteHost) -> None:
        while True:
            for message in ray.get(self._mailbox.mail.remote(self._member)):
                host.hear(message)

    def close(self) -> None:
        self._outbox.put(None)
        self._hurry.set()
        self._carrier.join(5)

    def _carry(self) -> None:
        waiting: list[Any] = []
        while None not in waiting:
            waiting = [self._outbox.get()]
            self._hurry.clear()
            waiting += [self._outbox.get() for _ in range(self._outbox.qsize())]
            ray.get(self._mailbox.post.remote(self._member, [each for each in waiting if each]))
            if None not in waiting:
                self._hurry.wait(_SECONDS_BETWEEN_POSTS)
