"""What a lost worker costs on Ray, with a task that sleeps as a device would.

    python -m benchmarks.recovery [worker] [node] [goodput] [--minutes 15] [--plain]

`worker` kills each of three ranks in turn, `node` powers their nodes off, and `goodput` kills one
each minute. `node` needs root, for its namespaces. `--plain` leaves `reproducible` off.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch.distributed as dist
import yaml

import distsess as ds
from benchmarks.ours import Mlp
from distsess.store.record import read_run
from tests.support.ray_cluster import Cluster
from tests.support.waiting import wait_until

WORKERS, MICRO_BATCHES, SECONDS_A_MICRO_BATCH = 3, 6, 0.1
SECONDS_AN_UPDATE = MICRO_BATCHES / WORKERS * SECONDS_A_MICRO_BATCH
REPOSITORY = Path(__file__).parents[1]


class Sleepy(Mlp):
    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        time.sleep(SECONDS_A_MICRO_BATCH * model.training)
        return super().measure(model, batch)


class Step(NamedTuple):
    update: int
    at: float
    rank: int
    workers: int
    host: str
    pid: int


class Diary(ds.Hook):
    """Every rank notes every update that it finishes."""

    def __init__(self, path: str) -> None:
        self.path = path

    def after_update(self, model: Any, progress: Any) -> None:
        if dist.is_initialized():  # not in the rehearsal
            place = dist.get_rank(), dist.get_world_size(), socket.gethostname(), os.getpid()
            with Path(self.path).open("a") as file:
                file.write(f"{json.dumps([progress.updates, time.time(), *place])}\n")


class Run:
    def __init__(self, folder: Path, updates: int, plain: bool, **cluster: Any) -> None:
        folder.mkdir(exist_ok=True)
        self.run_dir, self.diary, config = folder / "run", folder / "diary", folder / "config.yaml"
        self.diary.touch()
        settings = {
            "run_dir": str(self.run_dir),
            "reproducible": not plain,
            "task": {"name": "benchmarks.recovery:Sleepy", "dropout": 0.1},
            "hooks": [{"name": "benchmarks.recovery:Diary", "path": str(self.diary)}],
            "batch": {"size": 4 * MICRO_BATCHES, "micro_size": 4},
            "stop": {"max_updates": updates},
            "cluster": {"workers": WORKERS, "device": "cpu", "max_restarts": 100, **cluster},
            "tracking": {"enabled": False},
        }
        config.write_text(yaml.safe_dump(settings))
        self.command = [sys.executable, "-m", "distsess", "train", str(config)]

    def steps(self) -> list[Step]:
        return [Step(*json.loads(line)) for line in self.diary.read_text().split("\n")[:-1]]

    def holder(self, rank: int, since: float) -> Step:
        """Once all the workers have trained together for a while."""

        def steps() -> list[Step]:
            return [s for s in self.steps() if (s.rank, s.workers) == (rank, WORKERS)]

        wait_until(lambda: sum(step.at > since + 1 for step in steps()) > 5, "all the workers")
        return steps()[-1]

    def lose(self, rank: int, since: float, end: Callable[[Step], object]) -> float:
        """The seconds until an update finishes that the victim had no part in."""
        end(victim := self.holder(rank, since))
        ended = time.time()

        def later() -> list[float]:
            steps = self.steps()
            last = max(step.update for step in steps if (step.host, step.pid) == victim[-2:])
            # It may have given its part to the one after its own last.
            return [step.at for step in steps if step.update > last and step.at > ended + 0.05]

        wait_until(later, "the next update")
        return later()[0] - ended

    @property
    def repeated(self) -> int:
        counts = Counter((step.update, step.rank) for step in self.steps() if step.rank == 0)
        return sum(counts.values()) - len(counts)

    @property
    def seconds(self) -> float:
        """From the end of the first update to the end of the last."""
        steps = self.steps()
        return steps[-1].at - steps[0].at


def kill(step: Step) -> None:
    os.kill(step.pid, signal.SIGKILL)


def show(what: str, delays: list[float], run: Run) -> None:
    spread = f"{median(delays):.2f} s ({min(delays):.2f} to {max(delays):.2f})"
    print(f"{what} to next update: {spread}, of {len(delays)}. Repeated: {run.repeated}")


def worker(folder: Path, options: argparse.Namespace) -> None:
    run = Run(folder, 10**6, options.plain)
    with subprocess.Popen(run.command, stderr=subprocess.DEVNULL) as driver:
        try:
            delays = [run.lose(turn % WORKERS, time.time(), kill) for turn in range(3 * WORKERS)]
        finally:
            driver.terminate()
    show("Killed worker", delays, run)


def node(folder: Path, options: argparse.Namespace) -> None:
    with Cluster() as cluster:
        head = cluster.start_head("--num-cpus=0", "--include-dashboard=false")
        for _ in range(WORKERS):
            cluster.start_worker("--num-cpus=1")
        run, delays = Run(folder, 10**6, options.plain, address=cluster.address), []
        head.start(*run.command, cwd=REPOSITORY, stderr=subprocess.DEVNULL)

        def power_off(step: Step) -> None:
            (machine,) = (each for each in cluster.machines if each.name == step.host)
            machine.cut_off()  # or its kernel would close its connections, as no power cut does
            machine.power_off()

        for rank in range(WORKERS):
            if options.plain:  # which waits for a replacement
                cluster.start_worker("--num-cpus=1")
            delays.append(run.lose(rank, time.time(), power_off))
            if not options.plain and rank + 1 < WORKERS:
                cluster.start_worker("--num-cpus=1")
        show("Dead node", delays, run)


def goodput(folder: Path, options: argparse.Namespace) -> None:
    """The unbroken run goes on beside the other. Both sleep for nearly all their time."""
    updates = round(options.minutes * 60 / SECONDS_AN_UPDATE)
    unbroken, killed = (Run(folder / name, updates, options.plain) for name in ("a", "b"))
    with (
        subprocess.Popen(unbroken.command, stderr=subprocess.DEVNULL),
        subprocess.Popen(killed.command, stderr=subprocess.DEVNULL),
    ):
        began = killed.holder(0, time.time()).at
        for minute in range(options.minutes):
            time.sleep(max(0, began + 60 * minute + 30 - time.time()))
            killed.lose(minute % WORKERS, time.time() - 10, kill)
    first, second = (read_run(str(run.run_dir)).result for run in (unbroken, killed))
    assert first.state == "finished" and first.weights_sha256 == second.weights_sha256
    print(
        f"{options.minutes} kills: {unbroken.seconds:.0f} s unbroken over {killed.seconds:.0f} s: "
        f"{unbroken.seconds / killed.seconds:.3f}, with the same bits. Repeated: {killed.repeated}"
    )


def main() -> None:
    measures = {each.__name__: each for each in (worker, node, goodput)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=["worker"])
    parser.add_argument("--minutes", type=int, default=15)
    parser.add_argument("--plain", action="store_true")
    options = parser.parse_args()
    for name in options.measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch), options)


if __name__ == "__main__":
    main()
