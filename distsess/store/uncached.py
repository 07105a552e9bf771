"""A file whose large writes go straight to a local disk, past the kernel's cache.

A snapshot is synced at once and seldom read. Finding cache pages for it and filling them would be
most of the writer's work, and would push the training data out.
"""

import errno
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_LEAST_BYTES, _BYTES_AT_ONCE = 2**20, 2**23
_PAGE = os.sysconf("SC_PAGE_SIZE")


class UncachedFile(io.BufferedRandom):
    """As `path.open("w+b")`. It still has to be synced."""

    def __init__(self, path: Path) -> None:
        self._direct: int | None = None
        super().__init__(io.FileIO(path, "w+"))
        with suppress(OSError):  # a container may not let us ask, or a file system may refuse
            if _is_on_a_local_disk(path):
                self._direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
        memory = np.empty(_BYTES_AT_ONCE + _PAGE, np.uint8)
        self._aligned = memory[-memory.ctypes.data % _PAGE :][:_BYTES_AT_ONCE]

    def write(self, data: Any) -> int:
        if self._direct is None or memoryview(data).nbytes < _LEAST_BYTES:
            return super().write(data)
        whole, start = np.frombuffer(data, np.uint8), self.tell()
        done = super().write(whole[: -start % _PAGE].data)
        self.flush()
        while size := min(_BYTES_AT_ONCE, (len(whole) - done) // _PAGE * _PAGE):
            self._aligned[:size] = whole[done : done + size]
            try:
                written = os.pwrite(self._direct, self._aligned[:size].data, start + done)
            except OSError as error:
                if error.errno != errno.EINVAL:  # which a disk with larger blocks gives
                    raise
                break
            done += written
            if written < size:  # the plain write of the rest says why
                break
        self.seek(start + done)
        return done + super().write(whole[done:].data)

    def close(self) -> None:
        direct, self._direct = self._direct, None
        try:
            super().close()
        finally:
            if direct is not None:
                os.close(direct)


def _is_on_a_local_disk(path: Path) -> bool:
    """Over a network, the cache hides the wait for each write. Only Linux has this folder."""
    device = path.stat().st_dev
    return Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").exists()
