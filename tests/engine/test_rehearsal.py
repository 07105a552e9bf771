"""The rehearsal names what is right only on one worker, and leaves no trace in the run."""

import itertools
import random
import signal
import threading
import tracemalloc
import weakref
from collections import Counter
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import distsess as ds
from distsess.engine.rehearsal import rehearse_task
from distsess.engine.understudy import understudy
from distsess.feed.seeding import generator_states
from distsess.planning.prepare import prepare
from distsess.planning.rehearse import rehearse
from distsess.verify import verify
from tests.engine import kinds
from tests.engine.test_any_task import assert_trained_as_by_a_plain_loop, go
from tests.support.toy import Toy, settings, train

BRIEF = {"batch": {"size": 8}, "stop": {"max_updates": 1}, "checkpoint": {"every": None}}


class Sound(ds.Task):
    def __init__(self, layer=nn.Identity):
        self.layer = layer

    def model(self):
        return nn.Sequential(nn.Linear(3, 8), self.layer(), nn.Tanh(), nn.Linear(8, 3))

    def dataset(self, split):
        return TensorDataset(torch.arange(24), torch.randn(24, 3))

    def measure(self, model, batch):
        return {"loss": ds.Sum((model(batch[1]) - batch[1]).square().sum(), len(batch[1]))}


class Noise(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.2) + 0.1 * torch.randn_like(x)


class CoinFlip(nn.Module):
    def forward(self, x):
        return x * (random.random() < 0.5)


class Masked(Sound):
    def collate(self, samples):
        index, x = super().collate(samples)
        return index, x * (torch.rand_like(x) < 0.5)


class Negatives(Sound):
    def others(self, tensor):
        return tensor

    def own(self, index):
        return (index[:, None] == self.others(index)).long().argmax(1)

    def measure(self, model, batch):
        index, x = batch
        scores = model(x) @ self.others(x).T
        return {"loss": ds.Sum(functional.cross_entropy(scores, self.own(index)) * len(x), len(x))}


class Gathered(Negatives):
    def others(self, tensor):
        return ds.gather(tensor)


class GatheredWithLocalLabels(Gathered):
    def own(self, index):
        return torch.arange(len(index))


class NegativesInTraining(Negatives):
    def measure(self, model, batch):
        return (Negatives if model.training else Sound).measure(self, model, batch)


class MeanForTotal(Sound):
    def measure(self, model, batch):
        loss = super().measure(model, batch)["loss"]
        return {"loss": ds.Sum(loss.total / loss.count, loss.count)}


class Keeps(Sound):
    def __init__(self, clears=True):
        super().__init__()
        self.kept, self.clears = [], clears

    def measure(self, model, batch):
        self.kept += [] if model.training else [model(batch[1])]
        return super().measure(model, batch)

    def summarize(self, sums):
        kept, self.kept = self.kept, [] if self.clears else self.kept
        return super().summarize(sums) | (
            {"median": torch.cat(kept).median().item()} if kept else {}
        )


class GivesRows(Sound):
    calls = 0

    def measure(self, model, batch):
        return super().measure(model, batch) | {"outputs": ds.Rows(model(batch[1]))}

    def summarize(self, sums):
        self.calls += 1
        median = sums["outputs"].values.median().item() if "outputs" in sums else np.nan
        return super().summarize(sums) | {
            "median": median,
            "calls": self.calls,
            "draw": random.random(),
        }


def found(tmp_path, task, **changes):
    job = prepare(settings(tmp_path, **BRIEF | changes), task, (), fresh=False).job
    return rehearse_task(job.plan, job.task, job.datasets, torch.device("cpu"))


def normalised():
    return nn.BatchNorm1d(8)


CASES = {
    "ragged, with dropout": (Toy(), None),
    "noise": (Sound(Noise), None),
    "a layer that is dropped": (Sound(CoinFlip), None),
    "draws in collate": (Masked(), None),
    "BatchNorm": (Sound(normalised), "batch_norm"),
    "its remedy": (Sound(lambda: nn.GroupNorm(2, 8)), None),
    "negatives": (Negatives(), "cut"),
    "negatives and dropout": (Negatives(nn.Dropout), "cut"),
    "negatives and noise": (Negatives(Noise), "cut"),
    "negatives in training only": (NegativesInTraining(), "cut"),
    "their remedy": (Gathered(nn.Dropout), None),
    "half of the remedy": (GatheredWithLocalLabels(), "cut"),
    "a mean": (MeanForTotal(), "cut"),
    "kept and cleared": (Keeps(), "kept_outputs"),
    "kept for ever": (Keeps(clears=False), "kept_outputs"),
    "rows": (GivesRows(), None),
}


@pytest.mark.parametrize("case", CASES)
def test_only_a_real_fault_is_named(tmp_path, case):
    task, fault = CASES[case]
    findings = found(tmp_path, task)
    assert findings.obstacle is None
    assert findings.warnings == ([getattr(findings, fault)] if fault else [])


def test_a_small_micro_batch_is_still_cut(tmp_path):
    findings = found(tmp_path, Negatives(), reproducible=True)
    assert "4 samples give" in findings.cut


