"""The bytes that each worker sends in an update, in whole gradients. Linux only.

python -m benchmarks.traffic [--workers 8] [--micro-batches 8]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import distsess as ds
from tests.support.toy import train_on
from tests.support.traffic import bytes_sent, pretend_to_be_remote

WIDTH, WARM_UP, UPDATES = 2000, 2, 5
GRADIENT_BYTES = 4 * WIDTH**2


class Square(ds.Task):
    def __init__(self, samples: int) -> None:
        self.samples = samples

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pretend_to_be_remote()

    def model(self) -> torch.nn.Module:
        return torch.nn.Linear(WIDTH, WIDTH, bias=False)

    def dataset(self, split: str) -> Any:
        return torch.ones(self.samples, WIDTH) if split == "train" else None

    def measure(self, model: Any, batch: Any) -> Any:
        return {"loss": ds.Sum(model(batch).square().mean(), 1)}


class Meter(ds.Hook):
    """Leaves a file for each rank."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def after_update(self, model: Any, progress: Any) -> None:
        with (self.folder / f"sent-{dist.get_rank()}").open("a") as file:
            print(bytes_sent(), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--micro-batches", type=int, default=8)
    options = parser.parse_args()
    task = Square(options.micro_batches * (WARM_UP + UPDATES))
    settings = {
        "batch": {"size": options.micro_batches, "micro_size": 1},
        "optimizer": {"name": "sgd", "lr": 1e-3},
        "stop": {"max_epochs": 1},
        "checkpoint": {"every": "1000 updates"},
    }
    for reproducible in (False, True):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            run, hooks = folder / "run", [Meter(folder)]
            train_on(options.workers, run, task, hooks=hooks, reproducible=reproducible, **settings)
            counts = [[*map(int, file.read_text().split())] for file in folder.glob("sent-*")]
        sent = [(each[-1] - each[WARM_UP - 1]) / UPDATES / GRADIENT_BYTES for each in counts]
        print(f"{reproducible=}: mean {sum(sent) / len(sent):.2f}, most {max(sent):.2f}")


if __name__ == "__main__":
    main()
