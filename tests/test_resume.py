"""Kill it anywhere, resize it at will."""

import math
from collections import Counter
from pathlib import Path

import pytest
import torch

import distsess as ds
from distsess.control.order import Order
from distsess.store.record import read_run
from distsess.store.snapshot import read_snapshot
from tests.support.toy import Toy, essence, killed_on, train, train_on


def story(run_dir):
    return [
        (type(event), event.spent.updates, event.learning_rate, getattr(event, "metrics", None))
        for event in read_run(str(run_dir)).history()
        if not isinstance(event, ds.Started)
    ]


def at_update(number):
    return lambda event: event.spent.updates >= number


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_sigkill_anywhere_gives_the_unbroken_run(tmp_path, workers):
    unbroken = train_on(workers, tmp_path / "unbroken")
    back = unbroken.rollbacks[0].spent_updates
    # Mid-epoch, at each reading of the first window, on the epoch's boundary, around a roll-back.
    updates = range(2, 14) if workers == 1 else (3, 9)
    for when in (
        *map(at_update, updates),
        lambda e: isinstance(e, ds.RolledBack),
        at_update(back + 2),
    ):
        killed_on(workers, tmp_path / "killed", when)
    assert essence(train_on(workers, tmp_path / "killed")) == essence(unbroken)
    assert story(tmp_path / "killed") == story(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_reproducible_run_survives_resizing(tmp_path):
    unbroken = train(tmp_path / "unbroken", reproducible=True)
    for workers, update in ((2, 4), (3, 9), (1, 17), (2, 30)):
        killed_on(workers, tmp_path / "resized", at_update(update), reproducible=True)
    assert essence(train_on(3, tmp_path / "resized", reproducible=True)) == essence(unbroken)
    assert unbroken.rollbacks


class Logged(Toy):
    """Writes down each training sample that is read."""

    def __init__(self, log):
        super().__init__(samples=42, validation=0)
        self.log = log

    def dataset(self, split):
        data = super().dataset(split)
        return data and LoggedRows(data, self.log)


class LoggedRows:
    def __init__(self, data, log):
        self.data, self.log = data, log

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        with self.log.open("a") as log:
            log.write(f"{index} ")
        return self.data[index]


@pytest.mark.slow
def test_each_sample_is_read_once_an_epoch_across_resizes(tmp_path):
    task = Logged(tmp_path / "log")
    for workers, updates in ((2, 2), (1, 4), (3, 7), (2, 14)):
        train_on(workers, tmp_path / "run", task, batch={"size": 6}, stop={"max_updates": updates})
    read = list(map(int, task.log.read_text().split()))
    rehearsed, read = read[:8], read[8:]  # four samples, whole and halved
    assert Counter(rehearsed) == Counter(Order(42, 1).samples(1, 0, 4) * 2)
    for epoch, samples in enumerate((read[:42], read[42:]), start=1):
        order = Order(42, 1).samples(epoch, 0, 42)
        for start in range(0, 42, 6):
            assert Counter(samples[start : start + 6]) == Counter(order[start : start + 6])
    assert len(read) == 84


@pytest.mark.slow
@pytest.mark.parametrize("update", [12, 16])
def test_loader_processes_change_nothing(tmp_path, update):
    unbroken = train(tmp_path / "unbroken")
    killed_on(1, tmp_path / "killed", at_update(update), batch={"loader_workers": 2})
    assert essence(train(tmp_path / "killed", batch={"loader_workers": 2})) == essence(unbroken)


def test_a_roll_back_restores_weights_optimiser_and_data_position(tmp_path):
    """With the rate left alone, the replay must repeat the abandoned updates bit for bit."""
    events = []
    train(tmp_path, callbacks=[events.append], validation={"anneal_factor": 1})
    back = next(event for event in events if isinstance(event, ds.RolledBack))
    losses = {e.spent.updates: e.metrics for e in events if isinstance(e, ds.Trained)}
    abandoned = range(1, back.spent.updates - back.to_spent_updates + 1)
    assert len(abandoned) == 14
    for step in abandoned:
        assert losses[back.spent.updates + step] == losses[back.to_spent_updates + step]


class Spiking(Toy):
    """Goes wrong once, on the last rank only."""

    def __init__(self, where):
        super().__init__()
        self.where, self.calls = where, Counter()

    def measure(self, model, batch):
        sums = super().measure(model, batch)
        self.calls[model.training] += 1
        total, count = sums["loss"].total, sums["loss"].count
        if torch.distributed.get_rank() == 1:
            if (self.where, model.training, self.calls[True]) == ("loss", True, 14):
                total = total + math.inf
            if (self.where, model.training, self.calls[True]) == ("gradient", True, 14):
                total = total + (model[0].bias * 0).sqrt().sum()
            if (self.where, model.training, self.calls[False]) == ("reading", False, 40):
                total = total * math.nan
        return sums | {"loss": ds.Sum(total, count)}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["loss", "gradient", "reading"])
def test_divergence_on_one_rank_rolls_all_back_and_reaches_no_snapshot(tmp_path, where):
    changes = {"checkpoint": {"keep": "all"}, "validation": {"patience": None}}
    result = train_on(2, tmp_path, Spiking(where), stop={"max_epochs": 2}, **changes)
    (rollback,) = result.rollbacks
    assert (rollback.to_epoch, rollback.to_update, rollback.learning_rate) == (1, 8, 0.1)
    assert result.state == "finished"
    snapshots = list(Path(tmp_path, "snapshots").glob("*.h5"))
    assert len(snapshots) > 20
    for path in snapshots:
        for array in read_snapshot(path).weights.arrays.values():
            assert torch.from_numpy(array.data).isfinite().all()


class Counting:
    every = "5 updates"

    def __init__(self):
        self.seen = []

    def __call__(self, event):
        if isinstance(event, ds.Trained):
            self.seen.append(event.spent.updates)
            return ds.Stop() if len(self.seen) == 4 else None
        return None

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.slow
def test_a_callbacks_state_and_stop_survive_a_resume(tmp_path):
    def crash(event):
        if event.spent.updates == 13:
            raise KeyError("crash")

    with pytest.raises(KeyError):
        train(tmp_path, callbacks=[Counting(), crash])
    result = train(tmp_path, callbacks=[counting := Counting()])
    assert (counting.seen, result.reason) == ([5, 10, 15, 20], "callback")
    assert train(tmp_path, callbacks=[Counting()]) == result
    assert train(tmp_path, stop={"max_updates": 22}).spent.updates == 22
