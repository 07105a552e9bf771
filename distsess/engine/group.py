"""The ranks of a run. One rank alone needs no process group."""

import os
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist

from distsess.control.weights import Array, Weights

T = TypeVar("T")
_COMMAND_BYTES = 1024


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    def broadcast(self, value: T | None) -> T:
        """Rank 0's `value`. A small one costs a single collective, not torch's two."""
        if self.size == 1:
            return value  # type: ignore[return-value]
        message = pickle.dumps(value) if self.rank == 0 else b""
        fits = len(message) < _COMMAND_BYTES
        buffer = bytearray((message if fits else b"").ljust(_COMMAND_BYTES, b"\0"))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), src=0)
        if buffer[0]:
            return pickle.loads(buffer)  # type: ignore[no-any-return]
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]  # type: ignore[return-value]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0)
        return values

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            # As bytes, because the backends do not know every type.
            dense = tensor.detach().contiguous()
            dist.broadcast(dense.reshape(-1).view(torch.uint8), src=0)
            if dense.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(dense)

    @staticmethod
    def trade(
        outgoing: Mapping[int, torch.Tensor], awaited: Mapping[int, torch.Tensor]
    ) -> list[torch.Tensor]:
        """Sends each rank its tensor, and gets from each rank one like that which is awaited.

        Only those ranks take part. It goes through the host, where gloo can send to one peer.
        """
        me = dist.get_rank()
        inbox = {rank: torch.empty(t.shape, dtype=t.dtype) for rank, t in awaited.items()}
        outbox = {rank: t.detach().cpu().contiguous() for rank, t in outgoing.items()}
        pending = [dist.irecv(tensor, rank) for rank, tensor in inbox.items() if rank != me]
        pending += [dist.isend(tensor, rank) for rank, tensor in outbox.items() if rank != me]
        for transfer in filter(None, pending):
            transfer.wait()
        return [(outbox if r == me else inbox)[r].to(like.device) for r, like in awaited.items()]

    def broadcast_weights(self, weights: Weights | None) -> Weights:
        """Array by array, since pickling would hold two more copies of a large model."""
        arrays = weights.arrays if weights else {}
        layouts = {name: (a.data.shape, a.data.dtype.str, a.dtype) for name, a in arrays.items()}
        structure, layouts = self.broadcast((weights.structure if weights else {}, layouts))
        if weights is None:
            empty = {n: Array(np.empty(s, held), dtype) for n, (s, held, dtype) in layouts.items()}
            weights = Weights(structure, empty)
        self.broadcast_tensors([torch.from_numpy(array.data) for array in weights.arrays.values()])
        return weights


def join_group(store: dist.Store, rank: int, size: int, own_gpus: bool, timeout: float) -> Group:
    """NCCL needs a GPU for each rank; commands and sums go over gloo either way."""
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if own_gpus else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    return Group(rank, size)


def use_interface_of(address: str) -> None:
    """Left alone, gloo listens wherever the host name resolves, which may be anywhere."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if address == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def is_lost_peer(error: BaseException) -> bool:
    """Whether this only says that another rank died or stalled. gloo raises plain RuntimeErrors."""
    from_gloo = isinstance(error, RuntimeError) and re.search(r"gloo/.*\.(cc|h):", str(error))
    return isinstance(error, dist.DistError) or bool(from_gloo)
