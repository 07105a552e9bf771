"""A running average of the weights against the defaults, a constant rate and a cosine schedule.

    python -m benchmarks.averaging --corpus data/ptb --tables data/tables [--equal time] [KIND ...]

Each way but the defaults gets the rate that does best on the validation data with seed 0. Five
other seeds are then scored on test data. With `--equal time`, each way gets as many updates as fit
into the time that averaging takes, so nothing else may run meanwhile.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

import distsess as ds
from benchmarks.speed import spread
from distsess.config.text import merged

SEEDS = range(1, 6)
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
    return Work(settings, 1200, (1e-3, 3e-3, 1e-2, 3e-2), "loss", NoisyDigits)


def table(options: argparse.Namespace, scratch: Path) -> Work:
    files = {"train": "titanic.train.ctf", "test": "titanic.valid.ctf"}
    task = {split: str(options.tables / name) for split, name in files.items()}
    task |= {"name": "tabular", "target": "survived"}
    settings = {"task": task, "validation": {"metric": "loss"}}
    return Work(settings, 600, (1e-4, 3e-4, 1e-3, 3e-3, 1e-2), "loss")


def text(options: argparse.Namespace, scratch: Path) -> Work:
    """The first 6,000 sentences for six epochs. The validation file gives both other splits."""
    train, held_out = (
        (options.corpus / name).read_text().splitlines(keepends=True)
        for name in ("ptb.train.txt", "ptb.valid.txt")
    )
    parts = {"train": train[:6000], "validation": held_out[:400], "test": held_out[400:]}
    for split, lines in parts.items():
        (scratch / split).write_text("".join(lines))
    task = {
        "name": "language_model",
        **{split: str(scratch / split) for split in parts},
        "vocabulary": {"max_size": 2000},
        "model": {"embedding": 96, "hidden": 96, "tie_weights": True},
    }
    return Work({"task": task, "batch": {"size": 32}}, 1128, _TEXT_RATES, "perplexity")


def train(work: Work, way: str, rate: float | None, seed: int, updates: int) -> ds.Result:
    changes = {
        "seed": seed,
        "optimizer": {"lr": rate} if rate else {},
        "stop": {"max_updates": updates, "max_epochs": None},
        "cluster": {"threads": 1},
        "tracking": {"enabled": False},
    }
    settings = merged(merged(work.settings, WAYS[way]), changes)
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stderr(io.StringIO()):
        return ds.TrainingSession(ds.Config(run_dir=run_dir, **settings), work.task()).train()


def compare(kind: str, work: Work, equal: str) -> None:
    seconds: dict[str, float] = {}
    for way in WAYS:
        rates = [None] if way == "defaults" else work.rates
        tried = {rate: train(work, way, rate, 0, work.updates) for rate in rates}
        rate = min(tried, key=lambda rate: tried[rate].candidate.value)
        seconds[way] = min(each.spent.seconds / each.spent.updates for each in tried.values())
        updates = round(work.updates * (seconds["averaging"] / seconds[way]) ** (equal == "time"))
        runs = [train(work, way, rate, seed, updates) for seed in SEEDS]
        scores = spread([run.test[work.metric] for run in runs], ".4g")
        used = spread([run.spent.updates for run in runs], ",.0f")
        print(
            f"{kind}, {way}, rate {rate}: test {work.metric} {scores}; updates {used}", flush=True
        )


def main() -> None:
    kinds = {each.__name__: each for each in (text, table, images)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(kinds))
    parser.add_argument("--corpus", type=Path, default=Path("data/ptb"))
    parser.add_argument("--tables", type=Path, default=Path("data/tables"))
    parser.add_argument("--equal", choices=["updates", "time"], default="updates")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for kind in options.kinds or kinds:
            compare(kind, kinds[kind](options, Path(scratch)), options.equal)


if __name__ == "__main__":
    main()
