"""Skipped updates on real models, against a plain loop that leaves those batches out."""

import csv
import math

import pytest
import torch

import distsess as ds
from distsess.cli.status import status
from distsess.control.order import Order
from distsess.control.spikes import Peaks
from distsess.engine import guard
from distsess.engine.buffers import KeptBuffers
from distsess.engine.weights import unpacked
from distsess.feed.seeding import seed_generators
from distsess.planning.dry_run import try_run
from distsess.store.record import read_run
from distsess.store.snapshot import read_snapshot
from distsess.tracking.picture import draw
from distsess.tracking.series import Series
from tests.support.toy import essence, killed_on, settings, train, train_on

PLAIN = {
    "batch": {"size": 6},
    "precision": "float64",
    "optimizer": {"lr": 0.01},
    "validation": {"readings": 1, "patience": None},
    "stop": {"max_epochs": 2, "max_rollbacks": 0},
    "checkpoint": {"every": None},
    "tracking": {"every": "1 epochs"},
}
IN_ORDER = {"batch": {"size": 6, "shuffle": False}}


class Rows(ds.Task):
    """`faults` maps a training sample to a factor on its inputs."""

    def __init__(self, faults=(), samples=48, normalised=False):
        self.faults, self.samples, self.normalised = dict(faults), samples, normalised

    def model(self):
        norm = torch.nn.BatchNorm1d(3) if self.normalised else torch.nn.Identity()
        return torch.nn.Sequential(norm, torch.nn.Linear(3, 1))

    def dataset(self, split):
        size = self.samples if split == "train" else 8
        x = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
        y = x.sum(1, keepdim=True)
        for sample, factor in self.faults.items() if split == "train" else ():
            x[sample] *= factor
        return torch.utils.data.TensorDataset(x, y)

    def measure(self, model, batch):
        x, y = batch
        return {"loss": ds.Sum((model(x) - y).square().sum(), len(y))}


def plain_loop(task):
    """The weights, each epoch's mean loss, and the updates left out with their faulty samples."""
    seed_generators("model", 1)
    model = task.model().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    (x, y), means, left_out = task.dataset("train").tensors, [], []
    for epoch in (1, 2):
        batches, losses = torch.tensor(Order(len(x), 1).samples(epoch, 0, len(x))).split(6), []
        for update, batch in enumerate(batches, (epoch - 1) * len(batches) + 1):
            if faulty := sorted(task.faults.keys() & batch.tolist()):
                left_out.append((update, faulty))
                continue
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x[batch].double()), y[batch].double())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
    return model.state_dict(), means, left_out


def current_weights(run_dir):
    (file,) = read_run(str(run_dir)).manifest.snapshots["current"].files
    return read_snapshot(run_dir / file).weights


def skips(result):
    return [(skip.spent_updates, skip.samples) for skip in result.skipped]


def assert_is_the_plain_loop(run_dir, task):
    weights, means, left_out = plain_loop(task)
    record = read_run(str(run_dir))
    assert skips(record.result) == left_out
    torch.testing.assert_close(unpacked(current_weights(run_dir), "model"), dict(weights))
    epochs = [event for event in record.history() if isinstance(event, ds.EpochEnded)]
    assert [event.metrics["loss"] for event in epochs] == pytest.approx(means)


def nan_in_updates(*updates):
    order = Order(48, 1).samples(1, 0, 48)
    return {order[6 * update - 2]: math.nan for update in updates}


def test_a_skip_leaves_weights_buffers_optimiser_and_metrics_alone(tmp_path):
    task = Rows(nan_in_updates(1, 4, 8), normalised=True)
    train(tmp_path, task, **PLAIN)
    assert_is_the_plain_loop(tmp_path, task)


@pytest.mark.cluster
@pytest.mark.parametrize("workers", [2, 3])
def test_workers_and_a_kill_skip_the_same(tmp_path, workers):
    faults = nan_in_updates(1, 8) | {Order(96, 1).samples(1, 80, 1)[0]: 1e3}
    task = Rows(faults, samples=96)
    changes = PLAIN | {"optimizer": {"lr": 0.01, "skip_spikes": True}}
    changes |= {"checkpoint": {"every": "3 updates"}}
    killed_on(5 - workers, tmp_path, lambda e: e.spent.updates >= 14, task, **changes)
    result = train_on(workers, tmp_path, task, **changes)
    assert {skip.cause for skip in result.skipped} == {"non-finite", "spike"}
    assert_is_the_plain_loop(tmp_path, task)


@pytest.mark.cluster
def test_a_reproducible_run_skips_to_the_same_bytes_at_any_size(tmp_path):
    task = Rows(nan_in_updates(2, 8), normalised=True)
    changes = PLAIN | {"reproducible": True, "batch": {"size": 6, "micro_size": 2}}
    one, three = (
        train(tmp_path / "1", task, **changes),
        train_on(3, tmp_path / "3", task, **changes),
    )
    assert essence(one) == essence(three)
    assert len(one.skipped) >= 3


