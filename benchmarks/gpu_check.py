"""Checks resume, resizing, sharding, NCCL and speed on this machine's GPUs, within ten minutes.

    python -m benchmarks.gpu_check [--device cpu] [WORD ...]

It needs no Ray, MLflow or network. Words choose the checks whose names hold one of them.
"""

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import distsess as ds
from benchmarks.workloads import Stopwatch
from distsess.config.text import merged
from distsess.engine import buckets
from distsess.engine.devices import local_device, local_gpus
from distsess.engine.transport import use_interface_of
from distsess.errors import one_line
from distsess.launch.desk import WorkerDiedError
from distsess.launch.processes import Processes
from distsess.planning.prepare import prepare
from distsess.session import run
from distsess.store.record import read_run
from distsess.tracking.console import Console

SECONDS_FOR_ALL, SECONDS_FOR_EACH = 540, 150
WORDS, BATCH, UPDATES, RATE = 101, 24, 12, 0.1
MOST_ERROR = 1e-3
"""Of the distance that training moves the weights. One lost micro-batch makes far more."""
LEAST_SPEED = 0.8
"""One short round is noisy, so only a gross loss fails."""
WARM_UP, TIMED = 10, 40
SHARDED = {"cluster": {"sharding": "full"}}


class SkippedError(Exception):
    pass


class FailedError(Exception):
    pass


