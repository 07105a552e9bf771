"""`cluster.sharding: full` trains what a plain loop trains, on any number of workers."""

import copy
import hashlib
import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import distsess as ds
from distsess import session
from distsess.config.text import merged
from distsess.engine.group import Group
from distsess.engine.measurer import new_model
from distsess.engine.sharding import paging, strategy
from distsess.engine.sharding.blocks import blocks_of
from distsess.engine.sharding.casts import casting_again
from distsess.engine.sharding.norm import exact_norm
from distsess.launch.processes import Processes
from distsess.planning.prepare import prepare
from distsess.store.folder import Folder
from distsess.store.record import read_run
from distsess.store.recovery import recover
from distsess.tracking.console import Console
from tests.engine import kinds
from tests.engine.test_any_task import assert_trained_as_by_a_plain_loop, go
from tests.support.stacked import Stacked
from tests.support.toy import essence, killed_on, settings, train, train_on

pytestmark = pytest.mark.slow
FULL = {"cluster": {"sharding": "full"}}
EXACT = {
    **FULL,
    "reproducible": True,
    "batch": {"size": 10, "micro_size": 2},
    "optimizer": {"lr": 0.05, "clip_norm": 0.5},
    "validation": {"readings": 3},
    "stop": {"max_updates": 16},
    "checkpoint": {"every": "3 updates"},
}
REFUSED = {
    kinds.ForwardedAndFused: "fused kernels only for Adam",
    kinds.ThawedInForward: "freezes or thaws body.weight",
    kinds.Complex: "a block must have one real type",
    kinds.Compiled: "the model is compiled",
}


def weights_of(run, task):
    return ds.load(run, task).state_dict()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    return run, train(run, Stacked(poisoned=7), **EXACT)


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_any_task_trains_as_in_a_plain_loop_or_is_refused(tmp_path, kind):
    if kind in REFUSED:
        with pytest.raises(ds.InputError, match=REFUSED[kind]):
            go(tmp_path, kind(), **FULL)
        return
    go(tmp_path, kind(), stop={"max_updates": 2})
    go(tmp_path, kind(), workers=2, stop={"max_updates": 7}, **FULL)
    go(tmp_path, kind(), stop={"max_updates": 8}, **FULL)
    go(tmp_path, kind())
    assert_trained_as_by_a_plain_loop(tmp_path, kind)


def test_it_decides_and_learns_what_an_unsharded_run_does(tmp_path, alone):
    run, result = alone
    whole = train(tmp_path, Stacked(poisoned=7), **merged(EXACT, {"cluster": {"sharding": None}}))
    assert result.rollbacks and result.skipped[0].samples == [7]
    assert (result.rollbacks, result.skipped) == (whole.rollbacks, whole.skipped)
    assert result.test == pytest.approx(whole.test, rel=1e-4)
    ours = weights_of(run, Stacked())
    torch.testing.assert_close(ours, weights_of(tmp_path, Stacked()), rtol=0, atol=1e-4)
    assert ours["blocks.1.never_used"].tolist() == [1, 1] and ours["seldom"] != 0


def test_reproducible_gives_the_same_bits_on_any_number_and_across_kills(tmp_path, alone):
    assert alone[1].test["order"] == 1
    for workers, at in ((4, 4), (3, 9)):
        killed_on(
            workers, tmp_path, lambda e, at=at: e.spent.updates >= at, Stacked(poisoned=7), **EXACT
        )
    assert essence(train_on(2, tmp_path, Stacked(poisoned=7), **EXACT)) == essence(alone[1])


