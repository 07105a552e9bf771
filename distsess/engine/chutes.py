"""Memory that two ranks on one machine share, since TCP costs several times what a copy does.

It has no name in any file system, so a kill leaves nothing, and /dev/shm's size does not matter.
"""

import ctypes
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
_MFD_CLOEXEC = 1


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
            files.callback(os.close, file := _memory_file(name))
            os.ftruncate(file, MOST_BYTES)
            offer = machine(), Path(f"/proc/{os.getpid()}/fd/{file}"), name
        offers, pairs = tell_all(offer), {}
        near = [r for r, other in enumerate(offers) if offer and other and other[0] == offer[0]]

        def chute(source: int, target: int) -> Chute:
            targets = [rank for rank in near if rank != source]
            size = MOST_BYTES // len(targets) // mmap.PAGESIZE * mmap.PAGESIZE
            _, path, name = offers[source]
            return Chute(_mapped(path, name, targets.index(target) * size, size))

        for rank in set(near) - {me}:
            with suppress(OSError):
                pairs[rank] = chute(me, rank), chute(rank, me)
        reach = tell_all([*pairs])  # which also keeps the files open until all have tried
    mutual = [rank for rank in pairs if me in reach[rank]]
    return Chutes({r: pairs[r][0] for r in mutual}, {r: pairs[r][1] for r in mutual})


def machine() -> tuple[object, ...]:
    """Another container counts as another machine."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, *(Path("/proc/self/ns", kind).readlink() for kind in ("pid", "net"))


def _memory_file(name: str) -> int:
    """Not `os.memfd_create`, which conda's builds of Python lack."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), "memfd_create")
    return file


def _mapped(path: Path, name: str, start: int, size: int) -> Tensor:
    """No more than is needed, since even untouched memory counts against `ulimit -v`."""
    # Machines that were cloned from one running image have the same boot and namespaces.
    if name not in path.readlink().name:
        raise FileNotFoundError(path)
    with path.open("r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size, offset=start), dtype=torch.uint8)
