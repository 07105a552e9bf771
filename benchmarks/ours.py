"""distsess as a contender, through its public interface. Checkpoints are always on."""

import math
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from torch.nn import functional as F

import distsess as ds
from benchmarks import workloads as w

ADAGRAD = {"name": "adagrad", "lr": w.RATE, "clip_norm": w.NORM_LIMIT}
EACH_UPDATE = {"enabled": False, "every": "1 updates"}


class OwnLstm(ds.Task):
    """The peers' model, unchanged, as a user's own task."""

    def __init__(self, **paths: str) -> None:
        self.paths = paths

    def model(self) -> torch.nn.Module:
        return w.PlainLstm()

    def dataset(self, split: str) -> Any:
        return w.pieces(self.paths[split]) if split in self.paths else None

    def collate(self, samples: Any) -> Any:
        return w.padded(samples)

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        return {"loss": ds.Sum(model(*batch, reduction="sum"), (batch[1] != w.PADDING).sum())}


class Mlp(ds.Task):
    def __init__(self, rows: int = 320_000, validation: int = 0, dropout: float = 0.0) -> None:
        self.sizes, self.dropout = {"train": rows, "validation": validation}, dropout

    def model(self) -> torch.nn.Module:
        return w.tiny_mlp(self.dropout)

    def dataset(self, split: str) -> Any:
        return w.tiny_rows(size, len(split)) if (size := self.sizes.get(split)) else None

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        x, y = batch
        return {"loss": ds.Sum(F.mse_loss(model(x), y, reduction="sum"), len(y))}


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows: Any) -> None:
        self.rows, self.at = rows, 0

    def __iter__(self) -> Iterator[Any]:
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1]

    def state_dict(self) -> dict[str, int]:
        return {"at": self.at}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.at = state["at"]


class StreamedMlp(Mlp):
    def dataset(self, split: str) -> Any:
        return (rows := super().dataset(split)) and Rows(rows)


class Timer:
    def __init__(self, warm_up: int, updates: int) -> None:
        self.watch, self.every = (
            w.Stopwatch(warm_up, updates),
            f"{math.gcd(warm_up, updates)} updates",
        )

    def __call__(self, event: ds.Event) -> None:
        if isinstance(event, ds.Trained) and self.watch.tick(event.spent.updates, event.count):
            w.report(rate=self.watch.work / self.watch.seconds, seconds=self.watch.seconds)


def _train(task: Any, callback: Any, updates: int, **sections: Any) -> None:
    own = task if isinstance(task, ds.Task) else None
    usual = {"run_dir": "run", "batch": {"size": w.BATCH}, "task": None if own else task}
    config = ds.Config(stop={"max_updates": updates}, **usual | sections)
    ds.TrainingSession(config, own, [callback]).train()


def _language_model(**files: str) -> dict[str, Any]:
    model = {"embedding": w.EMBEDDING, "hidden": w.HIDDEN}
    return {"name": "language_model", "sequence_length": w.LENGTH, "model": model, **files}


def lstm(
    corpus: str,
    workers: int,
    threads: int,
    warm_up: int,
    updates: int,
    own: bool = False,
    **more: Any,
) -> None:
    task = (OwnLstm if own else _language_model)(train=corpus)
    more = {"cluster": {"workers": workers, "threads": threads}, "optimizer": ADAGRAD} | more
    _train(task, Timer(warm_up, updates), warm_up + updates, **more)


def mlp(warm_up: int, updates: int) -> None:
    _train(Mlp(), Timer(warm_up, updates), warm_up + updates, cluster={"threads": 1})


def causal_lm(corpus: str, warm_up: int, updates: int) -> None:
    task = {"name": "causal_lm", "model": "distilbert/distilgpt2", "train": corpus}
    sections = {"batch": {"size": 8, "shuffle": False}, "tracking": {"enabled": False}}
    _train(task, Timer(warm_up, updates), warm_up + updates, **sections)


def window(corpus: str, validation: str, own: bool = False) -> None:
    training = []

    def watch(event: ds.Event) -> None:
        if isinstance(event, ds.Trained):
            training.append(event.seconds["data"] + event.seconds["step"])
        if isinstance(event, ds.Validated):
            w.report(seconds=event.spent.seconds - sum(training))

    task = (OwnLstm if own else _language_model)(train=corpus, validation=validation)
    _train(task, watch, 7, optimizer=ADAGRAD, tracking=EACH_UPDATE)