def test_the_hash_is_of_the_whole_weights(tmp_path):
    result = go(tmp_path, kinds.Base(), workers=3, **FULL)
    data = b"".join(
        t.numpy().tobytes() for _, t in sorted(weights_of(tmp_path, kinds.Base()).items())
    )
    assert result.weights_sha256 == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("task", "changes", "tolerance"),
    [
        (Stacked(checkpointed=True), {"optimizer": {"l1": 0.01, "l2": 0.1, "clip_step": 2}}, 1e-4),
        (Stacked(), {"precision": "bf16", "optimizer": {"name": "sgd"}}, 1e-3),
    ],
)
def test_without_reproducible_it_differs_only_by_rounding(tmp_path, task, changes, tolerance):
    changes = merged(EXACT, merged(changes, {"reproducible": False, "stop": {"max_updates": 4}}))
    train_on(3, tmp_path / "sharded", task, **changes)
    train(tmp_path / "whole", task, **merged(changes, {"cluster": {"sharding": None}}))
    ours, theirs = (weights_of(tmp_path / name, task) for name in ("sharded", "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def test_init_from_takes_each_ranks_rows(tmp_path, alone):
    changes = {"optimizer": {"lr": 0}, "stop": {"max_updates": 1}, "init_from": str(alone[0])}
    train_on(3, tmp_path, Stacked(), **FULL, **changes)
    ours, theirs = (weights_of(run, Stacked()) for run in (tmp_path, alone[0]))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Peculiar(kinds.Base):
    """Initialises by views, copies, casts, products, NumPy and the values drawn so far."""

    def model(self):
        paging.SMALLEST_BYTES = paging.WHOLE_BYTES = 0
        first = nn.Linear(4, 9)
        layers = [copy.deepcopy(nn.Linear(9, 9)) for _ in range(3)]
        model = nn.Sequential(first, *layers, copy.deepcopy(layers[0]), nn.Linear(9, 1)).double()
        with torch.no_grad():
            nn.init.trunc_normal_(first.weight, a=-0.3, b=0.3)
            nn.init.orthogonal_(layers[1].weight)
            first.weight[2].zero_()
            layers[2].weight.data.mul_(layers[0].weight.std()).add_(layers[1].weight.T)
            rows = layers[0].bias.detach().numpy()
            model[-1].weight.normal_()
            rows[:4] = model[-1].weight[0, :4].tolist()
        self.kept = torch.arange(9.0)
        layers[1].bias = nn.Parameter(self.kept)
        return model.float()

    def measure(self, model, batch):
        assert self.kept.tolist() == list(range(9))
        return super().measure(model, batch)


def test_initial_weights_are_those_that_one_process_makes(tmp_path, monkeypatch):
    for name in ("SMALLEST_BYTES", "WHOLE_BYTES"):
        monkeypatch.setattr(paging, name, getattr(paging, name))
    go(tmp_path, Peculiar(), workers=3, optimizer={"lr": 0}, stop={"max_updates": 1}, **FULL)
    expected = new_model(Peculiar(), 1, torch.device("cpu")).state_dict()
    torch.testing.assert_close(weights_of(tmp_path, Peculiar()), expected, rtol=0, atol=0)


def test_each_rank_writes_and_reads_its_share(tmp_path):
    class Counted(Stacked):
        def model(self):
            model = super().model().requires_grad_(True)
            self.before = bytes_read()
            return model

        def measure(self, model, batch):
            if not (note := tmp_path / f"read{torch.distributed.get_rank()}").exists():
                note.write_text(str(bytes_read() - self.before))
            return super().measure(model, batch)

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    changes = {**FULL, "checkpoint": {"keep": 1, "every": None}, "validation": {"readings": 1}}
    changes["optimizer"] = {"lr": 1e-4}
    for workers, updates in ((4, 1), (3, 2)):
        for note in tmp_path.glob("read*"):
            note.unlink()
        task = Counted(width=1200, depth=1)
        train_on(workers, tmp_path / "run", task, stop={"max_updates": updates}, **changes)
    share = 3 * 4 * sum(parameter.numel() for parameter in task.model().parameters()) / 3
    written = [path.stat().st_size for path in tmp_path.glob("run/snapshots/update2-*.h5")]
    read = [int(note.read_text()) for note in tmp_path.glob("read*")]
    assert written + read == pytest.approx([share] * 6, rel=0.1)


def test_damage_to_another_ranks_file_is_found_by_that_rank(tmp_path, alone, capfd):
    task, changes = Stacked(poisoned=7), merged(EXACT, {"stop": {"max_updates": 99}})
    killed_on(
        2, tmp_path, lambda e: isinstance(e, ds.Committed) and e.spent.updates >= 6, task, **changes
    )
    file = tmp_path / read_run(str(tmp_path)).manifest.snapshots["current"].files[-1]
    index = json.loads(file.with_name(file.name.replace("-rank1.h5", ".json")).read_text())
    at = index["pieces"][-1][5]
    data = file.read_bytes()
    file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    assert essence(train_on(3, tmp_path, task, **EXACT)) == essence(alone[1])
    assert f"older commit: {file} is damaged" in capfd.readouterr().err


@pytest.mark.parametrize("fault", ["dies", "is refused"])
def test_a_rank_that_fails_in_mid_commit_leaves_the_last_commit_whole(tmp_path, fault):
    class Failing(kinds.Base):
        def model(self):
            def publish(folder, name, fill, publish=Folder.publish):
                if "update6" in name and "rank1" in name and not (tmp_path / "once").exists():
                    (tmp_path / "once").touch()
                    if fault == "dies":
                        os.kill(os.getpid(), signal.SIGKILL)
                    return publish(folder, name, lambda path: path.stat())
                return publish(folder, name, fill)

            if torch.distributed.is_initialized():
                Folder.publish = publish
            return super().model()

    run, changes = tmp_path / "run", {**FULL, "checkpoint": {"every": "3 updates"}}
    with pytest.raises(ds.RunError, match=None if fault == "dies" else "rank1.*commit is whole"):
        go(run, Failing(), workers=2, **changes)
    last = recover(Folder(str(run)))
    assert (last.manifest.state.spent.updates, last.problems) == (4, [])  # an epoch's end
    go(run, Failing(), workers=3, **changes)
    assert_trained_as_by_a_plain_loop(run, kinds.Base)


class Hoarding(kinds.Base):
    """Reads a whole second copy of its weights, or with `mapped` only maps it."""

    def __init__(self, path, mapped):
        self.path, self.mapped = path, mapped

    def net(self):
        wide = [nn.Linear(1024, 1024) for _ in range(16)]
        return nn.Sequential(nn.Linear(4, 1024), *wide, nn.Linear(1024, 1))

    def model(self):
        strategy.SPARE_BYTES, paging.WHOLE_BYTES = 24 * 2**20, 0  # malloc keeps some in hand
        model = self.net()
        model.load_state_dict(torch.load(self.path, mmap=self.mapped))
        return model

    def sharded_blocks(self, model):
        return None if self.mapped else []


def test_a_model_that_is_held_whole_is_told_what_to_change(tmp_path, capfd):
    torch.save(Hoarding("", False).net().state_dict(), path := tmp_path / "weights.pt")
    for mapped in (False, True):
        task = Hoarding(path, mapped)
        go(tmp_path / str(mapped), task, workers=3, stop={"max_updates": 1}, **FULL)
        said = capfd.readouterr().err
        assert ("mmap=True" in said, "are in no block" in said) == (not mapped, not mapped)


class Routed(kinds.Base):
    """Each rank's samples choose another of two heads of the same size."""

    def net(self):
        return nn.ModuleList(nn.Linear(4, 1) for _ in range(2))

    def measure(self, model, batch):
        return super().measure(model[torch.distributed.get_rank()], batch)


class Penalised(kinds.Base):
    def measure(self, model, batch):
        (loss,) = super().measure(model, batch).values()
        return {"loss": ds.Sum(loss.total + (batch[0] @ model[0].weight.T).sum(), loss.count)}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(Routed, "rank 0 is at 0 while rank 1 is at 1"), (Penalised, "only inside its forward")],
)
def test_blocks_that_cannot_be_are_named_and_a_task_can_choose_others(tmp_path, kind, cause):
    class Mended(kind):
        def sharded_blocks(self, model):
            return []

    with pytest.raises((ds.InputError, ds.RunError), match=f"(?s){cause}.*sharded_blocks"):
        go(tmp_path / "sharded", kind(), workers=2, **FULL)
    go(tmp_path / "sharded", Mended(), workers=2, **FULL)
    go(tmp_path / "whole", Mended(), workers=2)
    torch.testing.assert_close(*(weights_of(tmp_path / n, kind()) for n in ("sharded", "whole")))


