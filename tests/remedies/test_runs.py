"""What a message about a configuration, a task or a run says to do is done, and the run goes on."""

import math
import shutil
import sys
import threading
import tomllib

import pytest
import torch

import distsess as ds
from distsess.config.text import merged
from distsess.launch.remote import pack, unpack
from distsess.planning.prepare import prepare
from distsess.planning.surprises import mention_surprises
from distsess.tasks.causal_lm.pretrained import library
from distsess.worker.assembly import _own_datasets
from tests.support.outside import ROOT
from tests.support.toy import settings

BRIEF = {
    "batch": {"size": 2, "shuffle": False},
    "optimizer": {"name": "sgd", "lr": 0.01},
    "validation": {"readings": 1, "patience": None},
    "stop": {"max_epochs": None, "max_updates": 2},
    "checkpoint": {"every": None},
}


class Slope(ds.Task):
    """An epoch is two updates. Every validation sample is `held`."""

    def __init__(self, held=1.0):
        self.held = held

    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        sets = {"train": torch.ones(4, 1), "validation": torch.full((4, 1), float(self.held))}
        return sets.get(split)

    def measure(self, model, batch):
        total = (model(batch) - 3).square().sum()
        return {"loss": ds.Sum(total, len(batch)), "cost": ds.Sum(total, len(batch))}


def config(run, held=1.0, **changes):
    task = {"name": f"{__name__}:Slope", "held": held}
    return settings(run, **merged(BRIEF | {"task": task}, changes))


def go(run, own=None, fresh=False, amend=False, **changes):
    session = ds.TrainingSession(config(run, **changes), own)
    return session.train(fresh=fresh, amend=amend)


def job_of(config, own=None):
    return prepare(config, own, (), fresh=False).job


def budget(updates, **stop):
    return {"stop": {"max_updates": updates, **stop}}


COSINE = {"type": "cosine"}
ENDLESS = {"stop": {"max_updates": None, "max_time": "1 minutes"}}
PAIRED = {"confidence": 0.9, "batch_size": 4}


@pytest.mark.parametrize(
    ("section", "given", "message", "remedy"),
    [
        ("batch", {"sise": 2}, "did you mean 'size'", {"size": 2}),
        ("batch", {"size": [2, 4]}, "needs epoch_size", {"size": [2, 4], "epoch_size": 4}),
        ("optimizer", {"name": "sparseadam"}, "use adam", {"name": "adam"}),
        ("optimizer", {"name": "adamm"}, "did you mean 'adam'", {"name": "adam"}),
        ("validation", {"metric": "cost"}, "min or its max", {"metric": "cost", "goal": "min"}),
        ("validation", PAIRED, "lower validation.batch_size", PAIRED | {"batch_size": 2}),
        ("validation", {"every": "1 minutes"}, "use updates", {"every": "1 updates"}),
        ("validation", {"every": "1 updates", "per_epoch": 2}, "not both", {"per_epoch": 2}),
        ("task", {"name": f"{__name__}.py:Slope"}, r"leave out the \.py", {}),
    ],
)
def test_a_key(tmp_path, section, given, message, remedy):
    with pytest.raises(ds.InputError, match=message):
        job_of(config(tmp_path, **{section: given}))
    assert job_of(config(tmp_path, **{section: remedy})).plan.validates


def test_a_schedule_with_no_end(tmp_path):
    def prepared(**schedule):
        endless = config(tmp_path, optimizer={"schedule": COSINE | schedule}, **ENDLESS)
        return job_of(endless)

    with pytest.raises(ds.InputError, match=r"schedule\.over: needed"):
        prepared()
    assert prepared(over="9 updates").plan.config.optimizer.schedule.over.amount == 9


def test_a_run_folder_in_a_store_that_is_not_supported(tmp_path):
    with pytest.raises(ds.InputError, match="give a local path"):
        go("unknown://bucket/run")
    assert go(tmp_path).state == "finished"


def lazy(primed):
    def model(self):
        layer = torch.nn.LazyLinear(1)
        if primed:
            layer(torch.ones(1, 1))
        return layer

    return {"model": model}


def measuring(result):
    return {"measure": lambda self, model, batch: result(model(batch).square())}


def fitting(value):
    return {"prepare": lambda self: self.assets.update(words=value)}


def weighted(weight):
    return measuring(lambda out: {"loss": ds.metrics.squared_error(out, out * 0, weight(out))})


SOUND = measuring(lambda losses: {"loss": ds.Sum(losses.sum(), 2)})


