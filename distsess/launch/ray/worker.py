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
from distsess.launch.packing import unpack
from distsess.launch.ray.request import Placement
from distsess.launch.remote import RemoteHost
from distsess.worker.assembly import work


def serve(packed: bytes, placement: Placement, relay: Any) -> None:
    if placement.home:
        os.environ["HOME"] = placement.home
    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    host = RemoteHost(lambda message: outbox.put(pickle.dumps(message)), rank, placement.timeout)
    done = threading.Event()
    courier = threading.Thread(target=_carry, args=(host, outbox, relay, rank, done), daemon=True)
    courier.start()
    try:
        with host.reporting():
            job = unpack(packed)
            host.watchdog.begin_stage()

            def join() -> Group:
                host.watchdog.begin_stage(timeouts=3)  # a peer may be two stages behind
                store = _meet(placement, rank, size)
                group = join_group(store, rank, size, placement.gpu_share == 1, placement.timeout)
                host.watchdog.begin_stage()
                return group

            work(job, host, rank, _device(placement), placement.threads, join)
    finally:
        done.set()
        courier.join(5)


def _carry(
    host: RemoteHost, outbox: queue.SimpleQueue[bytes], relay: Any, rank: int, done: threading.Event
) -> None:
    warned, over = None, False
    while not over:
        over = done.wait(0.25)
        messages = [outbox.get() for _ in range(outbox.qsize())]
        if messages or rank == 0:
            host.reason, asked = ray.get(relay.post.remote(messages, rank == 0))
            # The public get_preemption_info is a barrier; this is the value that it shares.
            notice = get_train_context().preemption_context.preemption_info
            if asked or (notice and notice != warned):
                host.commit_asked = True
            warned = notice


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
