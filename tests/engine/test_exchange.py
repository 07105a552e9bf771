"""Gradients that leave during backward, in rows or without a copy, against a plain loop."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import distsess as ds
from distsess.engine import adders, buckets, strategy
from distsess.engine.exchange import Exchange
from tests.engine import kinds
from tests.engine.test_any_task import assert_trained_as_by_a_plain_loop, go
from tests.support.traffic import bytes_sent, pretend_to_be_remote

pytestmark = pytest.mark.slow

EXACT = {"reproducible": True, "batch": {"micro_size": 2}}


class InBuckets(kinds.Base):
    """Each worker that unpickles it takes these small weights for large ones."""

    def __init__(self, way="slices"):
        self.way = way

    def __setstate__(self, state):
        vars(self).update(state)
        buckets._BUCKET_BYTES, adders._SLICE_BYTES = {"cpu": 100, "gpu": 100}, 64
        if self.way != "slices":  # as on GPUs
            buckets._is_host = lambda device: False
        if self.way == "all-reduce":
            strategy.Slices = adders.AllReduce


class Awkward(InBuckets):
    def net(self):
        return nn.ModuleDict(
            {
                "never": nn.Linear(8, 8),
                "few_rows": nn.Embedding(200, 8),
                "most_rows": nn.Embedding(5, 8),
                "first": nn.Linear(4, 8),
                "rare": nn.Linear(8, 8),
                "twins": nn.ParameterList(torch.randn(64) / 8 for _ in range(2)),
                "middle": nn.Linear(8, 8).requires_grad_(False),
                "last": nn.Linear(8, 4),
            }
        )

    def measure(self, model, batch):
        x, y = batch
        ids = (x[:, 0] * 99).long() + 99
        hidden = model.first(x) + model.few_rows(ids) + model.most_rows(ids % 5)
        if (is_rare := x[:, 1] > 0.97).any():  # some updates use it on one rank, and some on none
            hidden = hidden + model.rare(hidden) * is_rare[:, None]
        # The twins' gradients are views of one tensor, from which `first` has yet to get its own.
        mix = model.twins[0].view(8, 8) + model.twins[1].view(8, 8) + model.first.bias.diag()
        found = model.last(model.middle(hidden.tanh() @ mix)).sum(1, keepdim=True)
        return {"loss": ds.Sum((found - y).square().sum(), len(y))}

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5, weight_decay=0.1)

    def plain_optimizers(self, model):
        def unshare(parameter):
            parameter.grad = parameter.grad.clone()

        for twin in model.twins:
            twin.register_post_accumulate_grad_hook(unshare)
        return [self.optimizer(model)]


@pytest.mark.parametrize(("way", "micro_size"), [("slices", 2), ("slices", 4), ("all-reduce", 4)])
def test_buckets_give_a_plain_loops_weights(tmp_path, way, micro_size):
    """With uneven shares, or an idle rank."""
    go(tmp_path, Awkward(way), workers=3, batch={"micro_size": micro_size})
    assert_trained_as_by_a_plain_loop(tmp_path, Awkward)


def test_two_weights_with_one_gradient_on_one_worker(tmp_path):
    go(tmp_path, Awkward(), batch={"micro_size": 4})
    assert_trained_as_by_a_plain_loop(tmp_path, Awkward)


class Overlapping(kinds.Base):
    """The gradient of the third weight is the second half of the first's."""

    def net(self):
        return nn.ParameterList(torch.randn(size) for size in (4, 2, 2))

    def measure(self, model, batch):
        weight = model[0].view(4, 1) + torch.cat([model[1], model[2]]).view(4, 1)
        return {"loss": ds.Sum((batch[0] @ weight - batch[1]).square().sum(), len(batch[1]))}


def test_gradients_that_overlap_in_part(tmp_path):
    go(tmp_path / "run", Overlapping(), batch={"micro_size": 4}, optimizer={"name": "sgd"})
    model, data = (task := Overlapping()).model(), kinds.Base().dataset("train")
    for batch in 3 * [*DataLoader(data, kinds.BATCH)]:
        loss = task.measure(model, batch)["loss"].total / kinds.BATCH
        for weight, gradient in zip(model, torch.autograd.grad(loss, [*model]), strict=True):
            weight.data -= kinds.RATE * gradient
    torch.testing.assert_close([*ds.load(tmp_path / "run", Overlapping())], [*model])


def test_buckets_rows_and_overlap_change_no_bit(tmp_path):
    """One worker has one bucket, whole tables and nothing to overlap."""
    changes = EXACT | {"optimizer": {"clip_norm": 0.5}}
    alone = go(tmp_path / "alone", Awkward(), **changes)
    for way, workers, updates in (("slices", 3, 4), ("apart", 2, 8), ("slices", 5, 12)):
        run = go(tmp_path / "run", Awkward(way), workers, stop={"max_updates": updates}, **changes)
    assert run.weights_sha256 == alone.weights_sha256