def test_a_view_that_is_changed_in_place_still_gets_its_gradient(tmp_path):
    class InPlace(kinds.Base):
        def net(self):
            layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 1)
            return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers, nn.Flatten())

    go(tmp_path, InPlace(), workers=2, **FULL)
    assert_trained_as_by_a_plain_loop(tmp_path, InPlace)


class Wrapped(kinds.Base):
    def net(self):
        return nn.Sequential(*map(checkpoint_wrapper, super().net()))


class Marked(kinds.Base):
    def net(self):
        (net := super().net())[0].weight.slow = True
        return net

    def optimizer(self, model):
        rates = [(p, 1e-3 if hasattr(p, "slow") else 0.1) for p in model.parameters()]
        return torch.optim.SGD([{"params": [p], "lr": rate} for p, rate in rates])


class Pruned(kinds.Base):
    settings = (("precision", "float64"),)

    def net(self):
        paging.SMALLEST_BYTES = paging.WHOLE_BYTES = 0
        prune.l1_unstructured((net := super().net())[0], "weight", 0.3)
        return net


class Meddle(ds.Hook):
    """Assigns, reads whole values, writes a row and draws, and keeps an average."""

    average = None

    @torch.no_grad()
    def after_update(self, model, progress):
        weight = model[0].weight
        weight.data = weight.data.clamp(-0.3, 0.3) / max(1.0, weight.norm().item())
        weight[5] = float(weight.abs().max())
        weight.add_(torch.randn_like(weight), alpha=0.01)
        nn.init.normal_(model[0].bias, std=0.1)
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.5)
        weight.lerp_(self.average, 0.5)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class TrustRatio(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data = p.data - 0.05 * p.norm().item() / p.grad.norm().item() * p.grad


class Meddled(kinds.Base):
    def hooks(self):
        return [Meddle()]

    def optimizer(self, model):
        return TrustRatio(model.parameters())


@pytest.mark.parametrize("kind", [Wrapped, Marked, Pruned, Meddled])
def test_habits_that_a_shard_would_ignore_work_as_without_sharding(tmp_path, kind, monkeypatch):
    for name in ("SMALLEST_BYTES", "WHOLE_BYTES"):
        monkeypatch.setattr(paging, name, getattr(paging, name))
    go(tmp_path / "sharded", kind(), stop={"max_updates": 2})
    go(tmp_path / "sharded", kind(), workers=3, stop={"max_updates": 5}, **FULL)
    go(tmp_path / "whole", kind(), stop={"max_updates": 5})
    torch.testing.assert_close(*(weights_of(tmp_path / n, kind()) for n in ("sharded", "whole")))


class Masked(kinds.Base):
    def net(self):
        (net := super().net())[0].weight.register_hook(torch.zeros_like)
        return net


class Aliased(kinds.Base):
    def __init__(self, mended=False):
        self.mended = mended

    def net(self):
        net = nn.Linear(4, 1)
        net.kept = [net.weight]
        return net

    def measure(self, model, batch):
        weight = model.weight if self.mended else model.kept[0]
        return super().measure(lambda x: x @ weight.T + model.bias, batch)


class Twice(Aliased):
    def net(self):
        return nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)])

    def measure(self, model, batch):
        again = partial(checkpoint, model[1], use_reentrant=not self.mended)
        return kinds.Base.measure(self, lambda x: model[2](again(again(model[0](x)))), batch)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(Masked, "a gradient hook"), (Aliased, "a plain list"), (Twice, "use_reentrant=False")],
)
def test_those_that_cannot_work_are_refused(tmp_path, kind, cause):
    with pytest.raises(ds.InputError, match=cause):
        go(tmp_path / "sharded", kind(), **FULL)
    assert not torch.distributed.is_initialized()  # the caller may want a group of their own
    if kind is not Masked:
        go(tmp_path / "sharded", kind(mended=True), **FULL)
        go(tmp_path / "whole", kind(mended=True))
        ours, theirs = (weights_of(tmp_path / name, kind()) for name in ("sharded", "whole"))
        torch.testing.assert_close(ours, theirs)


