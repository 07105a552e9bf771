"""A running average of the weights against the defaults, a constant rate and a cosine schedule.

    python -m benchmarks.averaging --corpus data/ptb --tables data/tables [KIND ...]

Each way but the defaults gets the rate that does best on the validation data with seed 0. Five
other seeds are then scored on test data, at equal updates and at equal time. Time is the CPU
seconds of this process, which trains with one thread, so other work may share the machine.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

import distsess as ds
from benchmarks.speed import spread
from distsess.config.text import merged

SEEDS = range(1, 6)
_SAME_BUDGET = 0.02
_TEXT_RATES = 2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2, 8e-2
_UNSTEERED = {"validation": {"readings": 1, "patience": None}}
WAYS: dict[str, dict[str, Any]] = {
    "averaging": merged(_UNSTEERED, {"validation": {"average": True}}),
    "defaults": {},
    "constant": _UNSTEERED,
    "cosine": merged(_UNSTEERED, {"optimizer": {"schedule": {"type": "cosine", "warmup": "3%"}}}),
}


@dataclass(frozen=True)
class Work:
    settings: dict[str, Any]
    updates: int
    rates: tuple[float, ...]
    metric: str
    """Less is better."""
    task: Callable[[], ds.Task | None] = lambda: None


class NoisyDigits(ds.Task):
    """The 1,797 images of scikit-learn's digits, which are too easy without noise."""

    def model(self) -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 2)):
            layers += nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))

    def dataset(self, split: str) -> Any:
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        fixed = torch.Generator().manual_seed(0)
        order = torch.randperm(len(labels), generator=fixed)
        rows = {"train": order[:1200], "validation": order[1200:1500], "test": order[1500:]}[split]
        rows = rows.repeat(8)  # each image with eight draws of noise
        images = pixels[rows].float().view(-1, 1, 8, 8) / 16
        noise = 0.4 * torch.randn(images.shape, generator=fixed.manual_seed(len(split)))
        return torch.utils.data.TensorDataset(images + noise, labels[rows])

    def measure(self, model: nn.Module, batch: Any) -> dict[str, ds.Sum]:
        scores = model(batch[0])
        loss = ds.metrics.cross_entropy(scores, batch[1])
        return {"loss": loss, "accuracy": ds.metrics.accuracy(scores, batch[1])}


def images(options: argparse.Namespace, scratch: Path) -> Work:
    large = {"batch_size": 1200}
    settings = {"batch": {"size": 32}, "validation": large, "test": large}
    return Work(settings, 300, (1e-3, 3e-3, 1e-2, 3e-2), "loss", NoisyDigits)


def table(options: argparse.Namespace, scratch: Path) -> Work:
    files = {"train": "titanic.train.ctf", "test": "titanic.valid.ctf"}
    task = {split: str(options.tables / name) for split, name in files.items()}
    task |= {"name": "tabular", "target": "survived"}
    settings = {"task": task, "validation": {"metric": "loss"}}
    return Work(settings, 600, (1e-4, 3e-4, 1e-3, 3e-3, 1e-2), "loss")


def text(options: argparse.Namespace, scratch: Path) -> Work:
    """The first 3,000 sentences for six epochs. The validation file gives both other splits."""
    train, held_out = (
        (options.corpus / name).read_text().splitlines(keepends=True)
        for name in ("ptb.train.txt", "ptb.valid.txt")
    )
    parts = {"train": train[:3000], "validation": held_out[:200], "test": held_out[200:]}
    for split, lines in parts.items():
        (scratch / split).write_text("".join(lines))
    task = {
        "name": "language_model",
        **{split: str(scratch / split) for split in parts},
        "vocabulary": {"max_size": 2000},
        "model": {"embedding": 64, "hidden": 64, "tie_weights": True},
    }
    return Work({"task": task, "batch": {"size": 32}}, 564, _TEXT_RATES, "perplexity")


class Run:
    """Trains at once. It is timed from the first update to the last verdict."""

    def __init__(self, work: Work, way: str, rate: float | None, seed: int, updates: int) -> None:
        changes = {
            "seed": seed,
            "optimizer": {"lr": rate} if rate else {},
            "stop": {"max_updates": updates, "max_epochs": None},
            "cluster": {"threads": 1},
            "tracking": {"enabled": False},
        }
        settings = merged(merged(work.settings, WAYS[way]), changes)
        self._began = self.seconds = 0.0
        with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stderr(io.StringIO()):
            config = ds.Config(run_dir=run_dir, **settings)
            self.result = ds.TrainingSession(config, work.task(), [self._time]).train()

    def _time(self, event: ds.Event) -> None:
        if isinstance(event, ds.Started):
            self._began = time.process_time()
        elif isinstance(event, ds.Validated):
            self.seconds = time.process_time() - self._began


def best_rate(work: Work, way: str) -> float:
    """Walks from the middle of the grid until neither neighbour is better."""

    @cache
    def value(at: int) -> float:
        return Run(work, way, work.rates[at], 0, work.updates).result.candidate.value

    here, best = -1, (len(work.rates) - 1) // 2
    while best != here:
        here = best
        best = min(range(max(0, here - 1), min(len(work.rates), here + 2)), key=value)
    return work.rates[best]


def compare(kind: str, work: Work) -> None:
    rates = {way: None if way == "defaults" else best_rate(work, way) for way in WAYS}
    runs: dict[str, list[Run]] = {way: [] for way in WAYS}
    for seed, way in product(SEEDS, WAYS):  # in turn, so that a busy spell slows all ways alike
        runs[way].append(Run(work, way, rates[way], seed, work.updates))

    def show(way: str, equal: str, runs: list[Run]) -> None:
        scores = spread([run.result.test[work.metric] for run in runs], ".4g")
        used = spread([run.result.spent.updates for run in runs], ",.0f")
        seconds = spread([run.seconds for run in runs], ".2f")
        figures = f"test {work.metric} {scores}; updates {used}; CPU seconds {seconds}"
        print(f"{kind}, {way}, rate {rates[way]}, equal {equal}: {figures}", flush=True)

    for way in WAYS:
        show(way, "updates", runs[way])
    allowed = median(run.seconds for run in runs["averaging"])
    for way in WAYS:
        again = runs[way]
        updates = round(allowed / median(run.seconds / run.result.spent.updates for run in again))
        ends_sooner = max(run.result.spent.updates for run in again) < min(updates, work.updates)
        if abs(updates / work.updates - 1) > _SAME_BUDGET and not ends_sooner:
            again = [Run(work, way, rates[way], seed, updates) for seed in SEEDS]
        show(way, "time", again)


def main() -> None:
    kinds = {each.__name__: each for each in (text, table, images)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(kinds))
    parser.add_argument("--corpus", type=Path, default=Path("data/ptb"))
    parser.add_argument("--tables", type=Path, default=Path("data/tables"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for kind in options.kinds or kinds:
            compare(kind, kinds[kind](options, Path(scratch)))


if __name__ == "__main__":
    main()
