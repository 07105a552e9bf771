"""Large blocks of host memory, without the cost of faulting them in page by page."""

import math
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

_CACHE_LINE = 64
_HUGE_PAGES_FROM = 2**22
_TOUCHED_AT_ONCE = 2**25


class Reserve:
    """malloc returns big blocks to the system, and faulting one in costs more than filling it.

    Every array and tensor that shares a loan keeps it alive, so the block knows when it is free.
    While it is out, a borrower gets new memory.
    """

    def __init__(self, headroom: float = 0.0) -> None:
        self._headroom = headroom
        self._memory = _aligned(0)
        self._loan: Callable[[], object] = lambda: None
        self._toucher: threading.Thread | None = None
        self._is_wanted = threading.Event()

    def prepare(self, size: int) -> None:
        """Before the first loan, of about `size` bytes, has another thread fault them in."""
        if not len(self._memory) and size >= _HUGE_PAGES_FROM:
            self._memory = _aligned(size + size // 16)  # what is never touched takes no room
            arguments = self._memory[:size], self._is_wanted
            self._toucher = threading.Thread(target=_touch, args=arguments, daemon=True)
            self._toucher.start()

    def stop_preparing(self) -> None:
        if self._toucher:
            self._is_wanted.set()
            self._toucher.join()

    def lend(self, size: int) -> NDArray[np.uint8]:
        """`size` uninitialised bytes that start on a cache line."""
        self.stop_preparing()
        if self._loan() is not None:
            return _aligned(size)
        if size > len(self._memory):
            self._memory = _aligned(size + int(size * self._headroom))
        # A view of a plain slice would refer to the block, and let the loan die.
        loan = np.frombuffer(self._memory.data, np.uint8, size)
        self._loan = weakref.ref(loan)
        return loan


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `torch.empty`, but a large one on the host is in huge pages, and cannot be resized."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGES_FROM:
        return torch.empty(*shape, dtype=dtype, device=device)
    return torch.from_numpy(_aligned(size)).view(dtype).view(*shape)


def _touch(memory: NDArray[np.uint8], is_wanted: threading.Event) -> None:
    for start in range(0, len(memory), _TOUCHED_AT_ONCE):
        if is_wanted.is_set():
            return
        memory[start : start + _TOUCHED_AT_ONCE : mmap.PAGESIZE] = 0  # NumPy lets go of the GIL


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + _CACHE_LINE, np.uint8)  # NumPy asks for huge pages; torch does not
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its values in order, as bytes. They are its own memory if that holds them so."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # With one element or none, a contiguous tensor may have any stride, which `view` refuses.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
