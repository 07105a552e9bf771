"""Any number of workers against a plain PyTorch loop in float64."""

import random

import numpy as np
import pytest
import torch

import distsess as ds
from distsess.control.order import Order
from distsess.feed.seeding import seed_generators
from distsess.store.record import read_run
from tests.support.toy import Toy, essence, rows, train, train_on

ONE_READING = {"validation": {"readings": 1, "patience": None}, "stop": {"max_epochs": 2}}
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "clip_norm": 0.8}


def plain_loop(task):
    seed_generators("model", 1)
    model = task.model().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data, losses, readings = rows("train", 41), [], []

    def loss_of(samples):
        x, y = (torch.cat([sample[part] for sample in samples]).double() for part in (1, 2))
        return torch.nn.functional.mse_loss(model(x)[:, 0], y) if len(y) else None

    for epoch in (1, 2):
        order = Order(41, 1).samples(epoch, 0, 41)
        for start in range(0, 41, 4):  # the last batch holds one sample
            if (loss := loss_of([data[index] for index in order[start : start + 4]])) is not None:
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.8)
                optimizer.step()
                losses.append(loss.item())
        readings.append(loss_of(rows("validation", task.sizes["validation"])).item())
    return losses, readings


def losses_of(run_dir):
    events = [event for event in read_run(str(run_dir)).history() if isinstance(event, ds.Trained)]
    return [event.metrics["loss"] for event in events if event.metrics]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "validation", "changes"),
    [
        (1, 13, {}),
        (2, 13, {}),
        (3, 13, {}),
        (3, 1, {"batch": {"micro_size": 1}}),
        (3, 2, {"batch": {"micro_size": 3}, "reproducible": True}),
        (3, 4, {"precision": "float64"}),
    ],
)
def test_workers_agree_with_a_plain_loop(tmp_path, workers, validation, changes):
    task = Toy(validation=validation, dropout=0)
    result = train_on(workers, tmp_path, task, optimizer=SGD, **ONE_READING, **changes)
    losses, readings = plain_loop(task)
    tolerance = 1e-12 if "precision" in changes else 1e-5
    assert losses_of(tmp_path) == pytest.approx(losses, rel=tolerance)
    assert [each.value for each in result.validations] == pytest.approx(readings, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 7, 100])
def test_a_reading_does_not_depend_on_its_batch_size(tmp_path, size):
    task, seen = Toy(dropout=0), []
    changes = {"validation": {**ONE_READING["validation"], "batch_size": size}}
    result = train(tmp_path, task, [seen.append], optimizer=SGD, **ONE_READING | changes)
    assert result.validations[0].value == pytest.approx(plain_loop(task)[1][0], rel=1e-5)
    event = next(event for event in seen if isinstance(event, ds.Validated))
    assert (event.samples, event.metrics["validation"]["index"]) == (13, 6)


@pytest.mark.slow
def test_a_batch_that_counts_nothing_changes_nothing(tmp_path):
    """Sample 5 is empty, and weight decay or momentum would still move the weights."""
    changes = {"batch": {"size": 1, "shuffle": False}, "optimizer": {"weight_decay": 0.5}}
    five, six = (train(tmp_path / str(n), stop={"max_updates": n}, **changes) for n in (5, 6))
    assert five.weights_sha256 == six.weights_sha256


class Awkward(Toy):
    """Statistics in buffers, a parameter that few samples use, and random augmentation."""

    def model(self):
        model = super().model()
        model.insert(0, torch.nn.BatchNorm1d(3))
        model.rare = torch.nn.Parameter(torch.ones(()))
        return model

    def dataset(self, split):
        return Jittered(super().dataset(split))

    def lengths(self, dataset, indices):
        return [index % 3 for index in indices]

    def measure(self, model, batch):
        sums = super().measure(model, batch)
        extra = model.rare.square() if 7 in batch[0] else 0
        return sums | {"loss": ds.Sum(sums["loss"].total + extra, sums["loss"].count)}


class Jittered:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        _, x, y = self.data[index]
        x, y = torch.cat([x, torch.eye(3)]), torch.cat([y, torch.ones(3)])
        noise = torch.rand(()) + random.random() + np.random.rand() if index % 9 == 4 else 0
        return index, x + noise, y


@pytest.mark.slow
def test_reproducible_gives_the_same_bytes_at_any_size(tmp_path):
    changes = {
        "reproducible": True,
        "batch": {"size": 14, "micro_size": 2},
        "stop": {"max_epochs": 3},
    }
    one, two, three = (train_on(n, tmp_path / str(n), Awkward(), **changes) for n in (1, 2, 3))
    assert essence(one) == essence(two) == essence(three)
    assert losses_of(tmp_path / "1") == losses_of(tmp_path / "3")


@pytest.mark.slow
def test_with_a_micro_size_dropout_does_not_depend_on_the_workers(tmp_path):
    changes = {"batch": {"micro_size": 1}, "precision": "float64", **ONE_READING}
    for workers in (1, 3):
        train_on(workers, tmp_path / str(workers), **changes)
    assert losses_of(tmp_path / "3") == pytest.approx(losses_of(tmp_path / "1"), rel=1e-9)


class Augmented(Awkward):
    def model(self):
        model = Toy.model(self)
        model.rare = torch.nn.Parameter(torch.ones(()))
        return model


@pytest.mark.slow
def test_augmentation_and_unused_parameters_do_not_depend_on_the_cut(tmp_path):
    changes = {"precision": "float64", **ONE_READING}
    for workers in (1, 2):
        train_on(workers, tmp_path / str(workers), Augmented(dropout=0), **changes)
    assert losses_of(tmp_path / "2") == pytest.approx(losses_of(tmp_path / "1"), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compressed_gradients_stay_close(tmp_path, compression):
    task, cluster = Toy(dropout=0), {"compression": compression}
    train_on(2, tmp_path, task, optimizer=SGD, cluster=cluster, **ONE_READING)
    losses = plain_loop(task)[0]
    assert losses_of(tmp_path) == pytest.approx(losses, rel=0.05)
    assert losses_of(tmp_path) != pytest.approx(losses, rel=1e-6)


class Steep(ds.Task):
    """Each sample's gradient fits float16; their sum over a rank's 32 samples does not."""

    def model(self):
        return torch.nn.Linear(1, 1, bias=False)

    def dataset(self, split):
        return torch.full((64, 1), 8192.0) if split == "train" else None

    def measure(self, model, batch):
        return {"loss": ds.Sum(model(batch).sum(), len(batch))}


@pytest.mark.slow
def test_fp16_compression_takes_a_large_batch(tmp_path):
    changes = {"batch": {"size": 64}, "stop": {"max_epochs": 2}, "cluster": {"compression": "fp16"}}
    train_on(2, tmp_path, Steep(), optimizer={"name": "sgd", "lr": 2**-13}, **changes)
    first, second = losses_of(tmp_path)
    assert second - first == pytest.approx(-8192)
