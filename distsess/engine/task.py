"""What a user writes: a model, its data and how to measure one against the other."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.utils.data import default_collate

from distsess.control.sums import Sum
from distsess.engine import metrics
from distsess.errors import InputError

if TYPE_CHECKING:
    from distsess.engine.across import Rows


class Dataset(Protocol):
    """Random access to samples, like a torch `Dataset`.

    As in torch, `__getitems__(indices)` is used if present, and its result goes to `collate`; it
    is seeded by micro-batch. `set_epoch(epoch)`, if present, is called before training reads,
    and must not change the length.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Task(ABC):
    """Only `model`, `dataset` and `measure` are required.

    A task is prepared once, then pickled to each worker, which calls `dataset` and `model` itself.
    """

    seed: int = 0
    """The run's seed. It is set before `prepare`."""

    _holds_out = False
    """Whether the validation rows are drawn from the training file by their position."""

    _spares_frozen_weights = False
    """Whether nothing in the task ever writes to a frozen weight, or thaws one."""

    @cached_property
    def assets(self) -> dict[str, Any]:
        """What `prepare` fitted, such as a vocabulary, as JSON-like data.

        Every snapshot holds it, and it is put back on resume and on load.
        """
        return {}

    @abstractmethod
    def model(self) -> torch.nn.Module:
        """A new model. The generators are seeded, so its initial weights follow from the seed."""

    @abstractmethod
    def dataset(self, split: str) -> Dataset | Iterable[Any] | None:
        """The "train", "validation" or "test" data, or None if there is none.

        What can only be iterated over is a stream, and is asked for again for each pass over it.
        """

    @abstractmethod
    def measure(self, model: Any, batch: Any) -> Mapping[str, "Sum | Rows"]:
        """Named sums over one micro-batch, with their counts. "loss" is trained on."""

    def prepare(self) -> None:  # noqa: B027
        """Runs once before workers start: download data and fit `assets`. Not run on load."""

    def _fit_new_outputs(self) -> None:  # noqa: B027
        """For a new head: replaces whatever in another run's assets describes the old one."""

    def _one_epoch_defaults(self, train: Any) -> Mapping[str, Any]:
        """What replaces some of `defaults` in a run that reads these data at most once."""
        return {}

    def files(self) -> Sequence[str]:
        """The input files. A resume compares these by content, so they may move but not change."""
        return ()

    def defaults(self) -> Mapping[str, Any]:
        """Configuration to use where the user gives none. It is read after `prepare`."""
        return {}

    def collate(self, samples: Any) -> Any:
        """Joins samples into a micro-batch. Its tensors are then moved to the device."""
        return default_collate(samples)

    def lengths(self, dataset: Any, indices: Sequence[int]) -> Sequence[int] | None:
        """The relative cost of each sample, so that workers can be dealt equal loads.

        For a stream, `dataset` is the list of one batch's samples.
        """
        return None

    def summarize(self, sums: Mapping[str, Any]) -> dict[str, float]:
        """Metrics from sums that are already added over all workers. The default takes means."""
        return metrics.summarize(sums)

    def optimizer(self, model: Any) -> Any:
        """Your own optimiser, a list of them, or parameter groups for the configured one.

        None gives that all the parameters. Schedules and annealing scale every rate.
        """
        return None

    def sharded_blocks(self, model: Any) -> Iterable[torch.nn.Module] | None:
        """With `cluster.sharding`: the modules whose weights are gathered only while they run.

        Every micro-batch must run them all. None takes the entries of the model's outermost lists.
        """
        return None

    def read(self, path: str) -> Dataset | Iterable[Any]:
        """The data in a file given with `--data`."""
        raise InputError(f"--data: {type(self).__name__} needs a read(path) method to open {path}")

    def predict(self, model: Any, batch: Any) -> Any:
        """One output for each sample: a tensor or list, or a mapping of names to those."""
        return model(batch[0] if isinstance(batch, tuple | list) else batch)