class RarelyUsed(Rows):
    """Only the faulty sample reaches one parameter. Weight decay moves it if it counts as used."""

    def model(self):
        model = super().model()
        model.rare = torch.nn.Parameter(torch.ones(()))
        return model

    def measure(self, model, batch):
        x, y = batch
        return super().measure(model, (x, y * model.rare if x.isnan().any() else y))


@pytest.mark.cluster
def test_a_diagnosis_leaves_no_trace_in_any_rank(tmp_path):
    train_on(2, tmp_path, RarelyUsed(nan_in_updates(2), normalised=True), **PLAIN)
    weights = unpacked(current_weights(tmp_path), "model")
    assert (weights["rare"], weights["0.num_batches_tracked"]) == (1, 14)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "adamw", "l1": 1e-3, "l2": 1e-3, "clip_norm": 1, "clip_step": 1},
        {"name": "sgd", "momentum": 0.9},
        {"name": "rmsprop"},
    ],
)
def test_a_leg_that_runs_on_after_a_halt_changes_nothing(tmp_path, monkeypatch, optimizer):
    """As on a GPU. The CPU's fused kernels honour the same flag."""
    task = Rows({1: math.nan, 20: math.inf, 80: 1e3}, samples=120)
    task.normalised = optimizer["name"] == "sgd"
    changes = PLAIN | IN_ORDER | {"precision": None}
    changes["optimizer"] = {"lr": 0.01, "skip_spikes": True} | optimizer
    looking = train(tmp_path / "a", task, **changes)
    monkeypatch.setattr(guard, "runs_ahead", lambda device: True)
    assert essence(train(tmp_path / "b", task, **changes)) == essence(looking)
    assert len(looking.skipped) == (4 if task.normalised else 6)


def test_the_guard_reads_nothing_from_a_device():
    """Reading a tensor on the meta device raises."""
    model = torch.nn.BatchNorm1d(3, device="meta")
    number = torch.ones((), dtype=torch.float64, device="meta")
    watch = guard.Guard(
        KeptBuffers(lambda: dict(model.named_buffers())), number.device, Peaks((1.0, 1.0), 9)
    )
    for _ in range(3):
        watch.before_update()
        assert watch.halts(number, number, number, 1.0).is_meta


class NeedsTwo(Rows):
    def measure(self, model, batch):
        assert len(batch[0]) > 1
        return super().measure(model, batch)


class NanAlone(Rows):
    def measure(self, model, batch):
        x, y = batch
        return super().measure(model, ((x - x.mean(0)) / (x - x.mean(0)).norm(), y))


class OnlyTheGradient(Rows):
    def measure(self, model, batch):
        x, _ = batch
        return {"loss": ds.Sum((x * model[1].weight).square().sum(1).sqrt().sum(), len(x))}


class SizesItsBuffer(Rows):
    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.zeros(0))
        return model

    def measure(self, model, batch):
        if model.training:
            model.seen = batch[0].sum(0) + model.seen.sum()
        return super().measure(model, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        Rows(dict.fromkeys(range(6), math.nan)),
        NeedsTwo({0: math.nan, 4: math.inf}),
        NanAlone({3: math.nan}),
        OnlyTheGradient({3: 0}),
        SizesItsBuffer({3: math.nan}),
    ],
    ids=lambda task: type(task).__name__,
)
def test_exactly_the_samples_at_fault_are_named(tmp_path, task):
    result = train(tmp_path, task, **PLAIN | IN_ORDER | {"stop": {"max_updates": 3}})
    assert skips(result) == [(1, sorted(task.faults))]


class RandomlyBroken:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.full((3,), math.nan if torch.rand(()) < 0.1 else 1.0), torch.ones(1) * index


def test_a_sample_is_tried_with_the_augmentation_that_it_had(tmp_path):
    broken = []

    class Augmented(Rows):
        def dataset(self, split):
            return RandomlyBroken() if split == "train" else None

        def measure(self, model, batch):
            x, y = batch
            broken.extend(y[x[:, 0].isnan(), 0].tolist() if len(x) == 6 else [])
            return super().measure(model, batch)

    result = train(tmp_path, Augmented(), **PLAIN | {"stop": {"max_epochs": 1}})
    assert sorted(s for skip in result.skipped for s in skip.samples) == sorted(broken) != []


def test_diverged_weights_name_no_sample_and_are_not_committed(tmp_path):
    events = []
    changes = PLAIN | {"precision": None, "optimizer": {"name": "sgd", "lr": 1e3}}
    with pytest.raises(ds.RunError, match=r"weights are at fault.*--fresh"):
        train(tmp_path, Rows(samples=300), [events.append], **changes)
    assert [event.samples for event in events if isinstance(event, ds.Skipped)] == [[]] * 10
    assert read_run(str(tmp_path)).result.spent.updates == 0
    assert ds.TrainingSession(settings(tmp_path, **PLAIN), Rows()).train(fresh=True).skipped == []


