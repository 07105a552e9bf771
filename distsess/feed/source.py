"""From a position in the data to a global batch. A source knows nothing of ranks."""

import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from distsess.control.order import Order
from distsess.control.timeline import Progress, Timeline
from distsess.errors import InputError
from distsess.feed.reading import PROOF
from distsess.feed.seeding import generator_states, seed_generators
from distsess.feed.stream_reader import StreamReader


class BatchPlace(NamedTuple):
    """Where a batch lies."""

    start: Progress
    size: int
    ends_stream: bool = False


class Source(Protocol):
    """Its answers depend on its arguments alone.

    Any process may ask an indexed one, in any order. Of a stream's, all ranks ask for `places`
    together, and then only for the samples in those.
    """

    def places(
        self, timeline: Timeline, start: Progress, budget: int | None, count: int
    ) -> Iterator[BatchPlace]:
        """The next `count` batches, or fewer if the budget or a stream's epoch ends."""

    def settle(self, position: int) -> None:
        """The samples before this position are done with."""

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

    def places(
        self, timeline: Timeline, start: Progress, budget: int | None, count: int
    ) -> Iterator[BatchPlace]:
        return (BatchPlace(*place) for place in islice(timeline.batches(start, budget), count))

    def settle(self, position: int) -> None:
        pass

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


@dataclass
class StreamSource:
    """A stream, in its own order. Every rank reads all of it, and so finds the same batches."""

    reader: StreamReader
    name: str
    seed: int
    collate: Callable[[Any], Any]
    costs: Callable[[Any, Sequence[int]], Sequence[int] | None]
    training: bool = False

    def places(
        self, timeline: Timeline, start: Progress, budget: int | None, count: int
    ) -> Iterator[BatchPlace]:
        self.reader.go_to(start)
        for left, (at, size) in zip(
            range(count, 0, -1), timeline.batches(start, budget), strict=False
        ):
            if left == min(count, -(-PROOF // size)):  # the last that a snapshot could then use
                self.reader.take_bookmark()
            # Just far enough to tell whether another batch follows.
            enough = max(size + timeline.fewest(at.after(size)), timeline.fewest(at))
            found = self.reader.read_to(at.position + enough) - at.position
            if found < timeline.fewest(at):
                if not at.position:
                    raise InputError(self._too_short(at, found, timeline.fewest(at)))
                return  # an amendment has moved the end
            is_last = found < size + timeline.fewest(at.after(size))
            yield BatchPlace(at, min(size, found), is_last)
            if is_last:
                return

    def settle(self, position: int) -> None:
        self.reader.settle(position)

    def samples(self, start: Progress, size: int) -> list[int]:
        return list(range(start.position, start.position + size))

    def lengths(self, start: Progress, samples: list[int]) -> Sequence[int] | None:
        return self.costs([*map(self.reader.sample, samples)], range(len(samples)))

    def load(self, start: Progress, samples: list[int], part: int, offsets: Sequence[int]) -> Any:
        items = [self.reader.sample(samples[offset]) for offset in offsets]
        seed_generators("collate", self.seed, int(self.training), start.epoch, start.position, part)
        # `collate` often pops a label, and a diagnosis needs the same sample again.
        return self.collate(
            [copy.copy(item) if isinstance(item, MutableMapping) else item for item in items]
        )

    def _too_short(self, start: Progress, found: int, size: int) -> str:
        if found:
            return (
                f"batch.size: {size} is more than the {found} training samples, so drop_last would "
                "leave none"
            )
        later = f" in epoch {start.epoch}. Have it begin anew, or lower stop.max_epochs"
        return f"{self.name} has no samples{later if start.epoch > 1 else ''}"


def _reads_at_once(dataset: Any) -> Callable[[list[int]], Any] | None:
    """A `Subset` always offers to, but may then read one by one, with no seed for each sample."""
    if isinstance(dataset, Subset) and not _reads_at_once(dataset.dataset):
        return None
    return getattr(dataset, "__getitems__", None)
