"""A run's result, opened for use."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from distsess.config.keys import Config, Named
from distsess.config.text import flattened
from distsess.control.commands import whole_pass
from distsess.control.plan import Plan
from distsess.control.sums import Sum
from distsess.control.timeline import Progress
from distsess.control.weights import Weights
from distsess.engine.across import SeveralMicroBatchesError
from distsess.engine.datasets import Data, open_datasets, open_file, sizes_of, source_of
from distsess.engine.devices import local_device
from distsess.engine.entries import outlined, stream_into
from distsess.engine.measurer import Measurer, whole_batch
from distsess.engine.outline import stand_in_model
from distsess.engine.task import Task
from distsess.engine.weights import misfits
from distsess.errors import InputError
from distsess.feed.cut import Dealer, DealtBatch
from distsess.feed.seeding import borrowed_generators
from distsess.feed.stream import Stream
from distsess.redaction import HIDDEN, is_secret
from distsess.store.record import RunRecord, with_candidate
from distsess.store.snapshot import Snapshot
from distsess.tasks.protocols import ReadsForPrediction
from distsess.tasks.registry import BUILT_IN, build_task

T = TypeVar("T")


@dataclass(frozen=True)
class Evaluation:
    samples: int
    metrics: dict[str, float]
    counts: dict[str, float]


@dataclass
class LoadedRun:
    task: Task
    config: Config
    _measurer: Measurer

    @property
    def model(self) -> torch.nn.Module:
        return self._measurer.model

    def _to_evaluate(self, data: str | None) -> tuple[Data, int | None]:
        """With the most samples to read. A split's stream may be endless, so it keeps its limit."""
        if data is not None:
            return open_file(self.task, self.task.read, data), None
        for split in ("test", "validation"):
            for found in open_datasets(self.task, [split]).values():
                most = getattr(self.config, split).max_samples
                return found, most if isinstance(found, Stream) else None
        raise InputError("the task has no test or validation data; pass --data FILE")

    def batches(self, dataset: Data) -> Iterator[Any]:
        for batch in self._read(dataset):
            yield from map(self._measurer.placed, batch.mine.values())

    def evaluate(self, data: str | None) -> Evaluation:
        dataset, most = self._to_evaluate(data)
        try:
            batches = self._measurer.evaluate(self._read(dataset, most))
        except SeveralMicroBatchesError:  # several workers shared each batch in training
            batches = self._measurer.evaluate(self._read(dataset, most, whole=True))
        sums = whole_pass(steps := list(map(whole_batch, batches)))
        metrics = {name: float(value) for name, value in self.task.summarize(sums).items()}
        counts = {
            name: _whole(each.count)
            for name, each in sums.items()
            if name in metrics and isinstance(each, Sum)
        }
        return Evaluation(sum(step.samples for step in steps), metrics, counts)

    def predict(self, data: str) -> Iterator[dict[str, Any]]:
        task = self.task
        read = task.read_for_prediction if isinstance(task, ReadsForPrediction) else task.read
        yield from self.outputs(open_file(self.task, read, data))

    def outputs(self, dataset: Data, autocast: bool = True) -> Iterator[dict[str, Any]]:
        for batch in self._read(dataset):
            for part, inputs in batch.mine.items():
                with torch.no_grad(), self._measurer.autocast() if autocast else nullcontext():
                    outputs = self.task.predict(self.model, self._measurer.placed(inputs))
                yield _one_each(outputs, len(batch.offsets[part]))

    def _read(
        self, dataset: Data, most: int | None = None, whole: bool = False
    ) -> Iterator[DealtBatch]:
        """All of `dataset`, or its first `most`, in order."""
        config = self.config.updated({"test": {"max_samples": None}})
        timeline = Plan(config, sizes_of({"test": dataset})).evaluation("test")
        source = source_of(self.task, dataset, self.task.seed)
        dealer = Dealer(source, "predict", None if whole else config.batch.micro_size)
        return dealer.read(timeline, Progress(), most or timeline.samples, sys.maxsize)


