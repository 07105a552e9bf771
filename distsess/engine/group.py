"""The ranks of a run, and every collective between them. One rank alone needs no process group."""

import os
import pickle
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain, repeat
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from distsess.engine import connections
from distsess.engine.memory import bytes_of, empty
from distsess.errors import RunError

T = TypeVar("T")
_COMMAND_BYTES = 8192
_SMALL_BYTES = 2**16
_SECONDS_BETWEEN_ROLL_CALLS = 0.02
_SECONDS_BEFORE_ABORT = 1.0
"""An aborted NCCL kernel may pass on what it never received, so peers must hear the alarm first."""
_COMPRESSORS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}
_NCCL_OWN_FAULT = re.compile(
    r"ncclInvalid(Usage|Argument)|ncclUnhandledCudaError|creating shared memory|no socket interface"
)
"""A restart would meet these again. NCCL's other errors may all come of a peer's death."""


class LostPeerError(RuntimeError):
    """A collective failed because another rank died or stalled, and not by this rank's code."""


class Group:
    """Every rank calls the same methods in the same order. Any of them may raise `LostPeerError`.

    Ranks are counted within the group, which need not be torch's default one. It is one object for
    a worker's whole life, while its peers come and go.
    """

    def __init__(self, peers: dist.ProcessGroup | None = None) -> None:
        self._become(peers)
        self._timeout: timedelta | None = None
        self._made: list[Any] = []
        """The process groups that it must destroy, torch's default one first."""
        self._over_nccl: list[Any] = []
        self._listeners: set[connections.Address] = set()
        self.is_cut = torch.tensor(False, device="cpu")
        """A tensor, so that a device can read it at its own pace."""
        self._cutting = threading.Lock()
        self.has_aborted = False
        """NCCL, while its peers may have been at work."""
        self._had_other_users = False
        self.has_gathered = False
        """The task has called `ds.gather`."""

    def _become(self, peers: dist.ProcessGroup | None) -> None:
        self._peers: Any = peers
        self.rank, self.size = (0, 1) if peers is None else (peers.rank(), peers.size())

    def join(
        self, store: dist.Store, rank: int, size: int, own_gpus: bool, timeout: timedelta
    ) -> None:
        """NCCL needs a GPU for each rank; commands and sums go over gloo either way.

        torch's default group is made too, and left to tasks that have collectives of their own.
        """
        backend, self._timeout = "cpu:gloo,cuda:nccl" if own_gpus else "gloo", timeout
        with self._cutting:
            self.is_cut = torch.tensor(bool(self.is_cut), device="cpu", pin_memory=own_gpus)
        self._await_all(store, size)
        before = connections.listeners()
        with self._collective():
            try:
                dist.init_process_group(backend, None, timeout, size, rank, store)
            except RuntimeError:
                _init_alone()  # only destroying a default group resets torch's count of groups
                raise
            finally:
                self._made = [dist.group.WORLD]
            if size > 1:
                self._made.append(dist.new_group(backend=backend, timeout=timeout))
                self._become(self._made[-1])
        self._over_nccl = [*self._made] if own_gpus and size > 1 else []
        self._watch(connections.listeners() - before)

    def _await_all(self, store: dist.Store, size: int) -> None:
        """Unlike the forming of a process group, this wait can be cut."""
        for more in chain([1], repeat(0)):
            with self._collective():
                if store.add("present", more) >= size:
                    return
            time.sleep(_SECONDS_BETWEEN_ROLL_CALLS)

    def _watch(self, mine: set[connections.Address]) -> None:
        self._listeners = self._listeners | mine  # a new set, since another thread may be reading
        if self.size > 1:
            self._listeners = self._listeners | self.broadcast(set().union(*self.gather(mine)))
            connections.probe(self._listeners)

    def cut(self, all_are_idle: bool = False) -> None:
        """Any thread may call it. Whatever waits on a peer then fails, and so does the peer."""
        with self._cutting:
            self.is_cut.fill_(True)  # first, since an aborted NCCL kernel ends as if it had worked
            connections.cut(self._listeners)
            if self._over_nccl and not all_are_idle:
                self.has_aborted = True
                time.sleep(_SECONDS_BEFORE_ABORT)
            while self._over_nccl:
                self._over_nccl.pop().abort()

    def check(self) -> None:
        """After waiting for a device: whether what it has exchanged can be trusted."""
        if self.is_cut:
            raise LostPeerError("a worker was lost")

    def leave(self) -> None:
        """It is then one rank alone."""
        self.cut(all_are_idle=True)
        made, self._made, self._listeners = self._made, [], set()
        self._become(None)
        self.has_aborted = False
        self.is_cut = torch.tensor(False, device="cpu")
        if made and made[0] is dist.group.WORLD:
            dist.destroy_process_group()

    def close(self) -> None:
        """Peers are left connected, or one that fails would have the others regroup without it."""
        if self.size == 1:  # perhaps in the caller's own process, which may want another group
            self.leave()

    @property
    def has_other_users(self) -> bool:
        """Whether code that is not ours has ever run a collective, or made a group."""
        if self.size > 1 and self._made and not self._had_other_users:
            default = self._made[0]
            backends = map(default._get_backend, default._device_types)
            is_used = any(backend._get_sequence_number_for_group() for backend in backends)
            self._had_other_users = is_used or dist.get_pg_count() > len(self._made)
        return self._had_other_users

    def twin(self) -> "Group":
        """The same ranks again, for another thread and for values in host memory."""
        if self.size == 1:
            return Group()
        ranks, before = dist.get_process_group_ranks(self._peers), connections.listeners()
        with self._collective():
            twin = Group(dist.new_group(ranks, self._timeout, "gloo"))
        self._watch(connections.listeners() - before)
        return twin

    def mesh(self, device: torch.device) -> Any:
        """For DTensors, which need a process group even on one rank."""
        from torch.distributed.device_mesh import DeviceMesh

        if self._peers is None:
            use_interface_of("127.0.0.1")
            if not dist.is_initialized():
                _init_alone()
                self._made = [dist.group.WORLD]
            self._peers = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        return DeviceMesh.from_group(self._peers, device.type)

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
        pieces = list(map(bytes_of, tensors))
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

    def trade(self, outgoing: Mapping[int, Tensor], awaited: Mapping[int, Tensor]) -> list[Tensor]:
        """Sends each rank its tensor, and gets from each rank one like that which is awaited.

        Only those ranks take part. It goes through the host, where gloo can send to one peer.
        """
        me, peers = self.rank, self._peers
        inbox = {rank: torch.empty(t.shape, dtype=t.dtype) for rank, t in awaited.items()}
        outbox = {rank: t.detach().cpu().contiguous() for rank, t in outgoing.items()}
        with self._collective():
            receipts = [
                dist.irecv(t, group=peers, group_src=r) for r, t in inbox.items() if r != me
            ]
            sendings = [
                dist.isend(t, group=peers, group_dst=r) for r, t in outbox.items() if r != me
            ]
            for transfer in filter(None, receipts + sendings):
                transfer.wait()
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

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """Around a call that runs no other code, so that only the transport can fail."""
        self.check()
        try:
            yield
        except RuntimeError as error:
            # gloo raises the plain class. A device's own faults have subclasses, and are final.
            if type(error) is RuntimeError or isinstance(error, dist.DistError):
                raise _named(error) from error
            raise