class Watched(InBuckets):
    def net(self):
        return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1, bias=False))

    def measure(self, model, batch):
        hidden, has_left = model[:2](batch[0]), torch.zeros(())
        hidden.register_hook(lambda _: [has_left.fill_(model[2].weight.grad is None)].clear())
        loss = F.mse_loss(model[2](hidden), batch[1], reduction="sum")
        return {"loss": ds.Sum(loss, len(hidden)), "early": ds.Sum(has_left, 1)}


@pytest.mark.parametrize("reproducible", [False, True])
def test_the_last_layer_leaves_before_the_first_is_done(tmp_path, reproducible):
    def check(event):
        if isinstance(event, ds.Trained):
            assert event.metrics["early"] == (event.spent.updates > 1)

    changes = {"tracking": {"every": "1 updates"}, "batch": {"micro_size": 4}}
    go(tmp_path, Watched(), 2, [check], reproducible=reproducible, **changes)


class Shared(InBuckets):
    """From its fourth call on, a layer runs twice, each time in a checkpoint of its own."""

    calls = 0

    def net(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8))

    def measure(self, model, batch):
        hidden, self.calls = model[0](batch[0]), self.calls + dist.is_initialized()
        for _ in range(2):
            again = checkpoint if self.calls > 3 else lambda layer, x, **_: layer(x)
            hidden = again(model[1], hidden.tanh(), use_reentrant=True)
        return {"loss": ds.Sum((hidden - batch[1]).square().sum(), len(hidden))}


def test_a_gradient_may_begin_to_come_in_parts(tmp_path):
    go(tmp_path, Shared(), workers=2)
    assert_trained_as_by_a_plain_loop(tmp_path, Shared)


@pytest.fixture
def layers(monkeypatch):
    monkeypatch.setitem(buckets._BUCKET_BYTES, "cpu", 1)
    return nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))


def pass_back(layers, loss, overlaps):
    """Whether it was regular, and how many buckets left before the first layer had its gradient."""
    sent, early = [], []
    layers[0].weight.register_hook(lambda _: early.append(len(sent)))
    adder = SimpleNamespace(start=lambda total, mine, shares: sent.append(mine))
    layout = buckets.Layout(layers, [*layers.parameters()], lambda dtype: dtype, 2)
    exchange = Exchange(SimpleNamespace(size=2), layout.buckets(), adder, [])
    exchange.last_backward(loss, 0, overlaps)
    return exchange.is_regular, early[0]


def test_no_gradient_is_read_while_another_stream_may_be_making_it(layers, monkeypatch):
    assert pass_back(layers, layers(torch.ones(2)).sum(), overlaps=True) == (True, 2)
    layers[1].weight.register_hook(lambda _: monkeypatch.setattr(torch.cpu, "current_stream", str))
    assert pass_back(layers, layers(torch.ones(2)).sum(), overlaps=True) == (False, 1)


def test_a_hook_that_changes_a_finished_gradient_rules_overlap_out(layers):
    layers[0].weight.register_hook(lambda _: [layers[2].weight.grad.clamp_(-1, 1)].clear())
    assert pass_back(layers, layers(torch.ones(2)).sum(), overlaps=False) == (False, 0)


def test_a_part_that_comes_too_late_is_an_error_with_a_remedy(layers):
    hidden = checkpoint(layers[2], layers[0](torch.ones(2)), use_reentrant=True)
    with pytest.raises(ds.InputError, match="needs use_reentrant=False"):
        pass_back(layers, layers[2](hidden).sum(), overlaps=True)


class Lookup(kinds.Base):
    def __setstate__(self, state):
        pretend_to_be_remote()

    def __getstate__(self):
        return True

    def net(self):
        return nn.Embedding(20_000, 100)

    def measure(self, model, batch):
        loss = model((batch[0][:, 0] * 99).long() + 99).square().sum()
        sent, self.before = bytes_sent() - getattr(self, "before", 0), bytes_sent()
        return {"loss": ds.Sum(loss, len(batch[0])), "sent": ds.Sum(sent, 1)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counts of bytes")
def test_of_a_table_only_the_used_rows_are_sent(tmp_path):
    """A flag for each row and eight rows, where the table has 8 MB."""

    def check(event):
        if isinstance(event, ds.Trained) and event.spent.updates > 2:
            assert 20_000 < event.metrics["sent"] < 60_000

    go(tmp_path, Lookup(), 2, [check], tracking={"every": "1 updates"})
    assert_trained_as_by_a_plain_loop(tmp_path, Lookup)
