"""The ranks of a run, and every collective between them. One rank alone needs no process group."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from distsess.engine import connections
from distsess.engine.chutes import Chutes
from distsess.engine.memory import as_bytes, empty
from distsess.engine.post import SMALL_BYTES, Post
from distsess.engine.transport import Transport

T = TypeVar("T")
_COMMAND_BYTES = 8192


class Group(Transport):
    """Every rank calls the same methods in the same order. Any of them may raise `LostPeerError`.

    Ranks are counted within the group, which need not be torch's default one.
    """

    has_gathered = False
    """The task has called `ds.gather`."""

    def twin(self) -> "Group":
        """The same ranks again, for another thread and for values in host memory."""
        if self.size == 1:
            return Group()
        ranks, before = dist.get_process_group_ranks(self._peers), connections.listeners()
        with self._collective():
            twin = Group(dist.new_group(ranks, self._timeout, "gloo"))
        self._watch(connections.listeners() - before)
        return twin

    def broadcast(self, value: T | None, source: int = 0) -> T:
        """That rank's `value`. A small one costs a single collective, not torch's two."""
        if self.size == 1:
            return value  # type: ignore[return-value]
        message = bytearray(pickle.dumps(value) if self.rank == source else b"")
        head = bytearray(len(message).to_bytes(8)) + message[:_COMMAND_BYTES].ljust(_COMMAND_BYTES)
        self.broadcast_tensors([torch.frombuffer(head, dtype=torch.uint8)], source)
        if (length := int.from_bytes(head[:8])) <= _COMMAND_BYTES:
            return pickle.loads(head[8:])  # type: ignore[no-any-return]
        message = message or bytearray(length)
        self.broadcast_tensors([torch.frombuffer(message, dtype=torch.uint8)], source)
        return value if self.rank == source else pickle.loads(message)  # type: ignore[return-value]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        message = pickle.dumps(value)  # here, since a value's own fault is no lost peer
        messages: list[Any] = [None] * self.size if self.rank == 0 else []
        with self._collective():
            dist.gather_object(message, messages or None, group=self._peers, group_dst=0)
        return list(map(pickle.loads, messages))

    def broadcast_tensors(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Small ones travel together."""
        small = defaultdict(list)
        for tensor in map(Tensor.detach, tensors if self.size > 1 else ()):
            if tensor.nbytes < SMALL_BYTES:
                small[tensor.device].append(tensor)
            else:
                self._broadcast_as_one([tensor], source)
        for together in small.values():
            self._broadcast_as_one(together, source)

    def _broadcast_as_one(self, tensors: list[Tensor], source: int) -> None:
        # As bytes, because the backends do not know every type.
        pieces = list(map(as_bytes, tensors))
        data = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        with self._collective():
            dist.broadcast(data, group=self._peers, group_src=source)
        if self.rank == source:
            return
        if len(pieces) > 1:
            torch._foreach_copy_(pieces, data.split(list(map(len, pieces))))
        for tensor, piece in zip(tensors, pieces, strict=True):
            if piece.data_ptr() != tensor.data_ptr():
                tensor.copy_(piece.view(tensor.dtype).view(tensor.shape))

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            with self._collective():
                dist.all_reduce(tensor, group=self._peers)
        return tensor

    def start_adding_up(self, tensor: Tensor) -> Callable[[], None]:
        """As `add_up`, once the wait that it returns is over."""
        with self._collective():
            work = dist.all_reduce(tensor, group=self._peers, async_op=True)

        def wait() -> None:
            with self._collective():
                work.wait()

        return wait

    def each_ranks(self, number: int) -> list[int]:
        """Through the host, so it does not wait for a device."""
        return self.swap_rows(torch.full((self.size,), number, device="cpu")).tolist()

    def swap_rows(self, rows: Tensor) -> Tensor:
        """Sends row r to rank r. Returns the row that each rank sent to this one."""
        if self.size == 1:
            return rows
        received = empty(rows.shape, rows.dtype, rows.device)
        if not rows.is_contiguous():
            rows = empty(rows.shape, rows.dtype, rows.device).copy_(rows)
        with self._collective():
            dist.all_to_all_single(received, rows, group=self._peers)
        return received

    def gather_rows(self, rows: Tensor, mine: Tensor) -> None:
        """Fills row r with rank r's. `mine` must be this rank's row itself."""
        with self._collective():
            if rows.is_cuda:
                dist.all_gather_single(rows.view(-1), mine, group=self._peers)
                return
            # gloo's own would pass it all through a second buffer.
            sent = [
                dist.broadcast(row, group=self._peers, group_src=rank, async_op=True)
                for rank, row in enumerate(rows.view(torch.uint8))
            ]
            for transfer in filter(None, sent):
                transfer.wait()

    def scatter_sum(self, mine: Tensor, rows: Tensor) -> None:
        """Fills `mine` with the sum of every rank's row for this one."""
        with self._collective():
            dist.reduce_scatter_single(mine, rows.view(-1), group=self._peers)

    def post(self, by_chute: bool = False) -> Post:
        chutes = self._chutes if by_chute else Chutes({}, {})
        return Post(self._peers, self._collective, self.is_over_nccl, chutes)

    def trade(self, outgoing: Mapping[int, Tensor], awaited: Mapping[int, Tensor]) -> list[Tensor]:
        """Sends each rank its tensor, and gets from each rank one like that which is awaited.

        Only those ranks take part. It goes through the host, where gloo can send to one peer.
        """
        me = self.rank
        inbox = {rank: torch.empty(t.shape, dtype=t.dtype) for rank, t in awaited.items()}
        outbox = {rank: t.detach().cpu().contiguous() for rank, t in outgoing.items()}
        post = self.post()
        parcels = ([(r, t) for r, t in box.items() if r != me] for box in (outbox, inbox))
        post.start(*parcels).wait()
        post.finish()
        return [(outbox if r == me else inbox)[r].to(like.device) for r, like in awaited.items()]