def _init_alone() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def _compress(
    state: tuple[Callable[..., Any], dist.ProcessGroup], bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """DDP refuses its bf16 hook by name on gloo, though gloo can add that type."""
    hook, peers = state
    return hook(peers, bucket)  # type: ignore[no-any-return]


def use_interface_of(address: str) -> None:
    """Left alone, gloo listens wherever the host name resolves, which may be anywhere."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if address == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


@contextmanager
def naming_lost_peers() -> Iterator[None]:
    """Around code whose collectives do not pass through `Group`.

    Those are a task's own, and the ones that DDP's C++ makes inside backward. There gloo's plain
    RuntimeError can be told from the task's by nothing but its text.
    """
    try:
        yield
    except (LostPeerError, RunError):
        raise
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or re.search(r"gloo/.*\.(cc|h):", str(error)):
            raise _named(error) from error
        raise


def _named(error: RuntimeError) -> RuntimeError:
    """With the cause on the first line, which is all that a status shows. NCCL gives it last."""
    text = str(error)
    if cause := re.search(r"^Last error:\n(?!Exception raised from)(.+)", text, re.MULTILINE):
        text = f"NCCL: {cause[1]}\n{text}"
    if _NCCL_OWN_FAULT.search(text):
        return RunError(f"{text.rstrip()}\nNCCL_DEBUG=INFO in the workers' environment shows more.")
    return LostPeerError(text)
