"""Transfers between pairs of ranks. Between two, they arrive in the order of their starts.

When a connection breaks, gloo fails the transfers that have not begun, but leaves one that is
under way to time out. Even a small one may be, behind others that fill the socket. So past the
first `SMALL_BYTES`, nobody waits for a parcel itself. Its receiver waits for an empty seal that
follows it, and its sender for an empty receipt. The two serve a `Chute` as they are.
"""

from collections import Counter
from collections.abc import Callable, Sequence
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


class _Flow:
    """One direction of a post. Its two ends count the same bytes, and so agree on the seals."""

    def __init__(self, chutes: dict[int, Chute]) -> None:
        self.chutes, self._bytes = chutes, Counter[int]()

    def place_for(self, rank: int, parcel: Tensor) -> Tensor | None:
        """Counts the parcel. None if it is to go by no chute."""
        self._bytes[rank] += parcel.nbytes
        by_chute = rank in self.chutes and self._bytes[rank] >= SMALL_BYTES
        return self.chutes[rank].place_for(parcel) if by_chute else None

    def empties(self, parcels: Sequence[Parcel] | None = None) -> list[Parcel]:
        """The seals for these parcels, or the receipts for all so far."""
        ranks = self._bytes if parcels is None else {rank for rank, _ in parcels}
        return [(r, torch.empty(0, device="cpu")) for r in ranks if self._bytes[r] >= SMALL_BYTES]


class Post:
    def __init__(self, peers: Any, collective: Collective, over_nccl: bool, chutes: Chutes) -> None:
        """No other post may use the `chutes` until this one has finished."""
        self._peers, self._collective, self._over_nccl = peers, collective, over_nccl
        self._dispatches: list[Dispatch] = []
        self._out, self._in = _Flow(chutes.outgoing), _Flow(chutes.incoming)

    def start(self, sent: Sequence[Parcel], awaited: Sequence[Parcel]) -> Dispatch:
        """What is `sent` is in use until it has arrived.

        The tensors are on one device. Over NCCL, every rank must have a part in a group's first.
        """
        sent, awaited = ([(r, t) for r, t in parcels if t.numel()] for parcels in (sent, awaited))
        if self._over_nccl and any(tensor.is_cuda for _, tensor in (*sent, *awaited)):
            return Dispatch(self._collective, self._begin(sent, awaited))
        inbox, outbox, staged = [], [], []
        for rank, tensor in sent:
            if (place := self._out.place_for(rank, tensor)) is None:
                outbox.append((rank, tensor.cpu()))
            else:
                place.copy_(tensor)
        for rank, tensor in awaited:
            if (place := self._in.place_for(rank, tensor)) is None:
                place = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
                inbox.append((rank, place))
            staged += [] if place is tensor else [(tensor, place)]
        outbox += self._out.empties(sent)
        dispatch = self._on_host(outbox, inbox + self._in.empties(awaited))
        dispatch.staged = staged
        return dispatch

    def finish(self) -> None:
        """After every wait. All that was sent has then left."""
        self._on_host(self._in.empties(), self._out.empties()).wait()
        for dispatch in self._dispatches:
            dispatch.release()
        for chute in (*self._out.chutes.values(), *self._in.chutes.values()):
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