@dataclass(frozen=True)
class StoredRun:
    """A candidate whose model is not built, and whose tensors are not read."""

    task: Task
    config: Config
    progress: Progress
    weights: Weights

    def load(self, device: str = "auto") -> LoadedRun:
        measurer = Measurer(self.task, self.config, self.task.seed, local_device(device)).eval()
        stream_into(measurer.model, self.weights)
        return LoadedRun(self.task, self.config, measurer)

    def with_stand_ins(self) -> LoadedRun:
        """Its outputs are of the right kinds, and mean nothing."""
        seed, cpu = self.task.seed, torch.device("cpu")
        measurer = Measurer(self.task, self.config, seed, cpu, build=stand_in_model).eval()
        self.check_fit(measurer.model)
        return LoadedRun(self.task, self.config, measurer)

    def check_fit(self, model: torch.nn.Module) -> None:
        if found := misfits(model, outlined(self.weights)):
            listed = "".join(f"\n  {name}: {why}" for name, why in found.items())
            raise InputError(f"the task's model does not fit the stored weights:{listed}")


def load(run: str | Path, task: Task | str | None = None) -> torch.nn.Module:
    """Opens a run's candidate, its best state so far. The run may still be training.

    Args:
        run: The run folder, or its `s3://` URI.
        task: For a run of your own task, that task again: an object, or `module:Class`, which gets
            the recorded arguments. Code is never imported because a stored file names it.

    Returns:
        The task's model with the candidate's weights, on the CPU and in evaluation mode.

    Raises:
        InputError: There is no run or no candidate yet, `task` is needed, or its model does not
            fit the stored weights.
    """
    with borrowed_generators():
        return open_candidate(str(run), task, device="cpu").model


def open_candidate(run: str, task: Task | str | None = None, device: str = "auto") -> LoadedRun:
    return with_stored_run(run, task, lambda stored: stored.load(device))


def with_stored_run(run: str, task: Task | str | None, use: Callable[[StoredRun], T]) -> T:
    """`use` may be called again: a live run can replace its candidate while that is being read."""

    def opened(record: RunRecord, snapshot: Snapshot) -> T:
        # The record knows where the data lay at the last start, which the snapshot may not.
        return use(open_snapshot(replace(snapshot, config=record.config), task))

    return with_candidate(run, opened)


def open_snapshot(snapshot: Snapshot, task: Task | str | None = None) -> StoredRun:
    config = Config(**snapshot.config).updated({"compile": False})
    task = task if isinstance(task, Task) else _recorded_task(config.task, task)
    task.seed, task.assets = Plan(config, {}).seed, snapshot.assets
    return StoredRun(task, config, snapshot.progress, snapshot.weights)


def _recorded_task(recorded: Named | None, name: str | None) -> Task:
    """Code is imported only when the caller names it, never because a stored file does."""
    if name is not None:
        return _built_without_secrets(name, recorded.arguments if recorded else {})
    if recorded and recorded.name in BUILT_IN and not recorded.arguments.get("factory"):
        return build_task(recorded)
    raise InputError(
        "this run used your own code, which is imported only if you name it: pass "
        f"--task {recorded.name if recorded else 'module:Class'} (or task= in Python)"
    )


def _built_without_secrets(name: str, arguments: dict[str, Any]) -> Task:
    """A default stands in for what was not stored, or else the placeholder does."""
    for key, value in flattened(arguments).items():
        if HIDDEN in str(value):
            logging.getLogger("distsess").warning(
                "task.%s is named like a secret or holds one, which was not stored. If the task "
                "needs it, build the task in Python and pass it as task=.",
                key,
            )
    if (known := _without_hidden(arguments)) != arguments:
        with suppress(InputError, LookupError, TypeError):  # the ways to miss an argument
            return build_task(Named(name=name, **known))
    return build_task(Named(name=name, **arguments))


def _without_hidden(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_hidden(item) for key, item in value.items() if not _is_hidden(key, item)}


def _is_hidden(key: str, value: Any) -> bool:
    return bool(value == HIDDEN or (value and is_secret([key], value) and HIDDEN in str(value)))


def _one_each(outputs: Any, samples: int) -> dict[str, Any]:
    named = dict(outputs) if isinstance(outputs, Mapping) else {"output": outputs}
    for name, value in named.items():
        shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
        if tuple(shape[:1]) != (samples,):
            raise InputError(
                f"predict(): {name!r} must be a tensor or list with one entry for each of the "
                f"{samples} samples. Give the task a predict(model, batch) method that returns one."
            )
    return named


def _whole(count: float) -> float:
    return int(count) if count.is_integer() else count
