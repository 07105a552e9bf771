"""Opens a task's splits, the same way in the driver and in every worker."""

from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from distsess.control.order import Order
from distsess.engine.task import Dataset, Task
from distsess.errors import InputError
from distsess.feed.reading import Reading
from distsess.feed.seeding import seed_generators
from distsess.feed.source import Epoch, IndexedSource, Source, StreamSource
from distsess.feed.stream import Stream
from distsess.feed.stream_reader import Rank, StreamReader

Data = Dataset | Stream
_ALONE = Rank()


def open_datasets(task: Task, splits: Iterable[str]) -> dict[str, Data]:
    """Those of `splits` that the task has."""
    datasets = {}
    for split in splits:
        make = partial(_seeded, task.seed, partial(task.dataset, split))
        if (dataset := make()) is not None:
            datasets[split] = _checked(dataset, f"the {split} split", make)
    return datasets


def open_file(task: Task, read: Callable[[str], Any], path: str) -> Data:
    make = partial(_seeded, task.seed, partial(read, path))
    return _checked(make(), path, make)


def _seeded(seed: int, make: Callable[[], Any]) -> Any:
    # The same seed for each, so that a random split of one data set does not overlap.
    seed_generators("dataset", seed)
    return make()


def _checked(dataset: Any, name: str, make: Callable[[], Any]) -> Data:
    is_stream = isinstance(dataset, Iterable) and not _is_indexed(dataset)
    if is_stream and not isinstance(dataset, DataLoader | Set):
        return Stream(name, make, dataset)
    return checked_dataset(dataset, name)


def _is_indexed(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return indexable and not isinstance(dataset, IterableDataset)


def checked_dataset(dataset: Dataset, name: str) -> Dataset:
    if not _is_indexed(dataset):
        raise InputError(
            f"{name} is a {type(dataset).__name__}; give single samples in a fixed order, as a "
            "data set with len() and [i] does, and not a loader"
        )
    if len(dataset) == 0:
        raise InputError(f"{name} has no samples")
    return dataset


def sizes_of(datasets: Mapping[str, Data]) -> dict[str, int | None]:
    """A stream's own `len()` is never asked, since it is often a guess."""
    return {name: None if isinstance(d, Stream) else len(d) for name, d in datasets.items()}


def for_a_trial(data: Data, count: int, seed: int) -> Dataset:
    """Something to index, with at least `count` samples if the data have that many."""
    if isinstance(data, Stream):
        return checked_dataset([*Reading(data, seed, epoch=1).up_to(count)], data.name)
    return data


def source_of(
    task: Task,
    data: Data,
    seed: int,
    shuffle: int | None = None,
    training: bool = False,
    epoch: Epoch | None = None,
    rank: Rank = _ALONE,
) -> Source:
    """`shuffle` seeds the order. With `epoch`, the data are told of each."""
    is_default = getattr(task.collate, "__func__", None) is Task.collate
    collate = default_collate if is_default else task.collate
    if isinstance(data, Stream):
        reader = StreamReader(data, seed, rank, training, told=epoch is not None)
        return StreamSource(reader, data.name, seed, collate, task.lengths, training)
    order = Order(len(data), shuffle)
    return IndexedSource(data, order, seed, collate, task.lengths, training, epoch)
