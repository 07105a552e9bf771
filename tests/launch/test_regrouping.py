"""Survivors go on in their own processes, and the unbroken run comes out."""

import signal
import socket
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import distsess as ds
from distsess.config.text import merged
from distsess.engine import guard, strategy
from distsess.engine.exchange import Exchange
from distsess.engine.transport import LostPeerError
from distsess.store.record import read_run
from tests.support.mortal import Fate, rank
from tests.support.toy import Toy, essence, rows, train_on
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# No roll-back, so an update of progress is trained once, and no commit but a verdict's.
STRAIGHT = {
    "stop": {"max_epochs": 3, "rule": "epoch-count"},
    "validation": {"patience": 100, "readings": 5},
    "checkpoint": {"every": "1000 updates"},
    "tracking": {"every": "4 updates"},
    "batch": {"size": 6, "micro_size": 2},
    "optimizer": {"lr": 0.02},
}
EXACT = {"reproducible": True}


class Mortal(Toy):
    def __init__(self):
        super().__init__(samples=72)
        self.fate = None

    def model(self):
        return torch.nn.Sequential(Centring(), *super().model())


class Centring(torch.nn.Module):
    """Its buffer follows the data as BatchNorm's do, and changes the result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(3))

    def forward(self, x):
        centred = x - self.running_mean
        if self.training:
            self.running_mean.lerp_(x.sum(0), 0.1)
        return centred


def story(run_dir):
    """The history without its times and starts."""
    return [
        replace(
            event,
            spent=replace(event.spent, seconds=0),
            **({"seconds": {}} if isinstance(event, ds.Trained) else {}),
        )
        for event in read_run(str(run_dir)).history()
        if not isinstance(event, ds.Started)
    ]


def sizes(run_dir):
    return [e.workers for e in read_run(str(run_dir)).history() if isinstance(e, ds.Started)]


def survive(tmp_path, deaths, kind=Mortal, workers=3, hooks=list, how=signal.SIGKILL, **changes):
    """Checks the run against an unbroken one. Returns its fate, and the updates it repeated."""
    changes = merged(STRAIGHT, changes)
    callbacks = changes.pop("watchers", [])
    unbroken = train_on(workers, tmp_path / "unbroken", kind(), callbacks, hooks(), **changes)
    task = kind()
    task.fate = fate = Fate(tmp_path / "fate", deaths, how)
    result = train_on(workers, tmp_path / "run", task, callbacks, hooks(), True, **changes)
    assert fate.all_met
    assert essence(result) == essence(unbroken)
    assert story(tmp_path / "run") == story(tmp_path / "unbroken")
    return fate, sorted({update for (update, _), n in Counter(fate.steps).items() if n > 1})


def pids(fate):
    return {pid for _, pid in fate.steps}


class Paced(Mortal):
    """A replacement comes after the survivors have gone on without it, and before the end."""

    def dataset(self, split):
        if self.fate and (dead := self.fate.met):
            wait_until((self.fate.folder / f"went on after {dead}").exists, "the survivors")
        return super().dataset(split)

    def measure(self, model, batch):
        if self.fate and model.training and dist.get_world_size() < 3:
            (self.fate.folder / f"went on after {self.fate.met}").touch()
            time.sleep(0.5)
        return super().measure(model, batch)


def test_a_reproducible_run_loses_each_rank_and_goes_on_with_fewer_meanwhile(tmp_path):
    from tests.tracking.board import shown_in  # here, since every worker imports this file

    deaths = {("exchange", 3): 0, ("step", 15): 1, ("exchange", 27): 2}
    board = {"tensorboard": str(tmp_path / "board")}
    fate, repeated = survive(tmp_path, deaths, Paced, tracking=board, **EXACT)
    assert not repeated
    whole, broken = (shown_in(*tmp_path.glob(f"board/{run}-*")) for run in ("unbroken", "run"))
    for name in ("train/loss", "window/reading", "epoch/loss", "test/loss"):
        assert broken.numbers[name] == whole.numbers[name] != []
    assert sizes(tmp_path / "run")[:5] == [3, 2, 3, 2, 3]
    assert len(pids(fate)) <= 6
    result = read_run(str(tmp_path / "run")).result
    losses = [(each.cause, each.rank, each.host, each.updates_lost) for each in result.incidents]
    assert losses == [("worker died", rank, socket.gethostname(), 0) for rank in range(3)]
    assert result.time.repeated == 0 < sum(each.seconds_lost for each in result.incidents)


@pytest.mark.parametrize("compression", [None, "bf16"])
def test_without_reproducible_they_commit_and_wait_for_the_replacement(tmp_path, compression):
    deaths = {("exchange", 3): 0, ("step", 15): 0, ("step", 27): 2}
    changes = {"cluster": {"compression": compression}, "validation": {"average": not compression}}
    fate, repeated = survive(tmp_path, deaths, **changes)
    assert not repeated
    assert len(pids(fate)) == 6


def test_a_range_goes_on_with_its_fewest(tmp_path):
    task = Paced()
    task.fate = Fate(tmp_path / "fate", {("step", 3): 1})
    changes = merged(STRAIGHT, {"precision": "float64"})
    unbroken = train_on(1, tmp_path / "unbroken", Toy(72), **changes)
    task.model = Toy().model
    result = train_on((2, 3), tmp_path / "run", task, replaces=True, **changes)
    assert sizes(tmp_path / "run")[:2] == [3, 2]
    assert result.test == pytest.approx(unbroken.test, rel=1e-9)


@pytest.mark.parametrize("place", ["capture", "write"])
def test_a_centre_that_rank_0_had_not_stored_comes_from_its_heir(tmp_path, place):
    _, repeated = survive(tmp_path, {(place, 10): 0}, **EXACT)  # the first window is 8 to 12
    assert not repeated


class Counting:
    every = "3 updates"

    def __init__(self):
        self.seen = 0

    def __call__(self, event):
        if isinstance(event, ds.Trained):
            self.seen += 1
            return [ds.Log("seen", self.seen), ds.Anneal(0.9)]
        return None

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_the_heir_takes_over_callbacks_and_the_history_that_was_not_committed(tmp_path):
    deaths = {("step", 7): 0, ("exchange", 17): 0}
    _, repeated = survive(tmp_path, deaths, watchers=[Counting()], **EXACT)
    assert not repeated


class Schedule(ds.Hook):
    """Counts for itself, sets what no snapshot holds, and prunes."""

    calls = 0

    def before_update(self, model, progress):
        self.calls += 1
        model[3].p = 0.01 * self.calls
        model[1].weight.data[0] = 0

    def after_update(self, model, progress):
        model[1].bias.data *= 0.99

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Decay(ds.Hook):
    def before_update(self, model, progress):
        model[1].weight.data *= 0.99


class Restless(Mortal):
    def measure(self, model, batch):
        if model.training:
            model[1].weight.data *= 0.99
        return super().measure(model, batch)


class Thawing(Mortal):
    def model(self):
        model = super().model()
        model[1].requires_grad_(False)
        model.register_buffer("passes", torch.zeros(()))
        return model

    def measure(self, model, batch):
        model.passes += model.training
        model[1].requires_grad_(bool(model.passes > 5))
        return super().measure(model, batch)


class Talkative(Mortal):
    def model(self):
        self.rank = dist.get_rank()
        return super().model()

    def measure(self, model, batch):
        dist.barrier() if model.training else None
        assert self.rank == dist.get_rank()
        return super().measure(model, batch)


@pytest.mark.parametrize("mode", [{}, EXACT], ids=["plain", "reproducible"])
def test_hooks_of_an_update_that_was_cut_short_count_once(tmp_path, mode):
    deaths = {("exchange", 5): 0, ("exchange", 18): 1}
    _, repeated = survive(tmp_path, deaths, hooks=lambda: [Schedule()], **mode)
    assert not repeated


@pytest.mark.parametrize(
    "changes",
    [
        {"hooks": lambda: [Decay()], **EXACT},
        {"kind": Restless},
        {"kind": Thawing},
        {"kind": Talkative, **EXACT},
        {"cluster": {"sharding": "full"}, **EXACT},
    ],
    ids=["decay in a hook", "decay in measure", "thaw in measure", "own collective", "sharded"],
)
def test_in_doubt_the_survivors_start_over_from_the_last_commit(tmp_path, changes):
    fate, repeated = survive(tmp_path, {("exchange", 5): 0}, **changes)
    assert repeated == [0, 1, 2, 3, 4]
    assert len(pids(fate)) <= 4


class Following(Mortal):
    """It reads a weight and then overwrites it, so only the loss shows a second pass."""

    def measure(self, model, batch):
        measured = super().measure(model, batch)
        if model.training:
            model[1].bias.detach().copy_(model[1].weight.detach()[:, 0])
        return measured


class Codebook(Centring):
    def __init__(self):
        super().__init__()
        self.running_mean = torch.zeros(2**17, 3)

    def forward(self, x):
        centred = x - self.running_mean[0]
        self.running_mean.data.lerp_(x.sum(0), 0.1 * self.training)
        return centred


class Layered(Mortal):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def model(self):
        return torch.nn.Sequential(self.first(), *super().model()[1:])

    def collate(self, samples):  # BatchNorm needs two rows
        indices, x, y = super().collate(samples)
        return indices, torch.cat([x, torch.eye(3)]), torch.cat([y, torch.ones(3)])


@pytest.mark.parametrize(
    ("kind", "update"),
    [
        (Following, 5),
        (partial(Layered, Codebook), 5),
        (partial(Layered, partial(torch.nn.LazyBatchNorm1d, affine=False)), 0),
    ],
    ids=["a weight overwritten", "a large buffer through .data", "a lazy buffer"],
)
def test_what_cannot_be_taken_back_does_not_count_twice(tmp_path, kind, update):
    survive(tmp_path, {("exchange", update): 1}, kind, workers=2, stop={"max_epochs": 1})


class Awkward(ds.Hook):
    """It has no state at first, and then one that `deepcopy` refuses, with odd strides."""

    def after_update(self, model, progress):
        self.norm = model[1].weight.norm()

    def state_dict(self):
        return {"norm": self.norm, "none": np.zeros(0, int), "one": torch.ones(1, 3).double()[:, 0]}

    def load_state_dict(self, state):
        self.norm = state["norm"]


def test_any_state_that_a_snapshot_can_hold_passes_to_a_replacement(tmp_path):
    changes = {"workers": 2, "hooks": lambda: [Awkward()], "stop": {"max_epochs": 1}}
    _, repeated = survive(tmp_path, {("exchange", 5): 0}, **changes)
    assert not repeated


class Observing(Mortal):
    """Evaluation writes to a buffer, and each training pass says which it has found."""

    def measure(self, model, batch):
        found = model[0].running_mean.sum().item()
        if not model.training:
            model[0].running_mean += batch[1].sum(0) / 100
        return super().measure(model, batch) | {f"rank {rank()}": ds.Sum(found, 1)}


def test_of_buffers_that_evaluation_writes_to_every_rank_trains_on_rank_0s(tmp_path):
    changes = {"batch": {"size": 4}, "validation": {"batch_size": 4}, "stop": {"max_epochs": 2}}
    train_on(2, tmp_path, Observing(), **changes)
    summaries = [event.metrics for event in story(tmp_path) if isinstance(event, ds.Trained)]
    assert len(summaries) > 20
    assert all(metrics["rank 0"] == metrics["rank 1"] for metrics in summaries)


class Contrasting(Mortal):
    def measure(self, model, batch):
        measured = super().measure(model, batch)
        mine = measured["loss"].total.reshape(1)
        extra = ds.gather(mine).sum().sqrt() if model.training else 0
        return measured | {"loss": ds.Sum(mine[0] + extra, measured["loss"].count)}


def test_a_task_that_gathers_waits_even_with_reproducible(tmp_path):
    _, repeated = survive(tmp_path, {("exchange", 5): 1}, Contrasting, **EXACT)
    assert not repeated
    assert set(sizes(tmp_path / "run")) == {3}


class AsOnGpus(Mortal):
    """The host runs ahead, and an exchange that is aborted ends as if it had worked."""

    def model(self):
        guard.runs_ahead = lambda device: True
        if self.fate:
            strategy.Exchange = Spoilt
        return super().model()


class Spoilt(Exchange):
    def finish(self, scores):
        try:
            super().finish(scores)
        except LostPeerError:
            self._group.cut()
            scores.fill_(1)
            for bucket in self._buckets:
                bucket.total.fill_(1)
                bucket.give_back()


def test_what_an_aborted_exchange_leaves_is_never_stepped_on(tmp_path):
    deaths = {("exchange", 2): 1, ("exchange", 15): 0}  # the second is its leg's last update
    _, repeated = survive(tmp_path, deaths, AsOnGpus, **EXACT)
    assert {*repeated} <= {2, 15}  # where `step` was called, it did nothing


class Streamed(Paced):
    def dataset(self, split):
        data = rows(split, self.sizes[split])
        return (row for row in data) if split != "test" else data


def test_a_stream_goes_on_and_a_replacement_finds_its_place(tmp_path):
    deaths = {("exchange", 5): 0, ("step", 11): 0, ("step", 25): 1}
    _, repeated = survive(tmp_path, deaths, Streamed, **EXACT)
    assert not repeated


def test_a_frozen_worker_is_dropped_after_the_timeout(tmp_path, capsys):
    cluster = {"timeout": "10 seconds"}
    _, repeated = survive(tmp_path, {("exchange", 5): 0}, how=signal.SIGSTOP, cluster=cluster)
    assert not repeated
    assert "rank 0 was silent" in capsys.readouterr().err


def test_losses_are_bounded(tmp_path):
    task = Mortal()
    task.fate = Fate(tmp_path / "fate", {("step", 3): 1, ("step", 6): 0})
    with pytest.raises(ds.RunError, match="signal 9"):
        train_on(2, tmp_path / "run", task, replaces=True, cluster={"max_restarts": 1})
    assert read_run(str(tmp_path / "run")).result.spent.updates >= 4
