"""The ranks of a run, and every collective between them. One rank alone needs no process group."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from distsess.engine import connections
from distsess.engine.memory import as_bytes, empty
from distsess.engine.transport import Transport, naming_lost_peers

T = TypeVar("T")
Parcel = tuple[int, Tensor]
"""Another rank, and a contiguous tensor that goes to it or comes from it."""
_COMMAND_BYTES = 8192
_SMALL_BYTES = 2**16
_COMPRESSORS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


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
            if tensor.nbytes < _SMALL_BYTES:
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

    def post(self) -> "Post":
        return Post(self._peers, self._collective, over_nccl=bool(self._over_nccl))

    def trade(self, outgoing: Mapping[int, Tensor], awaited: Mapping[int, Tensor]) -> list[Tensor]:
        """Sends each rank its tensor, and gets from each rank one like that which is awaited.

        Only those ranks take part. It goes through the host, where gloo can send to one peer.
        """
        me = self.rank
        inbox = {rank: torch.empty(t.shape, dtype=t.dtype) for rank, t in awaited.items()}
        outbox = {rank: t.detach().cpu().contiguous() for rank, t in outgoing.items()}
        post = self.post()
        post.start(*([(r, t) for r, t in box.items() if r != me] for box in (outbox, inbox)))()
        post.finish()
        return [(outbox if r == me else inbox)[r].to(like.device) for r, like in awaited.items()]

    def data_parallel(self, module: torch.nn.Module, compression: str | None) -> Any:
        """`module`, with gradients averaged during backward. Use it under `naming_lost_peers`."""
        with naming_lost_peers():
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first update, which would change the order of additions after every resume.
            wrapped = DistributedDataParallel(
                module,
                process_group=self._peers,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                init_sync=False,
            )
        if compression:
            wrapped.register_comm_hook((_COMPRESSORS[compression], self._peers), _compress)
        return wrapped


class Post:
    """Transfers between pairs of ranks. Between two, they arrive in the order of their starts.

    When a connection breaks, gloo fails the transfers that have not begun, but leaves one that
    is under way to time out. So nobody waits for a large parcel itself. Its receiver waits for an
    empty seal that follows it, and its sender for an empty receipt.
    """

    def __init__(
        self, peers: Any, collective: Callable[[], AbstractContextManager[None]], over_nccl: bool
    ) -> None:
        self._peers, self._collective, self._over_nccl = peers, collective, over_nccl
        self._sendings: list[dist.Work] = []
        self._receipts_due: set[int] = set()
        self._receipts_owed: set[int] = set()

    def start(self, sent: Sequence[Parcel], awaited: Sequence[Parcel]) -> Callable[[], None]:
        """Returns a wait for what is `awaited`. What is `sent` is in use until it has arrived.

        The tensors are on one device. Over NCCL, every rank must have a part in a group's first.
        """
        sent, awaited = ([(r, t) for r, t in parcels if t.numel()] for parcels in (sent, awaited))
        if self._over_nccl and any(tensor.is_cuda for _, tensor in (*sent, *awaited)):
            return partial(self._await, self._begin(sent, awaited))
        inbox = [(r, t if t.is_cpu else torch.empty_like(t, device="cpu")) for r, t in awaited]
        outbox = [(rank, tensor.cpu()) for rank, tensor in sent]
        due, owed = ({r for r, t in box if t.nbytes >= _SMALL_BYTES} for box in (outbox, inbox))
        self._receipts_due |= due
        self._receipts_owed |= owed
        arrivals = self._on_host(outbox + _empties(due), inbox + _empties(owed))

        def wait() -> None:
            self._await(reversed(arrivals))  # the seals first
            for (_, tensor), (_, received) in zip(awaited, inbox, strict=True):
                if received is not tensor:
                    tensor.copy_(received)

        return wait

    def finish(self) -> None:
        """After every wait. All that was sent has then left."""
        self._await(self._on_host(_empties(self._receipts_owed), _empties(self._receipts_due)))
        self._await(self._sendings)

    def _on_host(self, sent: list[Parcel], awaited: list[Parcel]) -> list[dist.Work]:
        transfers = self._begin(sent, awaited)
        self._sendings += transfers[len(awaited) :]
        return transfers[: len(awaited)]

    def _begin(self, sent: Sequence[Parcel], awaited: Sequence[Parcel]) -> list[dist.Work]:
        # gloo sends only once it hears that the peer is ready, which must not queue behind data.
        operations = [
            dist.P2POp(operation, tensor, group=self._peers, group_peer=rank)
            for operation, parcels in ((dist.irecv, awaited), (dist.isend, sent))
            for rank, tensor in parcels
        ]
        with self._collective():
            return dist.batch_isend_irecv(operations) if operations else []

    def _await(self, transfers: Iterable[dist.Work]) -> None:
        with self._collective():
            for transfer in transfers:
                transfer.wait()


def _empties(ranks: Iterable[int]) -> list[Parcel]:
    return [(rank, torch.empty(0, device="cpu")) for rank in ranks]


def _compress(
    state: tuple[Callable[..., Any], dist.ProcessGroup], bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """DDP refuses its bf16 hook by name on gloo, though gloo can add that type."""
    hook, peers = state
    return hook(peers, bucket)  # type: ignore[no-any-return]
