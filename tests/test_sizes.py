"""`--dry-run` and `--amend` of a model that no process may build whole."""

import pytest
import torch
from torch import nn

import distsess as ds
from distsess.control.plan import Plan
from distsess.engine import outline
from distsess.formats import memory
from distsess.planning import sizes
from distsess.planning.dry_run import try_run
from distsess.planning.prepare import prepare
from distsess.store.record import read_run
from tests.support.toy import settings, train
from tests.tasks.causal_lm.test_texts import prepared

pytestmark = pytest.mark.slow
FULL = {"cluster": {"sharding": "full"}}


class Deep(ds.Task):
    """Square layers without a bias, of which the first is frozen."""

    def __init__(self, width=200, depth=4, peeks=False, broken=False):
        self.width, self.depth, self.peeks, self.broken = width, depth, peeks, broken

    def model(self):
        layers = [nn.Linear(self.width, self.width, bias=False) for _ in range(self.depth)]
        layers[0].requires_grad_(False)
        if self.peeks:
            assert layers[1].weight.std().item() > 0
        return nn.Sequential(*layers)

    def dataset(self, split):
        return torch.ones(8, self.width + self.broken)

    def measure(self, model, batch):
        return {"loss": ds.Sum(model(batch).square().sum(), len(batch))}


LAYER = 4 * 200 * 200


def named(**arguments):
    return {"name": f"{__name__}:Deep", **arguments}


def dry_run(folder, task=None, **changes):
    return try_run(settings(folder / "run", task=named(**task or {}), **changes), fresh=False)


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("optimizer", "moments", "averages"),
    [
        ({"name": "adamw"}, 2, 0),
        ({"name": "sgd"}, 0, 0),
        ({"name": "adam", "amsgrad": True}, 3, 0),
        ({"name": "sgd"}, 0, 1),
    ],
)
def test_the_sizes_are_those_that_a_run_stores(tmp_path, capsys, optimizer, moments, averages):
    changes = {"optimizer": optimizer | {"lr": 1e-4}, "validation": {"average": bool(averages)}}
    plan = dry_run(tmp_path, **changes)
    state = 4 + 3 * (moments + averages)
    layers = {"weights": 4, "gradients": 3, "optimizer": 3 * moments, "gathered": 0}
    layers |= {"average": 6 * averages, "host_copy": state, "total": 2 * state + 3 + 3 * averages}
    assert plan["memory"] == {name: count * LAYER for name, count in layers.items()}
    assert "Not checked" not in (text := said(capsys)) and "will not fit" not in text
    train(tmp_path, Deep(), stop={"max_updates": 1}, **changes)
    files = read_run(str(tmp_path)).manifest.snapshots["current"].files
    stored = sum((tmp_path / file).stat().st_size for file in files)
    assert plan["disk"]["snapshot"] == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize(
    ("cluster", "copies"),
    [
        ({"workers": 1, "device": "cpu"}, 1),
        ({"workers": [1, 2], "device": "cpu"}, 2),
        ({"workers": 2, "device": "cpu", "sharding": "full"}, 0.5),
        ({"workers": 2, "address": "head:6379"}, 2),
        ({"workers": 2, "address": "head:6379", "device": "cuda"}, 1),
    ],
)
def test_each_of_several_cpu_workers_holds_the_sum_beside_its_gradient(tmp_path, cluster, copies):
    found = sizes.Sizes(LAYER // 4, LAYER, frozen=0, buffers=0, optimizer=0, gathered=0)
    plan = Plan(settings(tmp_path, cluster=cluster), {"train": 8})
    assert found.memory(plan)["gradients"] == copies * LAYER


def test_what_will_not_fit_is_not_tried_and_sharding_is_suggested(tmp_path, capsys, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{16 * 10**9}\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    plan = dry_run(tmp_path, {"width": 2000, "depth": 2000})  # 32 GB of weights
    assert plan["parameters"] == 8 * 10**9
    assert "Not checked: an update" in (text := said(capsys))
    assert "will not fit" in text and "Set cluster.sharding: full" in text


def test_sharding_brings_a_worker_under_its_limit(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sizes, "free_memory", lambda: 100 * LAYER)
    dry_run(tmp_path, {"depth": 40}, cluster={"workers": 4})
    assert "will not fit: a worker needs" in said(capsys)
    plan = dry_run(tmp_path, {"depth": 40}, cluster={"workers": [4, 8], "sharding": "full"})
    assert "will not fit" not in said(capsys) and plan["memory"]["weights"] == 10 * LAYER
    monkeypatch.setattr(sizes, "free_to_share", lambda: 200 * LAYER)
    dry_run(tmp_path, {"depth": 40}, cluster={"workers": 4, "sharding": "full"})
    assert "will not fit: this machine needs" in said(capsys)


def test_stand_ins_take_the_room_of_one_weight(tmp_path):
    model = outline.stand_in_model(Deep(), settings(tmp_path), 1, torch.device("cpu"))
    assert len({weight.data_ptr() for weight in model.parameters()}) == 1
    assert [weight.requires_grad for weight in model.parameters()] == [False, True, True, True]


def test_a_pretrained_model_has_an_outline_with_its_ties(tmp_path, monkeypatch):
    task, whole = prepared(tmp_path)
    monkeypatch.setattr(outline, "SMALLEST_BYTES", 0)
    model = outline.outline_model(task, settings(tmp_path), 1)
    assert [(name, p.shape, p.is_meta) for name, p in model.named_parameters()] == [
        (name, p.shape, True) for name, p in whole.named_parameters()
    ]


def test_a_sharded_dry_run_still_finds_faults(tmp_path):
    assert dry_run(tmp_path, precision="bf16", **FULL)["parameters"] == LAYER
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        dry_run(tmp_path, {"broken": True}, **FULL)
    with pytest.raises(ds.InputError, match="reports no 'rmse'"):
        dry_run(tmp_path, validation={"metric": "rmse"}, **FULL)


def test_a_model_that_reads_its_weights_is_built_only_if_it_is_not_sharded(tmp_path, capsys):
    assert dry_run(tmp_path, {"peeks": True})["memory"]["weights"] == 4 * LAYER
    plan = dry_run(tmp_path, {"peeks": True}, **FULL)
    assert plan["parameters"] is plan["memory"] is None
    _, of_sizes, of_update = said(capsys).split("Not checked:")
    assert "meta device" in of_sizes and "measure()" in of_update


def test_a_sharded_run_is_amended_if_its_weights_fit(tmp_path, capsys):
    def go(updates, amend=True, **task):
        changes = {"stop": {"max_updates": updates}, "optimizer": {"lr": 1e-4}, **FULL}
        config = settings(tmp_path, task=named(**task), **changes)
        return ds.TrainingSession(config).train(amend=amend)

    go(1, amend=False)
    with pytest.raises(ds.InputError, match=r"stored as \(200, 200\), now \(300, 300\)"):
        go(2, width=300)
    assert go(2, peeks=True).spent.updates == 2
    assert "only the workers will show" in said(capsys)
    assert go(3).spent.updates == 3


def test_planning_refuses_what_cannot_be_sharded(tmp_path, monkeypatch):
    with pytest.raises(ds.InputError, match="cannot be cut by rows"):
        prepare(settings(tmp_path, optimizer={"name": "adafactor"}, **FULL), Deep(), (), False)
    monkeypatch.setattr(torch, "__version__", "2.12.1+cpu")
    with pytest.raises(ds.InputError, match=r"needs torch 2\.13 or later, and this is 2\.12\.1"):
        prepare(settings(tmp_path, **FULL), Deep(), (), False)
