"""What a run on a stream does, against a plain loop and against the same data with an index."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import distsess as ds
from distsess.engine import guard
from distsess.feed.seeding import seed_generators
from tests.support import streams
from tests.support.streams import Endless, Noting, Plain, Streamed, lightly
from tests.support.toy import Toy, essence, rows, settings, train

ALIKE = {
    "validation": {"readings": 1},
    "batch": {"shuffle": False},
    "stop": {"max_epochs": 4},
    "tracking": {"every": "50 updates"},
}


@pytest.mark.parametrize(
    ("samples", "drop_last"), [(11, False), (11, True), (12, False), (12, True), (3, False)]
)
def test_it_trains_as_a_plain_loop_does(tmp_path, samples, drop_last):
    task = Streamed(streams.generator, samples, validation=0, dropout=0)
    changes = {"batch": {"drop_last": drop_last}, "optimizer": {"name": "sgd", "lr": 0.1}}
    result = train(tmp_path, task, **lightly(stop={"max_epochs": 2}, **changes))

    seed_generators("model", 1)
    model, updates = task.model(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = Plain(rows("train", samples))
    for _ in range(2):
        for _, x, y in DataLoader(data, 4, collate_fn=task.collate, drop_last=drop_last):
            optimizer.zero_grad()
            (model(x)[:, 0] - y).square().mean().backward()
            optimizer.step()
            updates += 1
    assert (result.reason, result.spent.updates) == ("max_epochs", updates)
    torch.testing.assert_close(ds.load(tmp_path, task).state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"batch": {"drop_last": True, "size": {"0 epochs": 4, "1 epochs": 7}}},
        {"batch": {"micro_size": 3}, "stop": {"max_samples": 55}},
        {"validation": {"every": "2 epochs"}, "stop": {"max_epochs": 5}},
        {"validation": {"every": "7 updates", "readings": 3}, "stop": {"max_updates": 20}},
        {"validation": {"monitor": ["train"], "confidence": 0.6, "batch_size": 5}},
        {"optimizer": {"schedule": {"type": "step", "warmup": "10%"}}, "stop": {"max_updates": 21}},
    ],
    ids=str,
)
def test_it_makes_the_decisions_and_events_of_indexed_data_in_that_order(tmp_path, changes):
    def run(name, task):
        events = []
        given = streams.merged(lightly(**ALIKE), changes)
        result = train(tmp_path / name, task, [events.append], **given)
        kept = [e for e in events if isinstance(e, ds.Validated | ds.EpochEnded | ds.RolledBack)]
        return essence(result), [replace(e, spent=replace(e.spent, seconds=0)) for e in kept]

    stream = Streamed(streams.Stateful, 21, 6, others=streams.Stateful)
    assert run("stream", stream) == run("list", Toy(21, 6))


@pytest.mark.slow
def test_each_epoch_has_its_own_length_whatever_len_and_shuffle_say(tmp_path):
    class Boasting(streams.Shrinking):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            raise AssertionError

    task, events = Noting(Boasting, 9, validation=0), []
    train(tmp_path, task, [events.append], **lightly(stop={"max_epochs": 3}))
    assert task._seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8], [3, 4, 5, 6], [7, 8], [6, 7, 8]]
    trained = [event for event in events if isinstance(event, ds.Trained)]
    assert [event.epoch_updates for event in trained] == [None, None, 3, None, 2, 1]
    assert [event.updates_left for event in trained] == [None] * 5 + [0]

    with pytest.raises(ds.InputError, match=r"no samples in epoch 4.*lower stop\.max_epochs"):
        train(tmp_path, task, **lightly(stop={"max_epochs": 4}))
    assert train(tmp_path, task, **lightly(stop={"max_epochs": 3})).state == "finished"


@pytest.mark.slow
def test_endless_streams_are_not_counted_and_the_notes_say_how_to_bound_them(tmp_path, capfd):
    task = Streamed(Endless, others=Endless)

    def stop(event):
        raise KeyError("seen enough")

    with pytest.raises(Exception, match="seen enough"):
        train(tmp_path / "open", task, [stop], validation={"monitor": ["train"]})
    notes = capfd.readouterr().err
    keys = ("validation.every", "stop.max_updates", "validation.max_samples", "test.max_samples")
    assert all(f"endless, set {key}" in notes for key in keys)

    validation = {"every": "4 updates", "readings": 3, "max_samples": 15, "monitor": ["train"]}
    bounds = lightly(validation=validation, test={"max_samples": 6}, stop={"max_updates": 9})
    Plain.reads, events = 0, []
    result = train(tmp_path / "bounded", task, [events.append], **bounds)
    assert [(v.update, len(v.readings)) for v in result.validations] == [(4, 3), (8, 3), (9, 1)]
    verdict = next(event for event in events if isinstance(event, ds.Validated))
    assert (verdict.samples, verdict.batches) == (15, 4)
    assert verdict.metrics["validation"]["index"] == (sum(range(13)) + 1) / 15
    assert verdict.metrics["train"]["index"] == 7
    assert result.test["index"] == 10 / 6
    assert Plain.reads < 200
    shown = capfd.readouterr().err
    assert "is endless" not in shown and "epoch 1 update 9 " in shown


def test_a_stream_that_ends_inside_a_window_closes_the_run_with_a_verdict(tmp_path):
    changes = lightly(validation={"every": "7 updates"}, stop={"max_epochs": 1})
    result = train(tmp_path, Streamed(), **changes)
    assert [(v.update, len(v.readings)) for v in result.validations] == [(7, 7), (11, 1)]


@pytest.mark.slow
def test_a_stream_that_the_task_keeps_is_copied_for_each_pass(tmp_path):
    class Keeping(Streamed):
        def prepare(self):
            self._kept = {split: Streamed.dataset(self, split) for split in self.sizes}

        def dataset(self, split):
            return self._kept[split]

    changes = lightly(validation={"monitor": ["train"], "every": "9 updates", "readings": 1})
    changes["stop"] = {"max_epochs": 2}
    with pytest.raises(ds.InputError, match=r"same generator at every call.*Make a new one"):
        train(tmp_path / "a", Keeping(streams.generator), **changes)
    expected = train(tmp_path / "a", Streamed(streams.generator), **changes)
    kept = train(tmp_path / "b", Keeping(streams.Stateful, others=streams.Stateful), **changes)
    assert essence(kept) == essence(expected)


def test_lengths_gets_the_batch_and_rows_come_back_in_order(tmp_path):
    class Ranked(Noting):
        def lengths(self, dataset, indices):
            return [len(dataset[index][1]) for index in indices]

        def measure(self, model, batch):
            return super().measure(model, batch) | {"number": ds.Rows(list(batch[0]))}

    task, events = Ranked(), []
    changes = lightly(batch={"micro_size": 2}, stop={"max_updates": 1})
    train(tmp_path, task, [events.append], **changes)
    assert task._seen == [[2, 1], [3, 0]]  # of lengths 6 and 1, and 4 and 3
    (verdict,) = (event for event in events if isinstance(event, ds.Validated))
    assert list(verdict.rows["number"].values) == list(range(13))


class Spoilt(Streamed):
    """Its samples are dictionaries, from which `collate` takes things out."""

    bad = (5, 8, 9, 10, 11, 16)

    def dataset(self, split):
        data = rows(split, 17) if split == "train" else ()
        spoil = [(n, torch.ones(1, 3) * math.nan, torch.ones(1)) for n in range(17)]
        return (
            self._kinds[0]([{"row": spoil[r[0]] if r[0] in self.bad else r} for r in data])
            if data
            else None
        )

    def collate(self, samples):
        return super().collate([sample.pop("row") for sample in samples])


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_bad_samples_are_named_and_use_up_skips_only_once(tmp_path, monkeypatch, runs_ahead):
    monkeypatch.setattr(guard, "runs_ahead", lambda device: runs_ahead)
    changes = lightly(stop={"max_epochs": 3, "max_skips": 3, "max_rollbacks": 0})
    Plain.reads = 0
    result = train(tmp_path, Spoilt(streams.Stateful), **changes)
    assert [skip.samples for skip in result.skipped] == [[5], [8, 9, 10, 11], [16]] * 3
    assert [skip.spent_updates for skip in result.skipped] == [2, 3, 5, 7, 8, 10, 12, 13, 15]
    assert (result.reason, result.spent.samples) == ("max_epochs", 51)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refused", "message", "mended"),
    [
        (
            {"validation": {"per_epoch": 2}},
            r"validation\.per_epoch: 2 needs the length.*Set validation\.every",
            {"validation": {"every": "2 updates"}},
        ),
        *(
            (
                {"optimizer": {"schedule": {"type": kind, key: "2 epochs"}}},
                rf"schedule\.{key}: 2 epochs needs the length.*in updates or samples",
                {"optimizer": {"schedule": {"type": kind, key: "8 samples"}}},
            )
            for kind, key in (("cosine", "over"), ("constant", "warmup"), ("exponential", "every"))
        ),
        *(
            (
                {"optimizer": {"schedule": schedule}},
                r"schedule\.over: needed .* for a stream.*or stop\.max_updates",
                {"optimizer": {"schedule": schedule}, "stop": {"max_updates": 2}},
            )
            for schedule in ({"type": "linear"}, {"warmup": "3%"})
        ),
        (
            {"batch": {"size": 6, "drop_last": True}},
            r"batch\.size: 6 is more than the 5 training samples",
            {"batch": {"size": 5, "drop_last": True}},
        ),
        (
            {"validation": {"confidence": 0.9}},
            r"lower validation\.batch_size",
            {"validation": {"confidence": 0.9, "batch_size": 2}},
        ),
    ],
)
def test_what_needs_a_length_says_what_to_set(tmp_path, refused, message, mended):
    task, short = Streamed(samples=5, validation=4), lightly(stop={"max_epochs": 1})
    with pytest.raises(ds.InputError, match=message):
        train(tmp_path, task, **streams.merged(short, refused))
    assert train(tmp_path, task, **streams.merged(short, mended)).state == "finished"


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_an_empty_stream_is_refused(tmp_path, split):
    class Empty(Streamed):
        def dataset(self, name):
            return iter(()) if name == split else super().dataset(name)

    events = []
    with pytest.raises(ds.InputError, match=f"the {split} split has no samples"):
        train(tmp_path, Empty(samples=3), [events.append], **lightly())
    assert not any(isinstance(event, ds.Trained) for event in events)


def test_a_stream_that_writes_over_its_samples_is_refused(tmp_path):
    def refilling(copy, data):
        x, y = torch.zeros(1, 3), torch.zeros(1)
        for index, *_ in data:
            yield index, copy(x.fill_(index)), y

    changes = lightly(stop={"max_updates": 1})
    with pytest.raises(ds.InputError, match=r"changes a sample.*Yield a copy"):
        train(tmp_path, Streamed(partial(refilling, torch.detach), validation=0), **changes)
    train(tmp_path, Streamed(partial(refilling, torch.clone), validation=0), **changes)


def test_loader_processes_cannot_split_a_stream(tmp_path, capfd):
    class ByLoader(Plain):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            share = (info.id, None, info.num_workers) if info else (None,)
            return itertools.islice(self.data, *share)

    task = Noting(ByLoader, 9, validation=0)
    config = settings(tmp_path, **lightly(batch={"loader_workers": 2}, stop={"max_epochs": 1}))
    ds.TrainingSession(config, task).train()
    assert task._seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert "batch.loader_workers will have no effect" in capfd.readouterr().err
