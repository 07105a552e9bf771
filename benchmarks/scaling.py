"""A model of an update's time on many workers, and a check of it on a few.

    python -m benchmarks.scaling [--megabytes 100] [--blocks 8] [--seconds 1]
    python -m benchmarks.scaling --check

The check runs torchrun in network namespaces with rate-limited links, so it needs root and the
`dev` extra. Its task sleeps as a device would, so that the workers need no core each.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE
from typing import Any

import torch
from torch import Tensor, nn

import distsess as ds
from benchmarks.link import limit_rate
from benchmarks.ours import Timer
from benchmarks.speed import ROOT
from tests.support.ray_cluster import Cluster

MESSAGE_SECONDS = 1e-4
PAYLOAD_SHARE = 1448 / 1514
"""Of an Ethernet frame under TCP."""
WINDOW_BYTES, SLICE_BYTES, LEAST_SLICE_BYTES = 2**23, 2**22, 2**19
"""For each worker, as the exchange has them."""
WIDTH, BLOCKS, SECONDS, WARM_UP, UPDATES = 724, 8, 0.6, 2, 4
CHECKS = [(2, 200), (2, 1000), (4, 200), (4, 1000)]


@dataclass(frozen=True)
class Work:
    """One worker's, in an update. Two thirds of the time are the backward pass."""

    size: float
    blocks: int
    seconds: float

    def whole(self, workers: int, megabits: int) -> float:
        """Slices go out, and sums come back once a window of later slices is under way."""
        a_byte = _seconds_a_byte(workers, megabits)
        early = 1 - 1 / self.blocks
        ready = early * self.size + max(0, early * self.size - workers * WINDOW_BYTES)
        hidden = min(ready * a_byte, early * self.seconds * 2 / 3)
        buckets = min(self.blocks, self.size / (workers * LEAST_SLICE_BYTES))
        rounds = max(1, buckets, self.size / (workers * SLICE_BYTES))
        messages = (4 * rounds + 3) * (workers - 1)  # with seals, the sums and receipts
        return self.seconds + 2 * self.size * a_byte - hidden + messages * MESSAGE_SECONDS

    def sharded(self, workers: int, megabits: int) -> float:
        """A block is gathered for each pass and its gradient scattered, each after a roll call."""
        messages = (6 * self.blocks + 8) * (workers - 1)
        sending = 3 * self.size * _seconds_a_byte(workers, megabits)
        return self.seconds + sending + messages * MESSAGE_SECONDS


def _seconds_a_byte(workers: int, megabits: int) -> float:
    """A worker keeps its own slice."""
    return (workers - 1) / workers * 8 / (megabits * 1e6 * PAYLOAD_SHARE)


class Block(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        time.sleep(SECONDS / BLOCKS / 3)
        output = super().forward(input)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(SECONDS / BLOCKS * 2 / 3))
        return output


class Sleeping(ds.Task):
    def model(self) -> nn.Module:
        return nn.Sequential(*(Block(WIDTH, WIDTH, bias=False) for _ in range(BLOCKS)))

    def dataset(self, split: str) -> Any:
        return torch.ones(100, WIDTH) if split == "train" else None

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        return {"loss": ds.Sum(model(batch).square().sum(), len(batch))}


def train(workers: int, sharding: str | None) -> None:
    config = ds.Config(
        run_dir="run",
        batch={"size": workers},
        optimizer={"name": "sgd"},
        stop={"max_updates": WARM_UP + UPDATES},
        cluster={"sharding": sharding},
        tracking={"enabled": False},
    )
    ds.TrainingSession(config, Sleeping(), [Timer(WARM_UP, UPDATES)]).train()


def measure(workers: int, megabits: int, sharding: str | None) -> float:
    arguments = json.dumps({"workers": workers, "sharding": sharding})
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.environment["PYTHONPATH"] = str(ROOT)
        agents = []
        for rank in range(workers):
            limit_rate(machine := cluster.machine(), megabits)
            place = f"--nnodes={workers} --node-rank={rank} --master-addr=machine-1".split()
            command = "torchrun", *place, "-m", "benchmarks.contender", "scaling:train", arguments
            agents.append(machine.start(*command, cwd=folder, stdout=PIPE, stderr=DEVNULL))
        output, *_ = [agent.communicate()[0] for agent in agents]
    return json.loads(output.partition("RESULT")[2])["seconds"] / UPDATES


def check() -> None:
    work = Work(4 * BLOCKS * WIDTH**2, BLOCKS, measure(1, 1000, None))
    print(f"one worker: {work.seconds:.3f} s")
    for workers, megabits in CHECKS:
        for sharding, model in ((None, work.whole), ("full", work.sharded)):
            found, expected = measure(workers, megabits, sharding), model(workers, megabits)
            case = f"{workers} workers, {megabits} Mbit/s, {model.__name__}"
            print(f"{case}: {found:.3f} s, and by the model {expected:.3f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    if options.check:
        check()
        return
    work = Work(options.megabytes * 1e6, options.blocks, options.seconds)
    for model in (work.whole, work.sharded):
        for megabits in (1000, 10_000):
            gains = (f"{n}: {n * work.seconds / model(n, megabits):.1f}" for n in (8, 64, 512))
            print(f"{model.__name__}, {megabits} Mbit/s, over one worker:", *gains, sep="  ")


if __name__ == "__main__":
    main()
