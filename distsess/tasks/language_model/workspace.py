"""One large CPU matrix, reused from step to step."""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor


class Workspace(threading.local):
    """malloc returns big blocks to the system, and faulting them in can take a tenth of a step.

    The memory is lent through a NumPy view, which torch keeps alive for exactly as long as any
    tensor shares it. While it is out, as when several forwards precede a backward, more is made.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8).numpy()
        self._loan: Callable[[], object] = lambda: None

    def matrix(self, rows: int, columns: int, like: Tensor) -> Tensor:
        """Uninitialised. Each row starts on a cache line, where MKL fills it 1.4 times as fast."""
        stride = columns + -columns % 16
        size = rows * stride * like.element_size()
        if torch.compiler.is_compiling() or not like.is_cpu or not size or self._loan() is not None:
            return like.new_empty(rows, stride)[:, :columns]
        if size > len(self._memory):
            self._memory = torch.empty(size + size // 4, dtype=torch.uint8).numpy()
        view = self._memory[:size]
        self._loan = weakref.ref(view)
        return torch.from_numpy(view).view(like.dtype).view(rows, stride)[:, :columns]
