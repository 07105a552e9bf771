"""The process groups under a `Group`: forming them, cutting them, and naming their failures."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import chain, repeat
from typing import Any

import psutil
import torch
import torch.distributed as dist

from distsess.engine import connections
from distsess.engine.chutes import Chutes, open_chutes
from distsess.errors import RunError

_SECONDS_BETWEEN_ROLL_CALLS = 0.02
_SECONDS_BEFORE_ABORT = 1.0
"""An aborted NCCL kernel may pass on what it never received, so peers must hear the alarm first."""
_NCCL_OWN_FAULT = re.compile(
    r"ncclInvalid(Usage|Argument)|ncclUnhandledCudaError|creating shared memory|no socket interface"
)
"""A restart would meet these again. NCCL's other errors may all come of a peer's death."""


class LostPeerError(RuntimeError):
    """A collective failed because another rank died or stalled, and not by this rank's code."""


class Transport:
    """It is one object for a worker's whole life, while its peers come and go."""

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

    def _become(self, peers: dist.ProcessGroup | None) -> None:
        self._peers: Any = peers
        self._chutes = Chutes({}, {})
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
        with self._collective(), _making_patient_threads():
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
        if size > 1 and not own_gpus:
            self._chutes = open_chutes(rank, self._tell_all)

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
            self._listeners = self._listeners.union(*self._tell_all(mine))
            connections.probe(self._listeners)

    def _tell_all(self, mine: Any) -> list[Any]:
        everyones: list[Any] = [None] * self.size
        with self._collective():
            dist.all_gather_object(everyones, mine, group=self._peers)
        return everyones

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
    def is_over_nccl(self) -> bool:
        return bool(self._over_nccl)

    @property
    def has_other_users(self) -> bool:
        """Whether code that is not ours has ever run a collective, or made a group."""
        if self.size > 1 and self._made and not self._had_other_users:
            default = self._made[0]
            backends = map(default._get_backend, default._device_types)
            is_used = any(backend._get_sequence_number_for_group() for backend in backends)
            self._had_other_users = is_used or dist.get_pg_count() > len(self._made)
        return self._had_other_users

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


@contextmanager
def _making_patient_threads() -> Iterator[None]:
    """Threads that start meanwhile inherit a policy under which they interrupt no other.

    gloo's thread spins on a lock that a sender holds. Where no core is free, it would interrupt
    that very sender, and a message would take a time slice.
    """
    with ExitStack() as after:
        with suppress(AttributeError, OSError):  # only Linux has the policy
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                after.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _init_alone() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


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

    Those are a task's own. There gloo's plain RuntimeError can be told from the task's by nothing
    but its text.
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