class Block(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Network(nn.Module):
    """It has a tied weight, and one with too few rows for every worker to get any."""

    def __init__(self, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.blocks = nn.ModuleList(
            Block(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
                nn.Dropout(dropout),
            )
            for _ in range(depth)
        )
        self.shift = nn.Parameter(torch.zeros(1, WORDS))

    def forward(self, words: Tensor) -> Tensor:
        """The mean loss."""
        x = self.embedding(words[:, :-1])
        for block in self.blocks:
            x = block(x)
        logits = F.linear(x, self.embedding.weight) + self.shift
        return F.cross_entropy(logits.flatten(0, 1), words[:, 1:].flatten())


@dataclass
class NextWord(ds.Task):
    width: int = 67
    depth: int = 3
    length: int = 8
    samples: int = BATCH * UPDATES
    dropout: float = 0.0
    in_small_buckets: bool = True
    """Or so small a model would be one bucket, and nothing would leave during backward."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """On each worker."""
        vars(self).update(state)
        if self.in_small_buckets:
            buckets._BUCKET_BYTES.update(cpu=2**16, gpu=2**16)

    def model(self) -> Network:
        torch.manual_seed(0)  # so that a bare loop starts from the same weights
        return Network(self.width, self.depth, self.dropout)

    def words(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(WORDS, (self.samples, self.length + 1), generator=generator)

    def dataset(self, split: str) -> Any:
        return TensorDataset(self.words()) if split == "train" else None

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        count = len(batch[0]) * self.length
        return {"loss": ds.Sum(model(batch[0]) * count, count)}


@dataclass
class Machine:
    device: str

    def __post_init__(self) -> None:
        self.gpus = local_gpus(self.device)
        self.several = min(max(self.gpus, 2), 4)

    def __str__(self) -> str:
        names = [torch.cuda.get_device_name(at) for at in range(self.gpus)]
        cards = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
        parts = [*(cards or ["No GPU used"]), f"{os.cpu_count()} {platform.machine()} CPUs"]
        parts.append(f"torch {torch.__version__}")
        if self.gpus and dist.is_nccl_available():
            parts.append("NCCL " + ".".join(map(str, torch.cuda.nccl.version())))
        return ", ".join(parts)

    def train(
        self,
        name: str,
        task: NextWord,
        workers: int,
        *callbacks: Any,
        replaces: bool = False,
        **changes: Any,
    ) -> ds.Result:
        """The run is the folder `name`, and goes on if that exists."""
        if changes.get("cluster", {}).get("sharding") and torch.__version__ < "2.13":
            raise SkippedError(f"sharding needs torch 2.13, and this is {torch.__version__}")
        cluster = {"workers": workers, "device": self.device, "threads": 1, "timeout": "60 seconds"}
        usual = {
            "run_dir": name,
            "batch": {"size": BATCH, "micro_size": 5, "shuffle": False},
            "stop": {"max_epochs": 1},
            "checkpoint": {"every": "3 updates"},
            "cluster": cluster,
            "tracking": {"enabled": False, "every": "1 updates"},
        }
        config = ds.Config(**merged(usual, changes))
        with Console(quiet=True) as console:
            return run(prepare(config, task, callbacks, fresh=False), Processes(replaces), console)


def require(holds: object, figures: str) -> str:
    if not holds:
        raise FailedError(figures)
    return figures


def flat(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def error_between(found: nn.Module, expected: nn.Module) -> float:
    moved = flat(expected) - flat(NextWord().model())
    return float((flat(found) - flat(expected)).norm() / moved.norm())


def agreement(machine: Machine, workers: int) -> str:
    """The reference is a plain loop on the CPU."""
    task = NextWord()
    optimizer = {"name": "sgd", "lr": RATE}
    machine.train("run", task, workers, optimizer=optimizer)
    plain = torch.optim.SGD((model := task.model()).parameters(), RATE)
    for words in task.words().split(BATCH):
        plain.zero_grad()
        model(words).backward()
        plain.step()
    error = error_between(ds.load("run", task), model)
    return require(error < MOST_ERROR, f"{workers} against a plain loop: error {error:.0e}")


def sharded_agreement(machine: Machine) -> str:
    task = NextWord()
    optimizer = {"lr": 1e-3, "eps": 1e-4, "clip_norm": 0.5}  # a small eps would magnify rounding
    for workers in (sizes := (1, machine.several)):
        machine.train(f"on{workers}", task, workers, optimizer=optimizer, **SHARDED)
    machine.train("whole", task, 1, optimizer=optimizer)
    errors = [error_between(ds.load(f"on{n}", task), ds.load("whole", task)) for n in sizes]
    figures = ", ".join(f"{error:.0e} on {n}" for error, n in zip(errors, sizes, strict=True))
    return require(all(error < MOST_ERROR for error in errors), f"error {figures}")


def kill_after_a_commit(event: ds.Event) -> None:
    if isinstance(event, ds.Trained) and event.spent.updates == 8:
        while not read_run("killed").result.spent.updates:  # a GPU may outrun the writer
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)


def resume(machine: Machine, sizes: tuple[int, int, int], **changes: Any) -> str:
    """`sizes` are the workers of the unbroken run, and of the other before and after its kill."""
    task, (always, before, after) = NextWord(dropout=0.1), sizes
    changes["optimizer"] = {"lr": 1e-3, "clip_norm": 0.5}
    expected = machine.train("unbroken", task, always, **changes).weights_sha256
    try:
        machine.train("killed", task, before, kill_after_a_commit, **changes)
    except WorkerDiedError as error:
        require(f"signal {signal.SIGKILL:d}" in str(error), str(error))
    kept = read_run("killed").result.spent.updates
    require(0 < kept < UPDATES, f"the kill left a commit of update {kept}")
    found = machine.train("killed", task, after, **changes).weights_sha256
    story = f"killed on {before}, resumed on {after} from update {kept}"
    require(expected and found == expected, f"{story}: other bits than unbroken on {always}")
    return f"{story}: the bits of unbroken on {always}"


class Mortal(NextWord):
    """Rank 0 dies once, inside its sixth update or so."""

    passes = 0

    def __init__(self) -> None:
        super().__init__(dropout=0.1)
        self.grave = Path("grave").absolute()

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        self.passes += dist.is_initialized() and dist.get_rank() == 0
        if self.passes == 12 and not self.grave.exists():
            self.grave.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().measure(model, batch)


def regroup(machine: Machine, **changes: Any) -> str:
    """No commit is due before the kill, so only the survivors' state can bring the run that far."""
    changes |= {"optimizer": {"lr": 1e-3}, "checkpoint": {"every": "1 epochs"}}
    expected = machine.train("unbroken", NextWord(dropout=0.1), machine.several, **changes)
    found = machine.train("killed", Mortal(), machine.several, replaces=True, **changes)
    history = read_run("killed").history()
    starts = [event.spent.updates for event in history if isinstance(event, ds.Started)]
    story = f"rank 0 of {machine.several} killed; went on from updates {starts[1:]}"
    require(found.weights_sha256 == expected.weights_sha256, f"{story}, to other bits")
    return require(starts[1:] and starts[1], story)


def over_nccl(machine: Machine, check: Callable[[], str]) -> str:
    """Workers use NCCL whenever each has a GPU."""
    if machine.gpus < 2:
        raise SkippedError(f"needs two GPUs, and has {machine.gpus}")
    return check()


class Timing:
    every = f"{WARM_UP} updates"

    def __init__(self) -> None:
        self.watch, self.note = Stopwatch(WARM_UP, TIMED), Path("seconds").absolute()

    def tick(self, update: int) -> None:
        if self.watch.tick(update, 0):
            self.note.write_text(str(self.watch.seconds / TIMED))

    def __call__(self, event: ds.Event) -> None:
        if isinstance(event, ds.Trained):
            self.tick(event.spent.updates)

    def seconds(self) -> float:
        seconds = float(self.note.read_text())
        self.note.unlink()
        return seconds


def speed(machine: Machine, workers: int, sharding: str | None = None) -> str:
    """32 sequences for each worker, of 50 million parameters on a GPU, in float32."""
    shape = (1024, 6, 128) if machine.gpus else (192, 3, 16)
    task = NextWord(*shape, samples=32 * workers * (WARM_UP + TIMED), in_small_buckets=False)
    timing = Timing()
    quietly = {
        "batch": {"size": 32 * workers, "micro_size": 32},
        "checkpoint": {"every": "1 epochs"},
        "tracking": {"every": timing.every},
    }
    machine.train("run", task, workers, timing, cluster={"sharding": sharding}, **quietly)
    ours = timing.seconds()
    arguments = (workers, machine.device, task, sharding, timing)
    ranks = torch.multiprocessing.start_processes(
        bare_rank, arguments, workers, join=False, start_method="forkserver"
    )
    try:
        while not ranks.join():
            pass
    finally:
        for process in ranks.processes:
            process.kill()
    bare = timing.seconds()
    figures = f"{bare / ours:.2f} on {workers}: {ours * 1e3:.1f} ms against {bare * 1e3:.1f}"
    return require(bare / ours >= LEAST_SPEED, figures)


def bare_rank(
    rank: int, workers: int, kind: str, task: NextWord, sharding: str | None, timing: Timing
) -> None:
    """No logging, norm or checkpoints, and the same fused optimiser as ours."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    if (device := local_device(kind, rank)).type == "cuda":
        torch.cuda.set_device(device)
    model: Any = task.model().to(device)
    if workers > 1:
        use_interface_of("127.0.0.1")
        store = dist.FileStore(str(timing.note.with_name("meeting")), workers)
        backend = "nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=workers)
    if sharding:
        mesh = init_device_mesh(kind, (workers,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    elif workers > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for update, words in enumerate(task.words().split(32 * workers), start=1):
        optimizer.zero_grad()
        model(words.chunk(workers)[rank].to(device, non_blocking=True)).backward()
        optimizer.step()
        if rank == 0:
            timing.tick(update)
    if workers > 1:
        dist.destroy_process_group()


def checks(machine: Machine) -> dict[str, Callable[[], str]]:
    several, exact = machine.several, {"reproducible": True}
    resized = 1, several, 2 if several == 3 else 3

    def own_devices(check: Callable[[], str]) -> Callable[[], str]:
        return partial(over_nccl, machine, check) if machine.gpus else check

    return {
        "one worker": partial(agreement, machine, 1),
        "resume": partial(resume, machine, (1, 1, 1)),
        "resume in bf16": partial(resume, machine, (1, 1, 1), precision="bf16", **exact),
        "gloo": partial(agreement, machine, max(machine.gpus, 1) + 1),
        "NCCL": partial(over_nccl, machine, partial(agreement, machine, machine.gpus)),
        "NCCL resume": partial(over_nccl, machine, partial(resume, machine, (several,) * 3)),
        "reproducible resize": partial(resume, machine, resized, **exact),
        "regroup and wait": partial(regroup, machine),
        "regroup with fewer": partial(regroup, machine, **exact),
        "sharded against whole": partial(sharded_agreement, machine),
        "sharded resize": partial(resume, machine, resized, **exact, **SHARDED),
        "speed over a bare loop": partial(speed, machine, 1),
        "speed over bare DDP": own_devices(partial(speed, machine, several)),
        "speed over bare FSDP2": own_devices(partial(speed, machine, several, "full")),
    }


def outcome(check: Callable[[], str], seconds: float) -> tuple[str, str]:
    def give_up(*_: object) -> None:
        raise FailedError(f"not done in {seconds:.0f} seconds")

    if seconds < 1:
        return "failed", "no time was left for it"
    before = signal.signal(signal.SIGALRM, give_up)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch, chdir(scratch):
        try:
            signal.alarm(int(seconds))
            return "passed", check()
        except SkippedError as reason:
            return "skipped", str(reason)
        except FailedError as reason:
            return "failed", str(reason)
        except Exception as error:
            traceback.print_exc()
            return "failed", one_line(error)
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, before)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("words", nargs="*")
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS_FOR_ALL
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} in {sys.executable} finds no GPU")
    known = checks(machine := Machine(options.device))
    if strays := [word for word in options.words if not any(word in name for name in known)]:
        parser.error(f"no check is named {strays[0]!r}; there are: {', '.join(known)}")
    # The workers' server starts in a scratch folder, where an uninstalled checkout is not found.
    paths = str(Path(ds.__file__).parents[1]), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    print(machine, flush=True)
    failed = False
    for name, check in known.items():
        if any(word in name for word in options.words or [""]):
            began = time.monotonic()
            state, figures = outcome(check, min(SECONDS_FOR_EACH, deadline - began))
            print(f"{name:24}{state:8}{time.monotonic() - began:4.0f} s  {figures}", flush=True)
            failed |= state == "failed"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