def test_the_built_in_language_model_with_sentences_of_any_length(tmp_path):
    lines = (" ".join(f"w{n * at % 17}" for at in range(1 + n * 13 % 90)) for n in range(12))
    (tmp_path / "text").write_text("\n".join(lines))
    model = {"embedding": 8, "hidden": 8, "adaptive_cutoffs": [5]}
    task = {"name": "language_model", "train": str(tmp_path / "text"), "model": model}
    for name, cluster in (("whole", {}), ("sharded", {"workers": 2, "sharding": "full"})):
        changes = {"optimizer": {"name": "sgd"}, "stop": {"max_updates": 3}, "cluster": cluster}
        config = settings(tmp_path / name, task=task, batch={"micro_size": 2}, **changes)
        with Console() as console:
            session.run(prepare(config, None, (), fresh=False), Processes(), console)
    torch.testing.assert_close(*(weights_of(tmp_path / n, None) for n in ("sharded", "whole")))


def test_a_forward_pass_that_changes_weights_is_refused(tmp_path):
    class Clamped(kinds.Base):
        def net(self):
            return nn.Embedding(3, 4, max_norm=1)

        def measure(self, model, batch):
            return {"loss": ds.Sum(model(torch.tensor([0])).sum(), 1)}

    with pytest.raises(ds.InputError, match="changes, freezes or thaws weight"):
        go(tmp_path, Clamped(), **FULL)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compile": True}, "compile: cannot be used"),
        ({"cluster": {"compression": "fp16"}}, "compression: cannot be used"),
        ({"optimizer": {"name": "adafactor"}}, "cannot be cut by rows"),
        ({"reproducible": True, "optimizer": {"fused": True}}, "rounds by the size"),
    ],
)
def test_what_cannot_be_combined_is_refused(tmp_path, changes, cause):
    with pytest.raises(ds.InputError, match=cause):
        train(tmp_path, Stacked(), **merged(FULL, changes))


