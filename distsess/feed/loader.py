"""Reads this rank's part of each batch. It keeps no position: it is told where to start."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import Subset, TensorDataset

from distsess.config.keys import BatchConfig
from distsess.control.order import Order
from distsess.control.timeline import Progress, Timeline
from distsess.engine.group import Group
from distsess.engine.task import Dataset, Task
from distsess.errors import RunError
from distsess.feed.cut import count_parts, cut, share
from distsess.feed.loader_pool import LoaderDiedError, LoaderPool
from distsess.feed.seeding import generator_states, seed_generators


class Batch(NamedTuple):
    start: Progress
    size: int
    parts: int
    """Micro-batches over all ranks."""
    mine: dict[int, Any]
    """This rank's micro-batches by index."""
    idle: bool = False
    """This rank has no share, and `mine` repeats another's so that collectives line up."""
    holders: Sequence[int] = (0,)
    """The rank that has each micro-batch."""
    offsets: Sequence[Sequence[int]] = ()
    """Where each micro-batch's samples stand in the batch."""
    idlers: Sequence[int] = ()
    """All the ranks that are `idle`."""


@dataclass
class SplitReader:
    """One split of a task's data, read in a fixed order."""

    task: Task
    dataset: Dataset
    order: Order
    seed: int
    micro_size: int | None
    group: Group
    purpose: Literal["train", "evaluate", "predict"]
    smallest_part: int = 1
    epoch: "Epoch | None" = None
    _draws: bool | None = None

    @property
    def training(self) -> bool:
        return self.purpose == "train"

    def __getitem__(self, place: tuple[Progress, int]) -> Batch:
        start, size = place
        if self.epoch:
            self.epoch.set(start.epoch)
        rank, workers = self.group.rank, self.group.size
        samples = self.order.samples(start.epoch, start.position, size)
        parts = count_parts(size, self.micro_size, workers, self.smallest_part)
        may_reorder = parts > 1 and self.purpose != "predict"
        lengths = self.task.lengths(self.dataset, samples) if may_reorder else None
        offsets = cut(size, parts, lengths)
        # Evaluation rotates the shares, so that small batches still keep every rank busy.
        turn = 0 if self.training else start.updates
        indices = share(parts, (rank + turn) % workers, workers)
        holders = [(part * workers // parts - turn) % workers for part in range(parts)]
        idle = self.training and not indices
        mine = {i: self._load(start, i, samples, offsets[i]) for i in ([0] if idle else indices)}
        idlers = sorted({*range(workers)} - {*holders}) if self.training else ()
        return Batch(start, size, parts, mine, idle, holders, offsets, idlers)

    def _load(self, start: Progress, part: int, samples: list[int], offsets: Sequence[int]) -> Any:
        dataset, indices = self.dataset, [samples[offset] for offset in offsets]
        if type(dataset) is TensorDataset and type(self.task).collate is Task.collate:
            rows = torch.tensor(indices)
            return [tensor[rows] for tensor in dataset.tensors]
        key = (self.seed, int(self.training), start.epoch)
        at_once = _reads_at_once(dataset)
        items = (
            [] if at_once else self._read(indices, [(*key, start.position + n) for n in offsets])
        )
        seed_generators("collate", *key, start.position, part)
        return self.task.collate(at_once(indices) if at_once else items)

    def _read(self, indices: list[int], keys: list[tuple[int, ...]]) -> list[Any]:
        """Seeds each sample from its position, so augmentation does not depend on the cut.

        Seeding costs more than reading a row, so it is skipped for as long as nothing is drawn.
        """
        if self._draws is False:
            before = generator_states()
            items = [self.dataset[index] for index in indices]
            if generator_states() == before:
                return items
            self._draws = True
        items = []
        for index, key in zip(indices, keys, strict=True):
            seed_generators("sample", *key)
            seeded = None if self._draws else generator_states()
            items.append(self.dataset[index])
            self._draws = self._draws or generator_states() != seeded
        return items


def _reads_at_once(dataset: Any) -> Callable[[list[int]], Any] | None:
    """A `Subset` always offers to, but may then read one by one, with no seed for each sample."""
    if isinstance(dataset, Subset) and not _reads_at_once(dataset.dataset):
        return None
    return getattr(dataset, "__getitems__", None)


@dataclass
class Epoch:
    """What the training set was last told. Evaluating that set always reads it as in epoch 1."""

    dataset: Any
    seed: int
    number: int = 0

    def set(self, number: int) -> None:
        if number != self.number and hasattr(self.dataset, "set_epoch"):
            seed_generators("epoch", self.seed, number)
            self.dataset.set_epoch(number)
        self.number = number


class TrainingBatches:
    """The stream of training batches, read ahead by loader processes if there are any."""

    def __init__(
        self,
        reader: SplitReader,
        timeline: Timeline,
        config: BatchConfig,
        pin: bool,
        max_restarts: int,
    ) -> None:
        self._reader, self._timeline = reader, timeline
        self._processes, self._pin = config.loader_workers, pin
        self._max_restarts, self._restarts = max_restarts, 0
        self._pool: LoaderPool | None = None
        self._stream: Iterator[Batch] = iter(())
        self._next: tuple[Progress, int | None] | None = None

    def take(self, start: Progress, budget: int | None, count: int) -> Iterator[Batch]:
        for _ in range(count):
            batch = self._read(start, budget)
            start = self._timeline.begun(batch.start.after(batch.size))
            budget = budget and budget - batch.size
            self._next = (start, budget)
            yield batch

    def close(self) -> None:
        pool, self._pool, self._stream, self._next = self._pool, None, iter(()), None
        if pool:
            pool.close()

    def _read(self, start: Progress, budget: int | None) -> Batch:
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
            self._pool = LoaderPool(self._reader, self._processes, self._pin)
            self._stream = self._pool.read(places)
        else:
            self._stream = map(self._reader.__getitem__, places)

    def _count_restart(self, death: LoaderDiedError) -> None:
        self._restarts += 1
        if self._restarts > self._max_restarts:
            raise RunError(
                f"loaders were lost more than cluster.max_restarts ({self._max_restarts}) times. "
                f"The last: {death}. If memory ran out, lower batch.loader_workers."
            ) from None
        logging.getLogger("distsess").warning("Restarting the loaders: %s.", death)
