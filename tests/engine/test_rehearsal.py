"""The rehearsal names what is right only on one worker, and leaves no trace in the run."""

import atexit
import ctypes
import functools
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from typing import ClassVar

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import distsess as ds
from distsess.children import Child
from distsess.engine.rehearsal import PATIENT_SECONDS, Findings, rehearse_task
from distsess.engine.strategy import Accumulating
from distsess.planning.dry_run import try_run
from distsess.planning.prepare import prepare
from distsess.verify import verify
from distsess.worker import assembly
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


def found(tmp_path, task, seconds=PATIENT_SECONDS, **changes):
    job = prepare(settings(tmp_path, **BRIEF | changes), task, (), fresh=False).job
    return rehearse_task(job.plan, job.task, job.datasets, seconds)


class Doing(Sound):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def model(self):
        self.action()
        return super().model()


class FrozenInMeasure(Sound):
    def measure(self, model, batch):
        model[1].eval()
        return super().measure(model, batch)


class OwnAutocast(Sound):
    def measure(self, model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            errors = model(batch[1]) - batch[1].bfloat16()
        return {"loss": ds.Sum(errors.square().sum(), len(errors))}


class NarrowMean(MeanForTotal, OwnAutocast):
    pass


class Closing(TensorDataset):
    def __del__(self):
        self.tensors = None


class Uncopyable(Negatives):
    def dataset(self, split):
        self.lock = threading.Lock()
        return Closing(*super().dataset(split).tensors)


def normalised():
    return nn.BatchNorm1d(8)


CASES = {
    "ragged, with dropout": (Toy(), None),
    "noise": (Sound(Noise), None),
    "a layer that is dropped": (Sound(CoinFlip), None),
    "draws in collate": (Masked(), None),
    "BatchNorm": (Sound(normalised), "batch_norm"),
    "its remedy": (Sound(lambda: nn.GroupNorm(2, 8)), None),
    "BatchNorm that measure freezes": (FrozenInMeasure(normalised), None),
    "its own autocast": (OwnAutocast(), None),
    "a mean under its own autocast": (NarrowMean(), "cut"),
    "a lock, and data with __del__": (Uncopyable(), "cut"),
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


def test_batch_norm_is_no_fault_once_the_cut_is_fixed(tmp_path):
    assert found(tmp_path, Sound(normalised), batch={"size": 8, "micro_size": 4}) == Findings()


def test_rounding_is_no_fault(tmp_path):
    findings = found(tmp_path, Toy(), precision="bf16")
    assert (findings.warnings, findings.obstacle) == ([], None)


@pytest.mark.slow
def test_only_the_first_start_and_a_dry_run_warn(tmp_path, capsys):
    for updates in (1, 2):
        train(tmp_path / "run", Negatives(), **BRIEF | {"stop": {"max_updates": updates}})
        assert capsys.readouterr().err.count("ds.gather") == (updates == 1)
    try_run(settings(tmp_path / "dry", task=f"{__name__}:Keeps"), fresh=False)
    assert "ds.Rows" in capsys.readouterr().err


def test_a_stop_does_not_wait_for_it(tmp_path, monkeypatch):
    def stop_and_hang():
        if os.getpid() != trainer:
            os.kill(trainer, signal.SIGTERM)
            time.sleep(60)

    trainer, began = os.getpid(), time.monotonic()
    monkeypatch.setattr(assembly, "BRIEF_SECONDS", 60)
    result = train(tmp_path / "run", Doing(stop_and_hang), **BRIEF)
    assert (result.state, result.spent.updates) == ("interrupted", 0)
    assert time.monotonic() - began < 30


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


def cached_backbone():
    backbone = functools.cache(lambda: nn.Linear(3, 8))
    return lambda: nn.Sequential(backbone(), nn.Linear(8, 3))


def head_added_to_a_global():
    base = nn.Sequential(nn.Linear(3, 3))
    return lambda: base.append(nn.Linear(3, 3))


def global_with_a_counter():
    class WarmingUp(nn.Linear):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return super().forward(x) * self.steps / 20

    model = WarmingUp(3, 3)
    return lambda: model


def weight_norm_on_a_global():
    model = nn.Linear(3, 3)
    return lambda: nn.utils.weight_norm(model)


def with_model(maker):
    task = Sound()
    task.model = maker()
    return task


class Popping(Sound):
    def dataset(self, split):
        return [{"x": x} for x in torch.randn(24, 3)] if split == "train" else None

    def collate(self, samples):
        return None, torch.stack([sample.pop("x") for sample in samples])


MAKERS = (cached_backbone, head_added_to_a_global, global_with_a_counter, weight_norm_on_a_global)
TOUCHY = {maker.__name__: functools.partial(with_model, maker) for maker in MAKERS}
TOUCHY["collate_that_pops"] = Popping


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("case", TOUCHY)
def test_the_bits_are_those_of_a_run_with_none(tmp_path, monkeypatch, case):
    def bits(name):
        torch.manual_seed(0)
        return train(tmp_path / name, TOUCHY[case](), **BRIEF).weights_sha256

    rehearsed = bits("rehearsed")
    monkeypatch.setattr(assembly, "rehearse_task", lambda *_: Findings())
    assert rehearsed == bits("plain")


def test_open_files_and_connections_are_left_as_found(tmp_path, capfd):
    def use_them():
        assert data.read(20_000) == contents[1:20_001]
        print("again", file=log, flush=True)
        print("again", file=sys.__stderr__, flush=True)
        os.write(ours.fileno(), b"again")
        os.read(ours.fileno(), 5)

    (tmp_path / "data").write_bytes(contents := random.Random(0).randbytes(50_000))
    ours, theirs = socket.socketpair()
    with (tmp_path / "data").open("rb") as data, (tmp_path / "log").open("w") as log, ours, theirs:
        data.read(1)
        log.write("buffered")
        theirs.send(b"reply")
        atexit.register(handler := (tmp_path / "exited").touch)
        findings = found(tmp_path / "run", Doing(use_them))
        atexit.unregister(handler)
        assert findings == Findings() and data.read() == contents[1:]
        ours.send(b"first")
        assert (ours.recv(9, socket.MSG_DONTWAIT), theirs.recv(99)) == (b"reply", b"first")
    assert (tmp_path / "log").read_text() == "buffered" and not (tmp_path / "exited").exists()
    assert "again" not in capfd.readouterr().err


def test_shared_memory_is_left_as_found(tmp_path):
    def use_them():
        assert lock.acquire(block=False) and counter.add_(1) == 8 and not large[0]

    lock, counter = multiprocessing.Lock(), torch.tensor(7).share_memory_()
    large = np.memmap(tmp_path / "large", np.uint8, "w+", shape=2**26)
    assert found(tmp_path, Doing(use_them)) == Findings()
    assert lock.acquire(block=False) and counter == 7
    assert "signal" in found(tmp_path, Doing(lambda: large.fill(1))).obstacle
    assert not large[0]


def hang_in_native_code():
    ctypes.PyDLL(None).sleep(60)  # which keeps Python's lock


@pytest.mark.parametrize(
    ("action", "seconds", "obstacle"),
    [
        (os.abort, 30, "signal 6"),
        (sys.exit, 30, "SystemExit"),
        (hang_in_native_code, 0.1, "over 0.1 seconds"),
        (lambda: nn.Linear(10**5, 10**4, device="meta"), 30, "over 600,000,000 parameters"),
    ],
)
def test_a_mishap_is_only_an_obstacle(tmp_path, action, seconds, obstacle):
    before = set(psutil.Process().children())
    assert obstacle in found(tmp_path, Doing(action), seconds).obstacle
    assert set(psutil.Process().children()) <= before


class NeedsItsThread(Sound):
    def dataset(self, split):
        self.opened_in = os.getpid()
        return super().dataset(split)

    def model(self):
        assert os.getpid() == self.opened_in, "no thread here"
        return super().model()


@pytest.mark.slow
def test_an_obstacle_is_told_by_a_dry_run_and_stops_no_run(tmp_path, capsys):
    assert train(tmp_path / "run", NeedsItsThread(), **BRIEF).state == "finished"
    assert "warning" not in capsys.readouterr().err
    try_run(settings(tmp_path / "dry", task=f"{__name__}:NeedsItsThread"), fresh=False)
    assert "no thread here" in capsys.readouterr().err


@pytest.mark.slow
def test_it_does_not_outlive_a_killed_trainer(tmp_path):
    def hang():
        (tmp_path / "writing").write_text(str(os.getpid()))
        (tmp_path / "writing").rename(tmp_path / "pid")
        hang_in_native_code()

    trainer = Child.fork(lambda parent: found(tmp_path / "run", Doing(hang)))
    deadline = time.monotonic() + 20
    while not (tmp_path / "pid").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    copy = psutil.Process(int((tmp_path / "pid").read_text()))
    os.kill(trainer.pid, signal.SIGKILL)
    trainer.close()
    with suppress(psutil.NoSuchProcess):
        while copy.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


class ThriceWrong(Keeps, Negatives):
    def measure(self, model, batch):
        loss = super().measure(model, batch)["loss"]
        callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
        is_wrong = any(isinstance(each, Accumulating) and each.group.size > 1 for each in callers)
        return {"loss": ds.Sum(loss.total * (2 if is_wrong else 1), loss.count)}


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("task", "failing"), [("ThriceWrong", ["resize", "cut", "outputs"]), ("Gathered", [])]
)
def test_verify_reports_the_rehearsal_and_workers_without_reproducible(tmp_path, task, failing):
    report = verify(settings(tmp_path, task=f"{__name__}:{task}"), lambda _: None)
    assert [check.name for check in report.checks if not check.matched] == failing
    assert report.matched == (not failing) and "without" in report.checks[1].compares