@pytest.mark.parametrize(
    ("given", "message", "remedy"),
    [
        (lazy(primed=False), "run one batch through it", lazy(primed=True)),
        (measuring(torch.sum), "must return a mapping such as", SOUND),
        (measuring(lambda losses: {"loss": losses.sum()}), r"must be a ds\.Sum", SOUND),
        (measuring(lambda losses: {"loss": ds.Sum(losses, 2)}), "sum it to one number", SOUND),
        (measuring(lambda losses: {"loss": ds.Sum(losses.sum().item(), 2)}), "not call", SOUND),
        (fitting({"a"}), "JSON, such as lists", fitting(["a"])),
        ({"files": ["a.txt"]}, "another name", {"names": ["a.txt"]}),
        (
            weighted(lambda out: torch.ones(3)),
            "give a weight for each sample",
            weighted(lambda out: torch.ones(len(out))),
        ),
    ],
)
def test_a_change_to_the_task(tmp_path, given, message, remedy):
    with pytest.raises(ValueError, match=message):
        go(tmp_path, type("Mine", (Slope,), given)())
    assert go(tmp_path, type("Mine", (Slope,), remedy)()).state == "finished"


def test_a_task_that_cannot_be_pickled(tmp_path):
    class Early(Slope):
        def __init__(self):
            super().__init__()
            self.connection = threading.Lock()

    class Late(Slope):
        def dataset(self, split):
            with threading.Lock():
                return super().dataset(split)

    with pytest.raises(ds.InputError, match="inside their methods, not in __init__"):
        pack(job_of(config(tmp_path), Early()))
    job = unpack(pack(job_of(config(tmp_path), Late())))
    assert len(job.task.dataset("train")) == 4


def test_a_module_that_a_worker_lacks(tmp_path, monkeypatch):
    source = f"from {__name__} import Slope\nclass Mine(Slope): pass\n"
    for place in ("driver", "worker"):
        (tmp_path / place).mkdir()
        monkeypatch.syspath_prepend(tmp_path / place)
    (module := tmp_path / "driver/only_on_the_driver.py").write_text(source)
    mine = config(tmp_path / "run", task={"name": f"{module.stem}:Mine"})
    packed = pack(job_of(mine))
    module.unlink()
    del sys.modules[module.stem]
    monkeypatch.setattr(sys, "path_importer_cache", {})
    with pytest.raises(ds.InputError, match="Install it on every node"):
        unpack(packed)
    (tmp_path / "worker" / module.name).write_text(source)
    sys.path_importer_cache.clear()
    assert type(unpack(packed).task).__name__ == "Mine"


def test_data_that_a_worker_lacks(tmp_path):
    class FromFile(Slope):
        def dataset(self, split):
            return torch.load(self.held)

    for name in ("local", "shared"):
        torch.save(torch.ones(4, 1), tmp_path / name)
    local, shared = (job_of(config(tmp_path), FromFile(tmp_path / n)) for n in ("local", "shared"))
    (tmp_path / "local").unlink()
    with pytest.raises(ds.InputError, match="Use paths that every node shares"):
        _own_datasets(local)
    assert len(_own_datasets(shared)["train"]) == 4


def test_the_extra_that_is_named_holds_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ds.InputError, match=r"pip install 'distsess\[causal-lm\]'"):
        library()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert any("transformers" in each for each in project["optional-dependencies"]["causal-lm"])


@pytest.mark.parametrize(
    ("remedy", "set_aside"),
    [({"batch": {"size": 2}}, False), ({"fresh": True}, True)],
    ids=["put back", "fresh"],
)
def test_another_recipe(tmp_path, capsys, remedy, set_aside):
    go(tmp_path)
    changed = budget(3) | {"batch": {"size": 4}}
    with pytest.raises(ds.InputError, match=r"Put these back, .* pass --fresh"):
        go(tmp_path, **changed)
    assert go(tmp_path, **changed | remedy).spent.updates == 3
    assert ("The old run is now in" in capsys.readouterr().err) == set_aside


@pytest.mark.parametrize(
    ("origin", "message"), [("b", "Choose another run_dir"), ("a", "name another run")]
)
def test_weights_for_a_run_that_has_begun(tmp_path, origin, message):
    go(tmp_path / "a")
    go(tmp_path / "b")
    with pytest.raises(ds.InputError, match=message):
        go(tmp_path / "a", amend=True, init_from=tmp_path / origin)
    assert go(tmp_path / "c", amend=True, init_from=tmp_path / origin).state == "finished"


def test_a_run_that_appeared_while_preparing_is_tried_again(tmp_path):
    class Dawdling(Slope):
        def prepare(self):
            if not (tmp_path / "commits").exists():
                go(tmp_path, type("Dawdling", (Slope,), {})())

    with pytest.raises(ds.InputError, match="try again"):
        go(tmp_path, Dawdling(), **budget(3))
    assert go(tmp_path, Dawdling(), **budget(3)).spent.updates == 3