class Heavy(ds.Task):
    """A step of about 10 ms, and 500 MB of frozen weights to save."""

    def model(self) -> torch.nn.Module:
        model = torch.nn.Sequential(torch.nn.Linear(16, 1024), torch.nn.Linear(1024, 1024))
        model.frozen = torch.nn.ParameterList(torch.rand(1_250_000) for _ in range(100))
        model.frozen.requires_grad_(False)
        return model

    def dataset(self, split: str) -> Any:
        return w.tiny_rows(100_000) if split == "train" else None

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        for tensor in model.frozen:
            tensor.data[0] += 1  # or it would be stored only once
        return {"loss": ds.Sum(model[1](model[0](batch[0])).square().sum(), len(batch[0]))}


def save(threads: int) -> None:
    """How much longer training takes, from asking for a commit until it has landed.

    For the first that is from the start, since its memory is made ready beside the first updates.
    """
    times: list[float] = []
    held: list[float] = []
    paused = [0.0]

    def watch(event: ds.Event) -> object:
        calm = 60 if held else 120  # legs of five updates, of which the last 50 give the usual pace
        if isinstance(event, ds.Trained):
            paused[-1] += event.seconds.get("saving", 0.0)
            times.append(time.perf_counter())
            return ds.Save() if len(times) == calm else None
        if isinstance(event, ds.Committed) and len(times) > calm and len(held) < w.SAVES:
            usual, since = (times[calm - 1] - times[calm - 51]) / 50, calm - 1 if held else 0
            held.append(times[-1] - times[since] - usual * (len(times) - 1 - since))
            times.clear()
            if len(held) == w.SAVES:
                w.report_saves(held, paused)
                return ds.Stop()
            paused.append(0.0)
        return None

    tracking = {"enabled": False, "every": "5 updates"}
    _train(Heavy(), watch, 30_000, tracking=tracking, cluster={"threads": threads})


class ManySmall(Mlp):
    def model(self) -> torch.nn.Module:
        return w.many_small_tensors()

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        return {"loss": ds.Sum(sum(layer(batch[0]).sum() for layer in model), len(batch[0]))}


def save_small() -> None:
    """From a run's last update until its commit is on the disk."""
    marks: list[float] = []
    took = []

    def watch(event: ds.Event) -> None:
        if isinstance(event, ds.Trained | ds.Committed):
            marks.append(time.perf_counter())

    for updates in range(1, w.SAVES + 1):
        _train(ManySmall(3200), watch, updates, optimizer={"name": "sgd"}, tracking=EACH_UPDATE)
        took.append(marks[-1] - marks[-2])
    w.report(seconds=median(took))


class Deep(Mlp):
    def __init__(self, width: int) -> None:
        super().__init__(rows=8 * w.BATCH, validation=w.BATCH)
        self.width = width

    def model(self) -> torch.nn.Module:
        return w.deep_mlp(self.width)


def memory() -> None:
    """Adam, seven readings and MLflow, through a roll-back and then a resume."""
    never_better = {"patience": 0, "min_improvement": 9}
    _train(Deep(8), lambda _: None, 8, run_dir="imports")
    before = w.peak_megabytes()
    for updates in (20, 24):
        _train(Deep(2048), lambda _: None, updates, validation=never_better)
    w.report_growth(before)


def resume(corpus: str, updates: int) -> None:
    """Run twice in one folder, it resumes. The model is tiny, so that the corpus's share shows."""
    _train(Mlp(rows=32), lambda _: None, 1, run_dir="imports", tracking=EACH_UPDATE)
    began = time.perf_counter()
    first: list[float] = []

    def watch(event: ds.Event) -> None:
        if isinstance(event, ds.Trained):
            first.append(time.perf_counter() - began)

    tiny = {"model": {"embedding": 8, "hidden": 8}, "vocabulary": {"max_size": 100}}
    task = _language_model(train=corpus) | tiny
    _train(task, watch, updates, batch={"size": 1000}, tracking=EACH_UPDATE)
    w.report(seconds=first[0], megabytes=w.peak_megabytes())


def first_update(torch_imported: float) -> None:
    def watch(event: ds.Event) -> None:
        if isinstance(event, ds.Trained):
            w.report(seconds=time.perf_counter() - torch_imported)

    _train(Mlp(rows=3200), watch, 1)
