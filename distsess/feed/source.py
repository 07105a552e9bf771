"""From a position in the data to a global batch. A source knows nothing of ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from distsess.control.order import Order
from distsess.control.timeline import Progress
from distsess.feed.seeding import generator_states, seed_generators


class Source(Protocol):
    """Its answers depend on its arguments alone, so any process may ask, in any order."""

    def samples(self, start: Progress, size: int) -> list[int]:
        """The numbers of the samples in the batch that starts here."""

    def lengths(self, start: Progress, samples: list[int]) -> Sequence[int] | None:
        """Their relative costs, if those differ."""

    def load(self, start: Progress, samples: list[int], part: int, offsets: Sequence[int]) -> Any:
        """Micro-batch number `part`, which holds the samples at these offsets."""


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


@dataclass
class IndexedSource:
    """A data set with `len` and `[i]`, read in a fixed order."""

    dataset: Any
    order: Order
    seed: int
    collate: Callable[[Any], Any]
    costs: Callable[[Any, Sequence[int]], Sequence[int] | None]
    training: bool = False
    epoch: Epoch | None = None
    _draws: bool | None = None

    def samples(self, start: Progress, size: int) -> list[int]:
        return self.order.samples(start.epoch, start.position, size)

    def lengths(self, start: Progress, samples: list[int]) -> Sequence[int] | None:
        return self.costs(self._dataset_at(start), samples)

    def load(self, start: Progress, samples: list[int], part: int, offsets: Sequence[int]) -> Any:
        dataset, indices = self._dataset_at(start), [samples[offset] for offset in offsets]
        if type(dataset) is TensorDataset and self.collate is default_collate:
            rows = torch.tensor(indices)
            return [tensor[rows] for tensor in dataset.tensors]
        key = (self.seed, int(self.training), start.epoch)
        at_once = _reads_at_once(dataset)
        items = (
            [] if at_once else self._read(indices, [(*key, start.position + n) for n in offsets])
        )
        seed_generators("collate", *key, start.position, part)
        return self.collate(at_once(indices) if at_once else items)

    def _dataset_at(self, start: Progress) -> Any:
        if self.epoch:
            self.epoch.set(start.epoch)
        return self.dataset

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
