"""Times this process's own part in training: reading, and forward passes.

Backward passes are left out, since that is where a quick rank waits for a slow one.
"""

import os
import socket
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from distsess.control.stragglers import Effort
from distsess.store import SAVING

if TYPE_CHECKING:
    import torch

PERIOD_SECONDS = 10.0
_FEWEST_BATCHES = 3


class Meter:
    """The training thread feeds it, and any other may read `last`."""

    def __init__(self) -> None:
        self.last: Effort | None = None
        self._on_gpu: deque[tuple[Any, Any]] = deque()
        self._start: Any = None
        self._counts = False
        self._since, self._seconds = time.perf_counter(), 0.0
        self._batches = self._parts = self._samples = 0

    def count_batch(self, seconds: float) -> None:
        """It took this long to read."""
        elapsed = time.perf_counter() - self._since
        if elapsed >= PERIOD_SECONDS and self._batches >= _FEWEST_BATCHES:
            period = self.last.period + 1 if self.last else 0
            sums = self._seconds, self._parts, self._samples
            self.last = Effort(socket.gethostname(), os.getpid(), period, elapsed, *sums)
            self._since, self._seconds = self._since + elapsed, 0.0
            self._batches = self._parts = self._samples = 0
        self._batches += 1
        self._counts = not SAVING.is_set()  # rank 0's writer slows it through no fault of its host
        self._seconds += seconds * self._counts

    def start(self, samples: int, device: "torch.device", timed: bool) -> None:
        """A micro-batch's forward pass begins."""
        if self._counts:
            self._parts += 1
            self._samples += samples
        if self._counts and timed:
            self._device = device
            self._start = self._gpu_mark() if device.type == "cuda" else time.perf_counter()

    def stop(self) -> None:
        """Does nothing the second time. A GPU's marks are read once it has passed them."""
        start, self._start = self._start, None
        if isinstance(start, float):
            self._seconds += time.perf_counter() - start
        elif start is not None:
            self._on_gpu.append((start, self._gpu_mark()))
            while self._on_gpu and self._on_gpu[0][1].query():
                start, end = self._on_gpu.popleft()
                self._seconds += start.elapsed_time(end) / 1000

    def _gpu_mark(self) -> Any:
        import torch  # the command line loads this module, and must not wait for torch

        mark = torch.cuda.Event(enable_timing=True)
        mark.record(torch.cuda.current_stream(self._device))
        return mark


METER = Meter()
