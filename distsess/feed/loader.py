"""Reads this rank's part of each batch. It keeps no position: it is told where to start."""

import logging
import time
from collections.abc import Iterator

from distsess.config.keys import BatchConfig
from distsess.control.timeline import Progress, Timeline
from distsess.errors import RunError
from distsess.feed.cut import Dealer, DealtBatch
from distsess.feed.effort import METER
from distsess.feed.loader_pool import LoaderDiedError, LoaderPool


class TrainingBatches:
    """The training batches, read ahead by loader processes if there are any and it is no stream."""

    def __init__(
        self,
        dealer: Dealer,
        timeline: Timeline,
        config: BatchConfig,
        pin: bool,
        max_restarts: int,
    ) -> None:
        self._dealer, self._timeline = dealer, timeline
        self._processes, self._pin = config.loader_workers, pin
        self._max_restarts, self._restarts = max_restarts, 0
        self._pool: LoaderPool | None = None
        self._stream: Iterator[DealtBatch] = iter(())
        self._next: tuple[Progress, int | None] | None = None

    def take(self, start: Progress, budget: int | None, count: int) -> Iterator[DealtBatch]:
        asked = time.perf_counter()
        for batch in self._take(start, budget, count):
            METER.count_batch(time.perf_counter() - asked)
            yield batch
            asked = time.perf_counter()

    def _take(self, start: Progress, budget: int | None, count: int) -> Iterator[DealtBatch]:
        if not self._timeline.has_length:
            yield from self._dealer.read(self._timeline, start, budget, count)
            return
        for _ in range(count):
            batch = self._read(start, budget)
            start = self._timeline.begun(batch.start.after(batch.size))
            budget = budget and budget - batch.size
            self._next = (start, budget)
            yield batch

    def deal_by(self, dealer: Dealer) -> None:
        self.close()
        self._dealer = dealer

    def close(self) -> None:
        pool, self._pool, self._stream, self._next = self._pool, None, iter(()), None
        if pool:
            pool.close()

    def _read(self, start: Progress, budget: int | None) -> DealtBatch:
        while True:
            if (start, budget) != self._next:
                self._open(self._timeline.batches(start, budget))
            try:
                return next(self._stream)
            except LoaderDiedError as death:
                self.close()
                self._count_restart(death)

    def _open(self, places: Iterator[tuple[Progress, int]]) -> None:
        self.close()
        if self._processes:
            self._pool = LoaderPool(self._dealer, self._processes, self._pin)
            self._stream = self._pool.read(places)
        else:
            self._stream = map(self._dealer.__getitem__, places)

    def _count_restart(self, death: LoaderDiedError) -> None:
        self._restarts += 1
        if self._restarts > self._max_restarts:
            raise RunError(
                f"loaders were lost more than cluster.max_restarts ({self._max_restarts}) times. "
                f"The last: {death}. If memory ran out, lower batch.loader_workers."
            ) from None
        logging.getLogger("distsess").warning("Restarting the loaders: %s.", death)
