"""Refuses what will not fit in memory, before the kernel would end the process for it."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

from distsess.errors import InputError

TRIFLE = 2**24
"""Bytes that are not worth asking about."""

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> int:
    """The bytes left under the tightest of the machine's, the container's and `ulimit -v`."""
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return free_to_share()
    return max(0, min(free_to_share(), int(cap - psutil.Process().memory_info().vms)))


def free_to_share() -> int:
    """Among several processes, each of which has a `ulimit` of its own."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # no container, or "max"
        free.append(int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(0, int(min(free)))


def check_room(size: int, what: str) -> None:
    if size > TRIFLE and size > (free := free_memory()):
        raise InputError(f"{what} needs {megabytes(size)} of memory, and {megabytes(free)} is free")


def megabytes(size: int) -> str:
    return f"{size // 10**6:,} MB"