STUCK = {"validation": {"patience": 0, "min_improvement": 9}}


@pytest.mark.parametrize(
    ("tight", "loose"),
    [
        (budget(2), budget(3)),
        (budget(12, max_annealings=0), budget(12, max_annealings=1)),
        (budget(12, rule="no-improvement"), budget(12, max_annealings=2)),
        (budget(12, max_rollbacks=0), budget(12, max_rollbacks=1)),
    ],
)
def test_a_finished_run_goes_on_under_a_looser_stop(tmp_path, capsys, tight, loose):
    first = go(tmp_path, **STUCK, **tight)
    go(tmp_path, **STUCK, **tight)
    assert "Loosen what ended it, under `stop`" in capsys.readouterr().err
    assert go(tmp_path, **STUCK, **loose).spent.updates > first.spent.updates


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"held": math.inf}, {}),
        ({"optimizer": {"lr": 1e10}}, {}),
        ({"optimizer": {"lr": 1e10}}, {"optimizer": {"lr": 1e10, "clip_norm": 1e-12}}),
    ],
    ids=["data", "lr", "clip_norm"],
)
def test_a_reading_that_is_not_finite(tmp_path, given, remedy):
    message = r"validation loss is .* Mend the data, lower optimizer.lr or set .*clip_norm.*--amend"
    with pytest.raises(ds.RunError, match=message):
        go(tmp_path, **given, checkpoint={"every": "1 updates"})
    assert math.isfinite(go(tmp_path, amend=True, **remedy).candidate.value)


def test_an_amendment_that_spoils_the_candidates_reading(tmp_path):
    go(tmp_path)
    with pytest.raises(ds.RunError, match=r"amended recipe.* Mend the data, and pass --amend"):
        go(tmp_path, amend=True, held=math.inf, **budget(4))
    assert go(tmp_path, amend=True, **budget(4)).spent.updates == 4


@pytest.mark.parametrize(
    ("given", "message", "remedy"),
    [
        ({"lr": 0}, "Raise it, and pass --amend", {"lr": 0.01}),
        (
            {"schedule": COSINE},
            "optimizer.schedule.floor, and pass --amend",
            {"schedule": COSINE | {"floor": 0.5}},
        ),
    ],
)
def test_a_rate_of_zero(tmp_path, capsys, given, message, remedy):
    go(tmp_path, optimizer=given)
    idle = go(tmp_path, optimizer=given, **budget(4))
    assert message in capsys.readouterr().err
    moved = go(tmp_path, amend=True, optimizer=remedy, **budget(6))
    assert moved.candidate.value < idle.candidate.value
    assert "warning:" not in capsys.readouterr().err


def test_a_rate_that_has_decayed_to_zero(tmp_path, capsys):
    steep = {"schedule": {"type": "step", "factor": 1e-200, "every": "1 updates"}}
    go(tmp_path / "old", optimizer=steep)
    idle = go(tmp_path / "old", optimizer=steep, **budget(4))
    assert "Start a new run from this one with init_from" in capsys.readouterr().err
    moved = go(tmp_path / "new", optimizer=steep, init_from=tmp_path / "old")
    assert moved.candidate.value < idle.candidate.value


@pytest.mark.parametrize("remedy", [{"size": 4}, {"micro_size": 1}])
def test_idle_workers(tmp_path, caplog, remedy):
    def warnings(**batch):
        caplog.clear()
        two = config(tmp_path, cluster={"workers": 2}, batch={"micro_size": 2} | batch)
        mention_surprises(job_of(two).plan)
        return caplog.text

    assert "Raise batch.size or lower batch.micro_size" in warnings()
    assert "idle" not in warnings(**remedy)


@pytest.mark.parametrize("fresh", [False, True], ids=["restore", "fresh"])
def test_a_run_with_no_intact_commit(tmp_path, fresh):
    go(run := tmp_path / "run")
    shutil.move(run / "snapshots", tmp_path / "backup")
    with pytest.raises(ds.RunError, match="Restore these files, or pass --fresh"):
        go(run, **budget(3))
    if not fresh:
        shutil.move(tmp_path / "backup", run / "snapshots")
    assert go(run, fresh=fresh, **budget(3)).spent.updates == 3


def test_a_lost_candidate_is_replaced_by_training_again(tmp_path):
    never_better = budget(4) | {"validation": {"min_improvement": 9}}
    (tmp_path / go(tmp_path, **never_better).candidate.path).unlink()
    with pytest.raises(ds.RunError, match="or train again"):
        ds.load(tmp_path, Slope())
    go(tmp_path, **never_better)
    assert isinstance(ds.load(tmp_path, Slope()), torch.nn.Linear)
