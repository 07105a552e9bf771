"""Gradients that leave during backward, in rows or without a copy, against a plain loop."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import distsess as ds
from distsess.engine import adders, buckets, strategy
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
        buckets._BUCKET_BYTES["cpu"], adders._SLICE_BYTES = 100, 64
        if self.way == "all-reduce":  # as on GPUs
            strategy.Slices, buckets._tables_of = adders.AllReduce, lambda model: set()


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


def test_buckets_rows_and_overlap_change_no_bit(tmp_path):
    """One worker has one bucket, whole tables and nothing to overlap."""
    changes = EXACT | {"optimizer": {"clip_norm": 0.5}}
    alone = go(tmp_path / "alone", Awkward(), **changes)
    for workers, updates in ((3, 6), (5, 12)):
        run = go(tmp_path / "run", Awkward(), workers, stop={"max_updates": updates}, **changes)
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
    """From the call `begins` on, a layer runs twice, each time in a checkpoint of its own."""

    def __init__(self, begins=0, reentrant=True):
        super().__init__()
        self.begins, self.reentrant, self.calls = begins, reentrant, 0

    def net(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8))

    def measure(self, model, batch):
        hidden, self.calls = model[0](batch[0]), self.calls + dist.is_initialized()
        for _ in range(2):
            again = checkpoint if self.calls > self.begins else lambda layer, x, **_: layer(x)
            hidden = again(model[1], hidden.tanh(), use_reentrant=self.reentrant)
        return {"loss": ds.Sum((hidden - batch[1]).square().sum(), len(hidden))}


def test_a_gradient_may_come_in_parts(tmp_path):
    go(tmp_path, Shared(), workers=2)
    assert_trained_as_by_a_plain_loop(tmp_path, Shared)


def test_a_part_that_comes_too_late_is_an_error_with_a_remedy(tmp_path):
    with pytest.raises(ds.InputError, match="needs use_reentrant=False"):
        go(tmp_path / "late", Shared(begins=3), workers=2)
    go(tmp_path / "mended", Shared(begins=3, reentrant=False), workers=2)
    assert_trained_as_by_a_plain_loop(tmp_path / "mended", Shared)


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
