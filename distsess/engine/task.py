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
    """A model, its data and a way to measure one against the other.

    Only `model`, `dataset` and `measure` are required. A task is prepared once, then pickled to
    each worker, which calls `dataset` and `model` itself. So keep data and open files off `self`.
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
        """Returns a new model. The generators are seeded, so the seed decides its weights."""

    @abstractmethod
    def dataset(self, split: str) -> Dataset | Iterable[Any] | None:
        """Opens one split of the data. Each split gets the same seed.

        Args:
            split: `"train"`, `"validation"`, `"test"`, or a name in `validation.monitor`.

        Returns:
            Anything with `len()` and `[i]`, or None if there is no such split. What can only be
                iterated over is a stream, and is asked for again for each pass over it.
        """

    @abstractmethod
    def measure(self, model: Any, batch: Any) -> Mapping[str, "Sum | Rows"]:
        """Measures the model on one micro-batch, in training and in evaluation.

        Args:
            model: What `model` returned. `model.training` says whether this is training.
            batch: What `collate` returned, with its tensors on the model's device.

        Returns:
            A `Sum` or `Rows` for each name. `"loss"` is a required `Sum`, and is trained on.
        """

    def prepare(self) -> None:  # noqa: B027
        """Downloads data and fits `assets`, once in each `train`, before the workers start.

        On a resume, `assets` already holds what was stored. `load` does not call it.
        """

    def _fit_new_outputs(self) -> None:  # noqa: B027
        """For a new head: replaces whatever in another run's assets describes the old one."""

    def _one_epoch_defaults(self, train: Any) -> Mapping[str, Any]:
        """What replaces some of `defaults` in a run that reads these data at most once."""
        return {}

    def files(self) -> Sequence[str]:
        """Returns the input files. A resume compares their content, so they may move.

        The files under the keys `task.train`, `task.validation` and `task.test` need no listing.
        """
        return ()

    def defaults(self) -> Mapping[str, Any]:
        """Returns configuration to use where the user gives none. It is called after `prepare`.

        It is nested as `Config` takes it: `{"validation": {"metric": "accuracy"}}`.
        """
        return {}

    def collate(self, samples: Any) -> Any:
        """Joins samples into a micro-batch. The default is torch's `default_collate`.

        Args:
            samples: A list of samples, or what the data set's `__getitems__` returned.

        Returns:
            The `batch` for `measure` and `predict`. Its tensors are then moved to the device.
        """
        return default_collate(samples)

    def lengths(self, dataset: Any, indices: Sequence[int]) -> Sequence[int] | None:
        """Tells the cost of samples, so that workers can be dealt equal loads.

        Args:
            dataset: The split's data set. For a stream, the list of one batch's samples.
            indices: The samples of one batch.

        Returns:
            A relative cost for each, such as its number of tokens, or None if all are alike.
        """
        return None

    def summarize(self, sums: Mapping[str, Any]) -> dict[str, float]:
        """Turns sums into metrics, such as a perplexity. The default is `metrics.summarize`.

        Args:
            sums: What `measure` returned, added over all micro-batches and workers. `Rows` are
                there in evaluation only.

        Returns:
            A number for each metric. These are reported, and `validation.metric` names one.
        """
        return metrics.summarize(sums)

    def optimizer(self, model: Any) -> Any:
        """Chooses what trains `model`. Schedules and annealing scale every group's rate.

        Returns:
            Parameter groups for the configured optimiser, an optimiser of your own, or a list of
                optimisers that all step on the one loss. None gives the configured optimiser all
                the parameters.
        """
        return None

    def sharded_blocks(self, model: Any) -> Iterable[torch.nn.Module] | None:
        """With `cluster.sharding`, chooses the modules whose weights are gathered as they run.

        Returns:
            Modules of `model`, all of which every micro-batch must run. None takes the entries of
                the model's outermost lists.
        """
        return None

    def read(self, path: str) -> Dataset | Iterable[Any]:
        """Opens the file that `distsess evaluate` or `predict` was given with `--data`.

        Returns:
            A data set or stream, as `dataset` does.

        Raises:
            InputError: Always, unless you override it.
        """
        raise InputError(f"--data: {type(self).__name__} needs a read(path) method to open {path}")

    def predict(self, model: Any, batch: Any) -> Any:
        """Gives the outputs of `distsess predict` and of the MLflow model for one micro-batch.

        The default is `model(batch[0])` for a tuple or list, and otherwise `model(batch)`.

        Returns:
            A tensor or list with one entry for each sample, or a mapping of names to those.
        """
        return model(batch[0] if isinstance(batch, tuple | list) else batch)
