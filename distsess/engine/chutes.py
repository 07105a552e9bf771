"""Memory that two ranks on one machine share, since TCP costs several times what a copy does.

It has no name in any file system, so a kill leaves nothing, and /dev/shm's size does not matter.
"""

import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_BYTES = 2**27
"""From one rank, over all its chutes. Only what an update sends is ever touched."""
_CACHE_LINE = 64


class Chute:
    """One direction. Both ends ask for the same parcels in the same order, so they agree."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self._taken = memory, 0

    def place_for(self, parcel: Tensor) -> Tensor | None:
        """None if there is no room."""
        start, end = self._taken, self._taken + parcel.nbytes
        if end > len(self._memory):
            return None
        self._taken = end + -end % _CACHE_LINE
        return self._memory[start:end].view(parcel.dtype).view(parcel.shape)

    def clear(self) -> None:
        """Once the receiver has read it all."""
        self._taken = 0


class Chutes(NamedTuple):
    """By the rank at the other end."""

    outgoing: dict[int, Chute]
    incoming: dict[int, Chute]


def open_chutes(me: int, tell_all: Callable[[Any], list[Any]]) -> Chutes:
    """Every rank calls it. Two have chutes if each could open the other's memory."""
    with ExitStack() as files:
        offer = None
        with suppress(AttributeError, OSError):  # only Linux has the means
            name = f"distsess-{secrets.token_hex(16)}"
            files.callback(os.close, file := os.memfd_create(name))
            os.ftruncate(file, MOST_BYTES)
            offer = machine(), Path(f"/proc/{os.getpid()}/fd/{file}"), name
        offers, memory = tell_all(offer), {}
        for rank, other in enumerate(offers):
            with suppress(OSError):
                if offer and other and other[0] == offer[0]:
                    memory[rank] = _mapped(*other[1:])
        reach = tell_all([*memory])  # which also keeps the files open until all have tried

    def chute(source: int, target: int) -> Chute:
        targets = [rank for rank in reach[source] if rank != source]
        size = MOST_BYTES // len(targets) // _CACHE_LINE * _CACHE_LINE
        return Chute(memory[source].narrow(0, targets.index(target) * size, size))

    near = [r for r in memory if r != me and {me, r} <= {*reach[me]} & {*reach[r]}]
    return Chutes({r: chute(me, r) for r in near}, {r: chute(r, me) for r in near})


def machine() -> tuple[object, ...]:
    """Another container counts as another machine."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, *(Path("/proc/self/ns", kind).readlink() for kind in ("pid", "net"))


def _mapped(path: Path, name: str) -> Tensor:
    # Machines that were cloned from one running image have the same boot and namespaces.
    if name not in path.readlink().name:
        raise FileNotFoundError(path)
    with path.open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), MOST_BYTES), dtype=torch.uint8)
