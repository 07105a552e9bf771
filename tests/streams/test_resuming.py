"""A stream is brought back exactly, or is caught."""

import os
import random

import pytest
import torch

import distsess as ds
from distsess.config.text import merged
from distsess.store.record import read_run
from tests.support import streams
from tests.support.streams import Noting, Plain, Stateful, Streamed, cut_at, lightly
from tests.support.toy import Toy, essence, killed_on, settings, train, train_on

pytestmark = pytest.mark.slow
LONG = {
    "batch": {"size": 8},
    "validation": {"every": "13 updates", "readings": 3, "min_improvement": 10},
    "checkpoint": {"every": "5 updates"},
    "stop": {"max_updates": 36},
    "tracking": {"every": "50 updates"},
}
"""With 150 samples an epoch is 19 updates. From update 26 it rolls back to the 12th."""
ONCE = {"checkpoint": {"every": "5 updates"}, "stop": {"max_epochs": 1}}


def amended(run_dir, task, **changes):
    return ds.TrainingSession(settings(run_dir, **changes), task).train(amend=True)


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (Plain, "since it has no state_dict"),
        (Stateful, None),
        (streams.Drawing, None),
        (streams.Shrinking, None),
        (streams.Buffered, "its state_dict did not bring it back "),
        (streams.Unstorable, "its state_dict cannot be stored"),
    ],
)
def test_resumes_and_roll_backs_are_exact(tmp_path, capfd, kind, said):
    class Replayed(Plain):
        """The same samples, by the plainest way."""

        def set_epoch(self, epoch):
            getattr(self.data, "set_epoch", lambda _: None)(epoch)

        def __iter__(self):
            return iter(self.data)

    expected = train(tmp_path / "a", Streamed(lambda data: Replayed(kind(data)), 150), **LONG)
    assert [back.to_update for back in expected.rollbacks] == [12]
    capfd.readouterr()
    for update in (13, 20, 30):
        cut_at(update, tmp_path / "b", Streamed(kind, 150), **LONG)
    assert essence(train(tmp_path / "b", Streamed(kind, 150), **LONG)) == essence(expected)
    shown = capfd.readouterr().err
    assert (said in shown and "The replay took" in shown) if said else "eplay" not in shown, shown


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_dict_spares_the_replay(tmp_path, drop_last):
    reads = {}
    for kind in (Plain, Stateful):
        task, changes = Streamed(kind, 600, 0), lightly(batch={"size": 20, "drop_last": drop_last})
        train(tmp_path / kind.__name__, task, **changes, stop={"max_updates": 20})
        Plain.reads = 0
        train(tmp_path / kind.__name__, task, **changes, stop={"max_updates": 21})
        reads[kind] = Plain.reads
    assert reads[Plain] > 400 and reads[Stateful] <= 80


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (Plain, {}),
        (streams.Drawing, {"batch": {"drop_last": True}, "cluster": {"sharding": "full"}}),
    ],
)
def test_kills_and_resizes_give_the_same_bits(tmp_path, kind, more):
    task, changes = Streamed(kind, 150), merged(LONG | {"reproducible": True}, more)
    expected = train(tmp_path / "a", task, **changes)
    killed_on(3, tmp_path / "b", lambda event: event.spent.updates >= 19, task, **changes)
    assert essence(train_on(2, tmp_path / "b", task, **changes)) == essence(expected)


def test_workers_skip_and_gather_as_one_does(tmp_path):
    class Gathering(Streamed):
        def measure(self, model, batch):
            numbers = ds.gather(torch.tensor(batch[0]))
            measured = super().measure(model, batch)
            loss = measured["loss"]
            spoilt = loss.total * (float("nan") if 6 in batch[0] and model.training else 1)
            whole = ds.Sum(numbers.sum() * len(batch[0]), len(batch[0]))
            return measured | {"loss": ds.Sum(spoilt, loss.count), "whole": whole}

    task, changes = Gathering(samples=9, dropout=0), lightly(stop={"max_epochs": 1})
    alone, shared = (train_on(n, tmp_path / str(n), task, **changes) for n in (1, 3))
    assert shared.skipped == alone.skipped and alone.skipped[0].samples == [6]
    assert shared.test == pytest.approx(alone.test)


class Unseeded(Plain):
    def __iter__(self):
        return iter(random.Random().sample(self.data, len(self.data)))


def test_an_unseeded_stream_is_caught_before_the_first_update(tmp_path):
    with pytest.raises(ds.InputError, match=r"train split does not repeat itself.*Seed any"):
        train(tmp_path, Streamed(Unseeded), **ONCE)
    assert read_run(str(tmp_path)).result.spent.updates == 0
    assert train(tmp_path, Streamed(streams.Drawing), **ONCE).state == "finished"


