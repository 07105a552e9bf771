"""Reads this rank's part of each batch. It keeps no position: it is told where to start."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from distsess.control.config import BatchConfig
from distsess.control.order import Order
from distsess.control.timeline import Progress, Timeline
from distsess.engine.cut import count_parts, cut, share
from distsess.engine.group import Group
from distsess.engine.seeding import generator_states, seed_generators
from distsess.engine.task import Dataset, Task


class Batch(NamedTuple):
    start: Progress
    size: int
    parts: int
    """Micro-batches over all ranks."""
    mine: dict[int, Any]
    """This rank's micro-batches by index."""
    idle: bool = False
    """This rank has no share, and `mine` repeats another's so that collectives line up."""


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
        seat = rank if self.training else (rank + start.updates) % workers
        indices = share(parts, seat, workers)
        idle = self.training and not indices
        mine = {i: self._load(start, i, samples, offsets[i]) for i in ([0] if idle else indices)}
        return Batch(start, size, parts, mine, idle)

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
    number: int = 0

    def set(self, number: int) -> None:
        if number != self.number and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(number)
        self.number = number


class TrainingBatches:
    """The stream of training batches, read ahead by loader processes if there are any."""

    def __init__(
        self, reader: SplitReader, timeline: Timeline, config: BatchConfig, pin: bool
    ) -> None:
        self._reader, self._timeline = reader, timeline
        self._processes, self._pin = config.loader_workers, pin
        self._stream: Iterator[Batch] = iter(())
        self._next: tuple[Progress, int | None] | None = None

    def take(self, start: Progress, budget: int | None, count: int) -> Iterator[Batch]:
        if (start, budget) != self._next:
            self._stream = self._open(self._timeline.batches(start, budget))
        for _ in range(count):
            batch = next(self._stream)
            budget = budget and budget - batch.size
            self._next = (self._timeline.begun(batch.start.after(batch.size)), budget)
            yield batch

    def close(self) -> None:
        """Dropping torch's iterator is what ends its processes."""
        self._stream, self._next = iter(()), None

    def _open(self, places: Iterator[tuple[Progress, int]]) -> Iterator[Batch]:
        if not self._processes:
            return map(self._reader.__getitem__, places)
        loader: DataLoader[Batch] = DataLoader(
            self._reader,  # type: ignore[arg-type]
            sampler=places,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._processes,
            pin_memory=self._pin,
            worker_init_fn=_ignore_stop_signals,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )
        return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(_: int) -> None:
    """A signal to every process must not kill the loaders before the trainer has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