def test_rounding_is_no_fault(tmp_path):
    findings = found(tmp_path, Toy(), precision="bf16")
    assert (findings.warnings, findings.obstacle) == ([], None)


def test_only_the_first_start_and_a_dry_run_warn(tmp_path, capsys):
    for updates in (1, 2):
        train(tmp_path / "run", Negatives(), **BRIEF | {"stop": {"max_updates": updates}})
        assert capsys.readouterr().err.count("ds.gather") == (updates == 1)
    rehearse(settings(tmp_path / "dry", task=f"{__name__}:Keeps"), fresh=False)
    assert "ds.Rows" in capsys.readouterr().err


def test_a_stop_does_not_wait_for_it(tmp_path):
    class Stopped(Negatives):
        def measure(self, model, batch):
            with (tmp_path / "calls").open("a") as calls:
                calls.write("x")
            signal.raise_signal(signal.SIGTERM)
            return super().measure(model, batch)

    result = train(tmp_path / "run", Stopped(), **BRIEF)
    assert (result.state, result.spent.updates) == ("interrupted", 0)
    assert (tmp_path / "calls").read_text() == "x"


CALLS, DRAWS = 0, {}


class Jittered(list):
    def __getitem__(self, index):
        if isinstance(index, slice):
            return [self[at] for at in range(index.start, index.stop)]
        x, y = super().__getitem__(index)
        return x + self.generator.normal(), y


def from_globals():
    global CALLS
    CALLS += 1
    return CALLS / 10 + DRAWS["shift"].random()


class Stateful(kinds.Base):
    """Whatever is called once more than in a plain loop changes the weights."""

    counts: ClassVar = Counter()

    def __init__(self):
        global CALLS
        CALLS, DRAWS["shift"] = 0, np.random.default_rng(1)
        self.counts.clear()
        self.generator, self.steps = torch.Generator().manual_seed(0), torch.zeros(())

    def dataset(self, split):
        if split == "train":
            data = Jittered(super().dataset(split))
            data.generator = np.random.default_rng(0)
            return data
        return None

    def measure(self, model, batch):
        self.counts["measure"] += 1
        self.steps += 1
        shift = (self.steps + self.counts["measure"]) / 10 + torch.rand(
            (), generator=self.generator
        )
        return super().measure(model, (batch[0], batch[1] + shift + from_globals()))


def test_the_run_is_as_if_there_had_been_none(tmp_path):
    assert found(tmp_path, Stateful()).obstacle is None
    go(tmp_path, Stateful())
    assert_trained_as_by_a_plain_loop(tmp_path, Stateful)


def test_generators_and_a_global_model_are_left_as_found(tmp_path):
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    class Task(Sound):
        def model(self):
            return model

    model = Counting(3, 3)
    model.register_buffer("calls", torch.tensor(0))
    job = prepare(settings(tmp_path, **BRIEF), Task(), (), fresh=False).job
    before = generator_states()
    assert rehearse_task(job.plan, job.task, job.datasets, torch.device("cpu")).obstacle is None
    assert generator_states() == before and model.calls == 0


@pytest.mark.parametrize("held", [threading.Lock, lambda: torch.empty(2**23)])
def test_a_task_that_cannot_be_copied_trains(tmp_path, held, capsys):
    task = Negatives()
    task.held = held()
    assert found(tmp_path, task).obstacle
    assert train(tmp_path, task, **BRIEF).state == "finished"
    assert "warning" not in capsys.readouterr().err


def test_samples_are_shared_and_not_copied():
    task = Sound()
    task.table = np.zeros((2**20, 8))
    datasets = {"train": torch.utils.data.Subset(task.table[1:], range(9))}
    tracemalloc.start()
    with understudy(task, datasets) as (copy, _):
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert copy is not task and peak < task.table.nbytes / 100


@pytest.mark.parametrize("in_a_cycle", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_its_model_is_freed_before_the_runs_is_built(tmp_path, in_a_cycle):
    class Task(Keeps):
        def model(self):
            assert not alive
            self.net = super().model()
            self.net.owner = self if in_a_cycle else None
            alive[next(builds)] = self.net[0].weight
            return self.net

    alive, builds = weakref.WeakValueDictionary(), itertools.count()
    train(tmp_path, Task(), **BRIEF)
    assert next(builds) == 2


class ThriceWrong(Keeps, Negatives):
    def measure(self, model, batch):
        loss = super().measure(model, batch)["loss"]
        under_ddp = nn.parallel.DistributedDataParallel._active_ddp_module is not None
        return {"loss": ds.Sum(loss.total * (2 if under_ddp else 1), loss.count)}


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("task", "failing"), [("ThriceWrong", ["resize", "cut", "outputs"]), ("Gathered", [])]
)
def test_verify_reports_the_rehearsal_and_workers_without_reproducible(tmp_path, task, failing):
    report = verify(settings(tmp_path, task=f"{__name__}:{task}"), lambda _: None)
    assert [check.name for check in report.checks if not check.matched] == failing
    assert report.matched == (not failing) and "without" in report.checks[1].compares
