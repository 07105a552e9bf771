"""One Ray Train worker."""

import os
import pickle
import queue
import socket
import threading
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train import get_context
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.execution.context import get_train_context

from distsess.engine.group import Group, join_group, use_interface_of
from distsess.launch.ray.relay import Orders, Placement
from distsess.launch.remote import RemoteHost, announce_local_rank
from distsess.worker.assembly import work

_SECONDS_BETWEEN_POSTS = 0.25
"""Quick updates would otherwise cost a call each."""


def serve(packed: bytes, placement: Placement, relay: Any) -> None:
    if placement.home:
        os.environ["HOME"] = placement.home
    context = get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    announce_local_rank(context.get_local_rank(), context.get_local_world_size())
    host = _RayHost(relay, rank, placement.timeout)
    try:
        with host.reporting():
            job = host.take(packed)

            def join() -> Group:
                host.watchdog.begin_stage(timeouts=3)  # a peer may be two stages behind
                store = _meet(placement, rank, size)
                group = join_group(store, rank, size, placement.gpu_share == 1, placement.timeout)
                host.watchdog.begin_stage()
                return group

            work(job, host, rank, _device(placement), placement.threads, join)
    finally:
        host.close()


class _RayHost(RemoteHost):
    """Reaches the driver through the mailbox, on threads that sleep until there is news."""

    def __init__(self, relay: Any, rank: int, timeout: float) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        super().__init__(lambda message: self._outbox.put(pickle.dumps(message)), rank, timeout)
        self._relay, self._closed = relay, threading.Event()
        self._notice: object = None
        self._courier = threading.Thread(target=self._carry, daemon=True)
        self._courier.start()
        if rank == 0:
            threading.Thread(target=self._obey, daemon=True).start()

    def wants_commit(self) -> bool:
        # The public get_preemption_info is a barrier; this is the value that it shares.
        known, self._notice = self._notice, get_train_context().preemption_context.preemption_info
        return super().wants_commit() or bool(self._notice and self._notice != known)

    def close(self) -> None:
        self._outbox.put(None)
        self._closed.set()
        self._courier.join(5)

    def _carry(self) -> None:
        waiting: list[bytes | None] = []
        while None not in waiting:
            waiting = [self._outbox.get()]
            waiting += [self._outbox.get() for _ in range(self._outbox.qsize())]
            ray.get(self._relay.post.remote([message for message in waiting if message]))
            self._closed.wait(_SECONDS_BETWEEN_POSTS)

    def _obey(self) -> None:
        orders: Orders = ray.get(self._relay.order.remote())
        while not orders.stop:
            known, orders = orders, ray.get(self._relay.orders.remote(orders))
            if orders.commits > known.commits:
                self.commit_asked = True
        self.reason = self.reason or orders.stop


def _device(placement: Placement) -> torch.device:
    if not placement.gpu_share:
        return torch.device("cpu")
    from ray.train.torch import get_device

    return get_device()


def _meet(placement: Placement, rank: int, size: int) -> dist.Store:
    address = ray.util.get_node_ip_address()
    use_interface_of(address)
    if placement.scratch:  # on one machine a file does, with no port and no name look-up
        name = broadcast_from_rank_zero(uuid.uuid4().hex)
        return dist.FileStore(str(Path(placement.scratch, name)), size)
    listener, port = None, 0
    if rank == 0:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        server = socket.create_server((address, 0), family=family)
        port, listener = server.getsockname()[1], server.detach()
    address, port = broadcast_from_rank_zero((address, port))
    wait = timedelta(seconds=placement.timeout)
    return dist.TCPStore(address, port, size, rank == 0, wait, master_listen_fd=listener)