def test_default_blocks_are_the_outermost_entries_that_share_no_weight():
    layer = nn.TransformerEncoderLayer(8, 2, 64, batch_first=True)
    layer.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    model = nn.Sequential(nn.Embedding(5, 8), nn.TransformerEncoder(layer, 3), nn.Linear(8, 5))
    assert set(blocks_of(kinds.Base(), model)) == {"0", "2", *(f"1.layers.{n}" for n in range(3))}
    model[2].weight = model[0].weight
    assert set(blocks_of(kinds.Base(), model)) == {f"1.layers.{n}" for n in range(3)}


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_exact_norm_is_accurate(scale):
    tensors = [torch.randn(300_000) * scale, torch.zeros(3), torch.randn(7) * 50 * scale]
    norm = exact_norm(tensors, list(map(len, tensors)), Group())
    assert float(norm) == pytest.approx(float(torch.cat(tensors).double().norm()), rel=1e-6, abs=0)


def test_bf16_keeps_no_copy_of_the_weights_for_the_backward_pass():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8, requires_grad=True)
    with casting_again(), torch.autocast("cpu", torch.bfloat16):
        loss = layer(x).sum()
    layer.weight.data.fill_(2)  # only a new cast can see this
    loss.backward()
    assert x.grad.unique().tolist() == [16]
