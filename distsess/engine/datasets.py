"""Opens a task's splits, the same way in the driver and in every worker."""

from collections.abc import Iterable

from torch.utils.data import IterableDataset

from distsess.engine.task import Dataset, Task
from distsess.errors import InputError
from distsess.feed.seeding import seed_generators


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
