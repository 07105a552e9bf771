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
    used, free = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(cap - used.vms)
    with suppress(OSError, ValueError):  # no container, or "max"
        free.append(int(_CONTAINER_LIMIT.read_text()) - used.rss)
    return max(0, int(min(free)))


def check_room(size: int, what: str) -> None:
    if size > TRIFLE and size > (free := free_memory()):
        raise InputError(f"{what} needs {megabytes(size)} of memory, and {megabytes(free)} is free")


def megabytes(size: int) -> str:
    return f"{size // 10**6:,} MB"
