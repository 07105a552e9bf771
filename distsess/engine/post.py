"""Transfers between pairs of ranks. Between two, they arrive in the order of their starts.

When a connection breaks, gloo fails the transfers that have not begun, but leaves one that is
under way to time out. So nobody waits for a large parcel itself. Its receiver waits for an empty
seal that follows it, and its sender for an empty receipt. The two serve a `Chute` as they are.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distsess.engine.chutes import Chute, Chutes

Parcel = tuple[int, Tensor]
"""Another rank, and a contiguous tensor that goes to it or comes from it."""
Collective = Callable[[], AbstractContextManager[None]]
SMALL_BYTES = 2**16


@dataclass
class Dispatch:
    """Transfers that were started together. Each holds on to its tensor."""

    collective: Collective
    arrivals: list[dist.Work]
    sendings: list[dist.Work] = field(default_factory=list)
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Awaited tensors that arrive elsewhere first: on the host, or in a chute."""

    def wait(self) -> None:
        """For what is awaited."""
        self._await(self.arrivals)
        while self.staged:
            Tensor.copy_(*self.staged.pop())

    def release(self) -> None:
        """Lets go of what was sent. It must be known to have arrived."""
        self._await(self.sendings)

    def _await(self, transfers: list[dist.Work]) -> None:
        with self.collective():
            while transfers:
                transfers.pop().wait()  # from the end, where the seals are


class Post:
    def __init__(self, peers: Any, collective: Collective, over_nccl: bool, chutes: Chutes) -> None:
        """No other post may use the `chutes` until this one has finished."""
        self._chutes = chutes
        self._peers, self._collective, self._over_nccl = peers, collective, over_nccl
        self._dispatches: list[Dispatch] = []
        self._receipts_due: set[int] = set()
        self._receipts_owed: set[int] = set()

    def start(self, sent: Sequence[Parcel], awaited: Sequence[Parcel]) -> Dispatch:
        """What is `sent` is in use until it has arrived.

        The tensors are on one device. Over NCCL, every rank must have a part in a group's first.
        """
        sent, awaited = ([(r, t) for r, t in parcels if t.numel()] for parcels in (sent, awaited))
        if self._over_nccl and any(tensor.is_cuda for _, tensor in (*sent, *awaited)):
            return Dispatch(self._collective, self._begin(sent, awaited))
        inbox, outbox, staged = [], [], []
        for rank, tensor in sent:
            if (place := _place_for(tensor, self._chutes.outgoing.get(rank))) is None:
                outbox.append((rank, tensor.cpu()))
            else:
                place.copy_(tensor)
        for rank, tensor in awaited:
            if (place := _place_for(tensor, self._chutes.incoming.get(rank))) is None:
                place = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
                inbox.append((rank, place))
            staged += [] if place is tensor else [(tensor, place)]
        due, owed = ({r for r, t in box if t.nbytes >= SMALL_BYTES} for box in (sent, awaited))
        self._receipts_due |= due
        self._receipts_owed |= owed
        dispatch = self._on_host(outbox + _empties(due), inbox + _empties(owed))
        dispatch.staged = staged
        return dispatch

    def finish(self) -> None:
        """After every wait. All that was sent has then left."""
        self._on_host(_empties(self._receipts_owed), _empties(self._receipts_due)).wait()
        for dispatch in self._dispatches:
            dispatch.release()
        for chute in (*self._chutes.outgoing.values(), *self._chutes.incoming.values()):
            chute.clear()

    def _on_host(self, sent: list[Parcel], awaited: list[Parcel]) -> Dispatch:
        transfers, count = self._begin(sent, awaited), len(awaited)
        self._dispatches.append(Dispatch(self._collective, transfers[:count], transfers[count:]))
        return self._dispatches[-1]

    def _begin(self, sent: Sequence[Parcel], awaited: Sequence[Parcel]) -> list[dist.Work]:
        # gloo sends only once it hears that the peer is ready, which must not queue behind data.
        operations = [
            dist.P2POp(operation, tensor, group=self._peers, group_peer=rank)
            for operation, parcels in ((dist.irecv, awaited), (dist.isend, sent))
            for rank, tensor in parcels
        ]
        with self._collective():
            return dist.batch_isend_irecv(operations) if operations else []


def _place_for(parcel: Tensor, chute: Chute | None) -> Tensor | None:
    return chute.place_for(parcel) if chute and parcel.nbytes >= SMALL_BYTES else None


def _empties(ranks: Iterable[int]) -> list[Parcel]:
    return [(rank, torch.empty(0, device="cpu")) for rank in ranks]
