"""Kills workers at random instants and resizes, then compares each run with an unbroken one.

    python -m benchmarks.soak [--kills 200] [--ray-every 25]

Most attempts use plain processes, which start in under a second. Every `--ray-every`th is the
real command on embedded Ray, and there the driver is killed. Every other run is sharded, and every
third reads a stream.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import yaml

import distsess as ds
from distsess.launch.processes import Processes, WorkerDiedError
from distsess.planning.prepare import prepare
from distsess.session import run
from distsess.store.folder import Folder
from distsess.store.manifest import Stamp
from distsess.store.record import read_run
from distsess.store.recovery import recover
from distsess.tracking.console import Console

LONGEST_LIFE = 0.2
"""As a share of the unbroken run's time, so that a slow machine gets on between kills too."""


def config_for(run_dir: Path, seed: int, workers: int) -> ds.Config:
    task = "Mlp" if seed % 3 else "StreamedMlp"
    return ds.Config(
        run_dir=run_dir,
        seed=seed,
        reproducible=True,
        task={"name": f"benchmarks.ours:{task}", "rows": 500, "validation": 97, "dropout": 0.2},
        optimizer={"lr": 0.02},
        validation={"patience": 1} | ({} if seed % 3 else {"every": "13 updates"}),
        checkpoint={"every": "3 updates"},
        cluster={"workers": workers, "device": "cpu", "sharding": None if seed % 2 else "full"},
        tracking={"enabled": False},
    )


class Watcher(Console):
    """Lights the fuse when training starts."""

    def __init__(self, light_fuse: Callable[[], None]) -> None:
        super().__init__(quiet=True)
        self.light_fuse, self.began = light_fuse, time.monotonic()
        self.resumed_at = self.start_seconds = 0

    def show(self, event: ds.Event) -> None:
        if isinstance(event, ds.Started):
            self.resumed_at, self.start_seconds = event.spent.updates, time.monotonic() - self.began
            self.light_fuse()


def attempt(config: ds.Config, life: float | None, victim: int) -> Watcher:
    launcher = Processes()

    def kill() -> None:
        with suppress(IndexError):  # the run has ended by itself
            launcher.workers[victim].kill()

    fuse = threading.Timer(life, kill)
    with Watcher(fuse.start if life else lambda: None) as watcher, suppress(WorkerDiedError):
        run(prepare(config, None, (), fresh=False), launcher, watcher)
    fuse.cancel()
    return watcher


def attempt_on_ray(config: ds.Config, life: float) -> None:
    path = Path(config.run_dir).with_suffix(".yaml")
    path.write_text(yaml.safe_dump(config.given()))
    command = [sys.executable, "-m", "distsess", "train", path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        next(line for line in driver.stderr if line.startswith(("Training", "Resuming")))
        time.sleep(life)
        driver.kill()


def has_later_files(folder: Folder, commit: Stamp) -> bool:
    stamps = map(Stamp.of, folder.names("snapshots") + folder.names("history"))
    return any(stamp > commit for stamp in stamps if stamp)


def outcome(run_dir: Path) -> tuple[object, ...]:
    result = read_run(str(run_dir)).result
    return result.state, result.weights_sha256, result.validations, result.rollbacks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--ray-every", type=int, default=25)
    options, draw, seen, starts = parser.parse_args(), random.Random(0), Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        while seen["kills"] < options.kills:
            seed = seen["runs"] = seen["runs"] + 1
            unbroken, soaked = Path(scratch, f"unbroken{seed}"), Path(scratch, f"soaked{seed}")
            attempt(config_for(unbroken, seed, 1), None, 0)
            longest = LONGEST_LIFE * read_run(str(unbroken)).result.spent.seconds
            committed, workers = 0, 0
            while True:
                before, workers = workers, draw.randint(1, 3)
                life = draw.uniform(0.001, longest)
                if on_ray := (seen["kills"] + 1) % options.ray_every == 0:
                    attempt_on_ray(config_for(soaked, seed, workers := max(workers, 2)), life)
                else:
                    watcher = attempt(
                        config_for(soaked, seed, workers), life, draw.randrange(workers)
                    )
                    assert watcher.resumed_at >= committed, "a commit was lost"
                    starts.append(watcher.start_seconds)
                last = recover(Folder(str(soaked)))
                assert all("cut short" in problem for problem in last.problems), last.problems
                if last.manifest.status == "finished":
                    break
                committed = last.manifest.state.spent.updates
                seen["kills"] += 1
                seen["kills on Ray"] += on_ray
                seen["kills inside a commit"] += has_later_files(Folder(str(soaked)), last.stamp)
                seen["resizes"] += before not in (0, workers)
            assert outcome(soaked) == outcome(unbroken), f"run {seed} differs"
            seen["sharded runs"] += seed % 2 == 0
            seen["streamed runs"] += seed % 3 == 0
            seen["roll-backs"] += len(last.manifest.state.rollbacks)
            print(dict(seen), flush=True)
    print(f"Every run matched. Median seconds to resume: {statistics.median(starts):.2f}")


if __name__ == "__main__":
    main()