def test_raising_max_skips_goes_on_with_nothing_lost(tmp_path):
    task = Rows(nan_in_updates(2, 6))
    message = rf"update 6, .* sample {[*task.faults][1]} .* Raise stop.max_skips; .* --amend"
    with pytest.raises(ds.RunError, match=message):
        train(tmp_path, task, **PLAIN | {"stop": PLAIN["stop"] | {"max_skips": 1}})
    failed = read_run(str(tmp_path)).result
    assert (failed.state, failed.spent.updates, len(failed.skipped)) == ("failed", 5, 1)
    train(tmp_path, task, **PLAIN | {"stop": PLAIN["stop"] | {"max_skips": 2}})
    assert_is_the_plain_loop(tmp_path, task)


def test_a_run_that_trained_nothing_fails_until_its_data_is_mended(tmp_path):
    config = settings(tmp_path, **PLAIN | {"stop": {"max_epochs": 1}})
    with pytest.raises(ds.RunError, match=r"nothing was trained .*sample 2\).*--fresh"):
        ds.TrainingSession(config, Rows({2: math.nan}, samples=6)).train()
    assert ds.TrainingSession(config, Rows(samples=6)).train(fresh=True).state == "finished"


@pytest.mark.slow
def test_a_spike_warns_and_following_the_warning_skips_it(tmp_path, capsys):
    task = Rows({Order(96, 1).samples(1, 80, 1)[0]: 100}, samples=96)
    assert train(tmp_path / "a", task, **PLAIN).skipped == []
    assert "A spike at epoch 1, update 14" in capsys.readouterr().err
    train(tmp_path / "b", task, **PLAIN | {"optimizer": {"lr": 0.01, "skip_spikes": True}})
    assert_is_the_plain_loop(tmp_path / "b", task)


def test_a_change_of_level_names_nobody(tmp_path):
    task = Rows(dict.fromkeys(range(72, 180), 40), samples=180)
    changes = {"optimizer": {"lr": 0.01, "skip_spikes": True}, "stop": {"max_epochs": 1}}
    result = train(tmp_path, task, **PLAIN | IN_ORDER | changes)
    assert skips(result) == [(update, []) for update in range(13, 23)]


def test_a_short_last_batch_is_no_spike(tmp_path):
    """Its one sample has 100 times the usual loss, which a full batch would average away."""

    class Flat(Rows):
        def measure(self, model, batch):
            return {"loss": ds.Sum(model[1].bias.sum() * 0 + len(batch[0]) + 99, len(batch[0]))}

    changes = {"batch": {"size": 200}, "optimizer": {"skip_spikes": True}}
    assert train(tmp_path, Flat(samples=2401), **PLAIN | changes).skipped == []


@pytest.mark.slow
def test_a_skip_reaches_every_reader(tmp_path, capsys):
    events = []
    result = train(tmp_path, Rows({8: math.nan}), [events.append], **PLAIN | IN_ORDER)
    line = "Skipped epoch 1, update 2: the loss or gradient was not finite on training sample 8"
    assert line in capsys.readouterr().err
    status(str(tmp_path))
    assert {line, "Skipped 2 updates; at fault: training sample 8"} <= {
        *capsys.readouterr().out.splitlines()
    }
    expected = {"spent_updates": 2, "cause": "non-finite", "samples": [8]}
    assert result.to_dict()["skipped"] == [expected, expected | {"spent_updates": 10}]
    history = read_run(str(tmp_path)).history()
    stored, delivered = (
        [e for e in each if isinstance(e, ds.Skipped)] for each in (history, events)
    )
    assert stored == delivered
    table = csv.DictReader((tmp_path / "history.csv").read_text("utf-8-sig").splitlines())
    rows = [
        (row["spent_updates"], row["samples_at_fault"]) for row in table if row["event"] == "skip"
    ]
    assert rows == [("2", "8"), ("10", "8")]
    series = Series()
    points = [point[:3] for event in stored for point in series.points(event)]
    assert points == [("optimizer/skipped_updates", 2, 1), ("optimizer/skipped_updates", 10, 2)]
    (marks,) = [
        each for each in draw("run", history, result).axes[1].lines if each.get_label() == "skip"
    ]
    assert list(marks.get_xdata()) == [2, 10]


class FirstIsNan(Rows):
    def __init__(self, samples):
        super().__init__({0: math.nan}, samples)


def test_a_dry_run_fails_only_where_the_run_would(tmp_path, capsys):
    def dry_run(samples, **changes):
        task = {"name": f"{__name__}:FirstIsNan", "samples": samples}
        return try_run(settings(tmp_path / "run", task=task, **IN_ORDER, **changes), fresh=False)

    assert dry_run(48)["action"] == "start"
    assert "will be skipped: its loss or gradient on training sample 0" in capsys.readouterr().err
    with pytest.raises(ds.RunError, match=r"max_skips \(0\)"):
        dry_run(48, stop={"max_skips": 0})
    with pytest.raises(ds.RunError, match="every update ahead"):
        dry_run(6)
