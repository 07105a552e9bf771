"""Kills workers at random instants and resizes, then compares each run with an unbroken one.

    python -m benchmarks.soak [--kills 200] [--ray-every 25]

An attempt replaces a few killed workers in place, and the next kill ends it. Some kills fall inside
a recovery. Most attempts use plain processes, which start in under a second. Every `--ray-every`th
is the real command on embedded Ray, and there the driver is killed. By its seed, a run is sharded,
reads a stream, has a hook, or does without `reproducible` and keeps its number of workers.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

import distsess as ds
from distsess.launch.desk import WorkerDiedError
from distsess.launch.processes import Processes
from distsess.planning.prepare import prepare
from distsess.session import run
from distsess.store.folder import Folder
from distsess.store.manifest import Stamp
from distsess.store.record import read_run
from distsess.store.recovery import recover
from distsess.tracking.console import Console

LONGEST_LIFE = 0.1
"""As a share of the unbroken run's time, so that a slow machine gets on between kills too."""
MOST_IN_PLACE = 6
SECOND_KILLS, SECONDS_TO_A_SECOND_KILL = 0.15, 0.3


class Thinning(ds.Hook):
    """Has a count of its own, sets what no snapshot holds, and changes weights."""

    updates = 0

    def before_update(self, model: Any, progress: Any) -> None:
        self.updates += 1
        for module in model.modules():
            if hasattr(module, "p"):
                module.p = 0.1 + 0.05 * (self.updates % 3)

    def after_update(self, model: Any, progress: Any) -> None:
        next(model.parameters()).detach().mul_(0.999)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]


def traits(seed: int) -> set[str]:
    periods = {"hooked": 2, "streamed": 3, "sharded": 5, "not reproducible": 7}
    return {trait for trait, period in periods.items() if seed % period in (0, 3)}


def config_for(run_dir: Path, seed: int, workers: int, restarts: int = 0) -> ds.Config:
    has = traits(seed).__contains__
    task = "StreamedMlp" if has("streamed") else "Mlp"
    sharding = "full" if has("sharded") else None
    return ds.Config(
        run_dir=run_dir,
        seed=seed,
        reproducible=not has("not reproducible"),
        task={"name": f"benchmarks.ours:{task}", "rows": 500, "validation": 97, "dropout": 0.2},
        hooks=[{"name": "benchmarks.soak:Thinning"}] * has("hooked"),
        optimizer={"lr": 0.02},
        validation={"patience": 1} | ({"every": "13 updates"} if has("streamed") else {}),
        checkpoint={"every": "3 updates" if seed % 4 else "50 updates"},
        cluster={
            "workers": workers,
            "device": "cpu",
            "threads": 1,
            "sharding": sharding,
            "max_restarts": restarts,
        },
        tracking={"enabled": False},
    )


class Reaper(Console):
    """Lights a fuse whenever training starts or goes on, unless one is burning."""

    def __init__(self, launcher: Processes, draw: random.Random, longest: float) -> None:
        super().__init__(quiet=True)
        self.launcher, self.draw, self.longest = launcher, draw, longest
        self.fuse = threading.Timer(0, int)
        self.seen: Counter[str] = Counter()
        self.starts: list[int] = []

    def show(self, event: ds.Event) -> None:
        if isinstance(event, ds.Started):
            self.starts.append(event.spent.updates)
            if self.longest and not self.fuse.is_alive():
                self.fuse = threading.Timer(self.draw.uniform(0.001, self.longest), self.reap)
                self.fuse.start()

    def reap(self) -> None:
        with suppress(IndexError):  # the attempt has ended
            self.draw.choice(self.launcher.workers).kill()
            self.seen["kills"] += 1
            if self.draw.random() < SECOND_KILLS:
                time.sleep(self.draw.uniform(0, SECONDS_TO_A_SECOND_KILL))
                self.draw.choice(self.launcher.workers).kill()
                self.seen.update(["kills", "second kills"])


def attempt(config: ds.Config, draw: random.Random, longest: float) -> Reaper:
    launcher = Processes(replaces=True)
    with Reaper(launcher, draw, longest) as reaper, suppress(WorkerDiedError):
        run(prepare(config, None, (), fresh=False), launcher, reaper)
    reaper.fuse.cancel()
    return reaper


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
    record = read_run(str(run_dir))
    result = record.result
    epochs = [event.metrics for event in record.history() if isinstance(event, ds.EpochEnded)]
    return result.state, result.weights_sha256, result.validations, result.rollbacks, epochs


def soak(folder: Path, seed: int, ray_every: int, seen: Counter[str]) -> None:
    draw, unbroken, soaked = random.Random(seed), folder / "unbroken", folder / "soaked"
    fixed = draw.randint(2, 3) if "not reproducible" in traits(seed) else 0
    attempt(config_for(unbroken, seed, fixed or 2), draw, 0)
    longest = LONGEST_LIFE * read_run(str(unbroken)).result.spent.seconds
    committed, workers = 0, 0
    while True:
        before, workers = workers, fixed or draw.randint(1, 4)
        seen["attempts"] += 1
        if seen["attempts"] % ray_every == 0:
            workers = max(workers, 2)
            attempt_on_ray(config_for(soaked, seed, workers), draw.uniform(0, longest))
            seen.update(["kills", "kills on Ray"])
        else:
            config = config_for(soaked, seed, workers, draw.randint(0, MOST_IN_PLACE))
            reaper = attempt(config, draw, longest)
            assert min(reaper.starts) >= committed, "a commit was lost"
            seen += reaper.seen
        seen["resizes"] += before not in (0, workers)
        last = recover(Folder(str(soaked)))
        assert last and all("cut short" in problem for problem in last.problems), last
        if last.manifest.status == "finished":
            break
        committed = last.manifest.state.spent.updates
        seen["attempts ended inside a commit"] += has_later_files(Folder(str(soaked)), last.stamp)
    assert outcome(soaked) == outcome(unbroken), f"run {seed} differs"
    seen.update(["runs", *(f"{trait} runs" for trait in traits(seed))])
    seen["roll-backs"] += len(last.manifest.state.rollbacks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--ray-every", type=int, default=25)
    parser.add_argument("--first-seed", type=int, default=1)
    options, seen = parser.parse_args(), Counter[str]()
    while seen["kills"] < options.kills:
        with tempfile.TemporaryDirectory() as scratch:
            soak(Path(scratch), options.first_seed + seen["runs"], options.ray_every, seen)
        print(dict(seen), flush=True)
    print("Every run matched.")


if __name__ == "__main__":
    main()
