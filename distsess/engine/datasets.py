"""Opens a task's splits, the same way in the driver and in every worker."""

from collections.abc import Iterable

from torch.utils.data import IterableDataset, default_collate

from distsess.control.order import Order
from distsess.engine.task import Dataset, Task
from distsess.errors import InputError
from distsess.feed.seeding import seed_generators
from distsess.feed.source import Epoch, IndexedSource, Source


def open_datasets(task: Task, splits: Iterable[str]) -> dict[str, Dataset]:
    """Those of `splits` that the task has."""
    datasets = {}
    for split in splits:
        # The same seed for each, so that a random split of one data set does not overlap.
        seed_generators("dataset", task.seed)
        if (dataset := task.dataset(split)) is not None:
            datasets[split] = checked_dataset(dataset, f"the {split} split")
    return datasets


def checked_dataset(dataset: Dataset, name: str) -> Dataset:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, IterableDataset):
        raise InputError(
            f"{name} is a {type(dataset).__name__}; an exact resume needs a data set with len() "
            "and [i], not a loader or a stream"
        )
    if len(dataset) == 0:
        raise InputError(f"{name} has no samples")
    return dataset


def source_of(
    task: Task,
    dataset: Dataset,
    order: Order,
    seed: int,
    training: bool = False,
    epoch: Epoch | None = None,
) -> Source:
    is_default = getattr(task.collate, "__func__", None) is Task.collate
    collate = default_collate if is_default else task.collate
    return IndexedSource(dataset, order, seed, collate, task.lengths, training, epoch)