def test_an_unseeded_validation_stream_is_caught_before_anything_is_written(tmp_path):
    with pytest.raises(ds.InputError, match=r"validation split does not repeat itself.*Seed any"):
        train(tmp_path / "run", Streamed(others=Unseeded))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("has_state", [False, True])
def test_one_that_strays_late_is_caught_at_a_roll_back(tmp_path, has_state):
    class Straying(Stateful if has_state else Plain):
        def __iter__(self):
            for index, x, y in super().__iter__():
                yield index, x, y + random.Random().random() * (index == 150)

    def back(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 45:
            return ds.Anneal(roll_back=True)
        return None

    changes = lightly(validation={"every": "25 updates", "readings": 1}, stop={"max_epochs": 1})
    remedy = "or remove that method" if has_state else "Seed any"
    with pytest.raises(ds.InputError, match=f"first 181 samples of epoch 1 differ.*{remedy}"):
        train(tmp_path, Streamed(Straying, 203), [back], **changes)


@pytest.mark.parametrize(
    ("kind", "change", "complaint", "rest"),
    [
        (Plain, lambda data: data[1:], "differ from before", [101, 102, 103, 104]),
        (Stateful, lambda data: data[1:], "differ from before", [101, 102, 103, 104]),
        (Plain, lambda data: data[:50], "are all that it has now", [0, 1, 2, 3]),
    ],
)
def test_changed_data_are_caught_and_may_be_amended(tmp_path, kind, change, complaint, rest):
    train(tmp_path, Noting(kind, 203), **lightly(stop={"max_updates": 25}))
    task = Noting(lambda data: kind(change(data)), 203)
    changes = lightly(stop={"max_updates": 27})
    with pytest.raises(ds.InputError, match=f"{complaint}.*pass --amend"):
        train(tmp_path, task, **changes)
    assert not task._seen
    assert amended(tmp_path, task, **changes).state == "finished"
    assert task._seen[0] == rest
    assert train(tmp_path, task, **lightly(stop={"max_updates": 30})).state == "finished"


def test_changed_data_are_caught_between_epochs_and_in_validation(tmp_path):
    def other(data):
        return Plain(data[::-1])

    for name, task in (("train", Streamed(other)), ("validation", Streamed(others=other))):
        train(tmp_path / name, Streamed(), **lightly(stop={"max_epochs": 2}))
        changes = lightly(stop={"max_epochs": 3})
        with pytest.raises(ds.InputError, match=f"the {name} split does not repeat"):
            train(tmp_path / name, task, **changes)
        assert amended(tmp_path / name, task, **changes).state == "finished"
        assert train(tmp_path / name, task, **lightly(stop={"max_epochs": 4})).state == "finished"


def test_an_amendment_keeps_the_place_and_the_bookmark(tmp_path):
    train(tmp_path, Noting(Stateful, 200, 0), **lightly(stop={"max_updates": 30}))
    task, Plain.reads = Noting(Stateful, 200, 0), 0
    amended(tmp_path, task, **lightly(batch={"size": 3}, stop={"max_updates": 31}))
    assert task._seen == [[120, 121, 122]] and Plain.reads < 50


def test_indexed_data_may_be_amended_into_a_stream_and_back(tmp_path):
    def changes(updates):
        return lightly(batch={"shuffle": False}, stop={"max_updates": updates})

    train(tmp_path, Toy(validation=0), **changes(11))
    task = Noting(validation=0)
    amended(tmp_path, task, **changes(22))
    assert [number for batch in task._seen for number in batch] == list(range(41))
    assert amended(tmp_path, Toy(validation=0), **changes(24)).candidate.epoch == 3


class ByRank(Plain):
    def __iter__(self):
        group = torch.distributed
        rank, size = (
            (group.get_rank(), group.get_world_size()) if group.is_initialized() else (0, 1)
        )
        return iter(self.data[rank::size])


class ByProcess(Plain):
    def __iter__(self):
        return iter([*self.data[:40], (os.getpid(), *self.data[40][1:])])


@pytest.mark.parametrize("kind", [ByRank, ByProcess])
def test_ranks_that_read_different_samples_are_caught(tmp_path, kind):
    with pytest.raises(ds.InputError, match=r"rank 1 read others.*do not split it by rank"):
        train_on(2, tmp_path, Streamed(kind), **lightly(stop={"max_epochs": 1}))
    assert train_on(2, tmp_path, Streamed(), **lightly(stop={"max_epochs": 1})).spent.samples == 41
