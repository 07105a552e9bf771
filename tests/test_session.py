import csv
import errno
import io
import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import distsess as ds
from distsess.candidate import open_candidate
from distsess.feed.seeding import seed_generators
from distsess.launch.in_process import InProcess
from distsess.planning.prepare import prepare
from distsess.session import run
from distsess.store.folder import Folder
from distsess.store.lease import read_holder
from distsess.store.record import read_run
from distsess.tracking.console import Console
from tests.support.toy import Toy, contents, essence, rows, settings, train

SHORT = {"stop": {"max_epochs": 1}}


@pytest.mark.slow
def test_a_finished_run_says_so_and_changes_nothing(tmp_path, capsys):
    first, before = train(tmp_path), contents(tmp_path)
    assert train(tmp_path) == first
    assert contents(tmp_path) == before
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("first", [{"max_epochs": 1}, {"max_updates": 3}])
def test_a_larger_budget_continues_the_run(tmp_path, first):
    changes = {"validation": {"patience": None}}
    train(tmp_path / "a", stop=first, **changes)
    continued = train(tmp_path / "a", stop={"max_epochs": 3}, **changes)
    direct = train(tmp_path / "b", stop={"max_epochs": 3}, **changes)
    assert continued.weights_sha256 == direct.weights_sha256
    assert continued.validations[-1] == direct.validations[-1]


@pytest.mark.slow
def test_the_loaded_model_is_the_candidate_and_the_test_is_on_it(tmp_path):
    result = train(tmp_path, stop={"max_annealings": 9, "max_epochs": 2})
    model = ds.load(tmp_path, Toy())
    _, x, y = Toy().collate(rows("test", 5))
    assert not model.training
    assert result.test["loss"] == pytest.approx((model(x)[:, 0] - y).square().mean().item())
    best = [each for each in result.validations if each.improved][-1]
    _, x, y = Toy().collate(rows("validation", 13))
    assert best.readings[3] == pytest.approx((model(x)[:, 0] - y).square().mean().item())


@pytest.mark.slow
def test_load_imports_nothing_that_only_a_file_names(tmp_path):
    ds.TrainingSession(settings(tmp_path, task="tests.support.toy:Toy", **SHORT)).train()
    with pytest.raises(ds.InputError, match=r"--task tests\.support\.toy:Toy"):
        ds.load(tmp_path)
    assert isinstance(ds.load(tmp_path, "tests.support.toy:Toy"), torch.nn.Sequential)


class Tokenized(Toy):
    def __init__(self, token="word", options=None):
        super().__init__()
        self.given = token, options


@pytest.mark.slow
def test_an_argument_that_was_hidden_is_left_out_on_load(tmp_path, caplog):
    name = f"{__name__}:Tokenized"
    task = {"name": name, "token": "letter", "options": {"password": "x", "size": 2}}
    ds.TrainingSession(settings(tmp_path, task=task, **SHORT)).train()
    assert open_candidate(str(tmp_path), name).task.given == ("word", {"size": 2})
    assert "task.token is named like a secret" in caplog.text


@pytest.mark.slow
def test_another_test_limit_tests_again(tmp_path):
    part = train(tmp_path, test={"max_samples": 2}, **SHORT)
    whole = train(tmp_path, **SHORT)
    assert (part.test["index"], whole.test["index"]) == (0.5, 2)  # the means of 0..1 and 0..4
    assert whole.spent.updates == part.spent.updates


def test_without_validation_each_epoch_is_saved(tmp_path):
    changes = {"checkpoint": {"every": None, "keep": "all"}, "stop": {"max_epochs": 3}}
    result = train(tmp_path, Toy(validation=0), **changes)
    assert (result.candidate.epoch, result.candidate.update, result.candidate.value) == (
        3,
        11,
        None,
    )
    saved = {path.name.partition("-")[0] for path in (tmp_path / "snapshots").iterdir()}
    assert saved == {"update11", "update22", "update33"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"seed": 2}, "seed: 1 -> 2"),
        ({"optimizer": {"lr": 0.5}}, "optimizer.lr: 0.2 -> 0.5"),
        ({"batch": {"size": 5}}, "batch.size: 4 -> 5"),
        ({"validation": {"metric": "mae"}}, 'validation.metric: "loss" -> "mae"'),
        ({"task": Toy(samples=40)}, "samples in train: 41 -> 40"),
    ],
)
def test_a_changed_recipe_is_refused_with_the_difference(tmp_path, changes, shown):
    train(tmp_path, **SHORT)
    before = contents(tmp_path)
    with pytest.raises(ds.InputError, match=shown):
        train(tmp_path, **changes)
    assert contents(tmp_path) == before


class FromFile(Toy):
    def __init__(self, train):
        super().__init__()


@pytest.mark.slow
def test_data_is_compared_by_content_and_the_run_may_move(tmp_path):
    def start(folder, file, epochs):
        task = {"name": "tests.test_session:FromFile", "train": str(tmp_path / file)}
        config = settings(tmp_path / folder, task=task, stop={"max_epochs": epochs})
        return ds.TrainingSession(config).train()

    for name, text in {"a": "one", "moved": "one", "changed": "two"}.items():
        (tmp_path / name).write_text(text)
    start("run", "a", 1)
    shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    assert start("elsewhere", "moved", 2).spent.updates > 11
    with pytest.raises(ds.InputError, match=r'task\.train: "sha256 7692.* -> "sha256 3fc4'):
        start("elsewhere", "changed", 3)


@pytest.mark.slow
def test_a_mistake_that_shows_late_can_be_mended_without_fresh(tmp_path):
    with pytest.raises(ds.InputError, match=r"validation\.metric"):
        train(tmp_path, validation={"metric": "maee", "goal": "min"}, **SHORT)
    assert read_run(str(tmp_path)).result.state == "failed"
    assert train(tmp_path, validation={"metric": "mae"}, **SHORT).state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["flag", "key"])
def test_fresh_sets_the_old_run_aside(tmp_path, how):
    old = train(tmp_path, **SHORT)
    config = settings(tmp_path, seed=2, checkpoint={"restore": how == "flag"}, **SHORT)
    new = ds.TrainingSession(config, Toy()).train(fresh=how == "flag")
    (aside,) = (tmp_path / "old").iterdir()
    assert essence(read_run(str(aside), verify=("current", "candidate")).result) == essence(old)
    assert new.weights_sha256 != old.weights_sha256


@pytest.mark.slow
def test_choices_made_at_the_start_are_kept(tmp_path):
    changes = {"seed": "random", "optimizer": {"schedule": {"type": "cosine", "floor": 0.5}}}
    train(tmp_path, **changes, **SHORT)
    first = read_run(str(tmp_path)).config
    result = train(tmp_path, **changes, stop={"max_epochs": 2}, validation={"patience": None})
    second = read_run(str(tmp_path)).config
    assert isinstance(first["seed"], int) and second["seed"] == first["seed"]
    assert (second["optimizer"]["schedule"]["over"], result.learning_rate) == ("1 epochs", 0.1)


class Fitted(Toy):
    def prepare(self):
        self.assets["scale"] = self.seed

    def defaults(self):
        return {"optimizer": {"name": "sgd", "momentum": 0.5}, "validation": {"metric": "mae"}}


@pytest.mark.slow
def test_init_from_takes_weights_and_assets(tmp_path):
    train(tmp_path / "first", Fitted(), **SHORT)
    changes = {"init_from": tmp_path / "first", "seed": 7, "optimizer": {"lr": 0}}
    train(tmp_path / "second", Fitted(), **changes, **SHORT)
    first, second = (
        ds.load(tmp_path / "first", Toy()),
        ds.load(tmp_path / "second", task := Fitted()),
    )
    assert torch.equal(first[0].weight, second[0].weight)
    assert task.assets == {"scale": 1}
    shutil.rmtree(tmp_path / "first")
    assert train(tmp_path / "second", Fitted(), **changes).spent.updates > 11


@pytest.mark.slow
def test_a_tasks_defaults_yield_to_the_user(tmp_path):
    train(tmp_path, Fitted(), optimizer={"name": "adam"}, **SHORT)
    config = read_run(str(tmp_path)).config
    assert "momentum" not in config["optimizer"]
    assert config["validation"]["metric"] == "mae"


@pytest.mark.slow
def test_events_come_in_order_and_the_history_is_a_table(tmp_path):
    events = []
    result = train(tmp_path, callbacks=[events.append], tracking={"every": "6 updates"}, **SHORT)
    kinds = [type(event).__name__ for event in events if not isinstance(event, ds.Committed)]
    assert kinds == ["Started", "Trained", "EpochEnded", "Validated", "Trained", "Finished"]
    assert events[-1].result == result
    assert (tmp_path / events[-2].path).exists()
    with (tmp_path / "history.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.reader(file))) > 2


@pytest.mark.slow
def test_a_python_statistic_is_honoured(tmp_path):
    result = train(tmp_path, validation={"statistic": lambda readings: readings[1]}, **SHORT)
    assert result.candidate.value == result.validations[0].readings[1]


@pytest.mark.slow
def test_profile_writes_a_trace(tmp_path):
    ds.TrainingSession(settings(tmp_path, **SHORT), Toy()).train(profile=True)
    trace = json.loads((tmp_path / "profile.json").read_text())
    assert "aten::addmm" in {event["name"] for event in trace["traceEvents"]}


@pytest.mark.parametrize(
    ("measured", "message"),
    [
        (lambda total: total, "must return a mapping"),
        (lambda total: {"loss": total}, "must be a ds.Sum"),
        (lambda total: {"loss": ds.Sum(total.repeat(2), 1)}, r"has shape \(2,\)"),
        (lambda total: {"loss": ds.Sum(total.item(), 1)}, "has no gradient"),
    ],
)
def test_a_wrong_measure_is_explained(tmp_path, measured, message):
    class Wrong(Toy):
        def measure(self, model, batch):
            return measured(super().measure(model, batch)["loss"].total)

    with pytest.raises(ds.InputError, match=message):
        train(tmp_path, Wrong())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": Toy(samples=0)}, "no training data"),
        ({"batch": {"size": 99, "drop_last": True}}, "drop_last would leave none"),
        ({"validation": {"metric": "index"}}, "validation.goal"),
        ({"validation": {"statistic": "medain"}}, "did you mean 'median'"),
        ({"validation": {"confidence": 0.9, "batch_size": 50}}, "several batches"),
        ({"cluster": {"workers": 2}, "callbacks": [(x for x in ()).send]}, "picklable"),
        ({"cluster": {"workers": 99_999}}, "memory cannot hold more than"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, changes, message):
    with pytest.raises(ds.InputError, match=message):
        train(tmp_path / "run", **changes)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_run_that_appeared_while_preparing_is_not_overwritten(tmp_path):
    class Dawdling(Toy):
        def prepare(self):
            others.append(train(tmp_path))

    others = []
    with pytest.raises(ds.InputError, match="another command just used"):
        train(tmp_path, Dawdling())
    assert read_run(str(tmp_path), verify=("candidate",)).result == others[0]


@pytest.mark.slow
def test_a_continued_run_that_is_stopped_before_its_workers_start_is_not_finished(tmp_path):
    class NeverStarts(InProcess):
        def run(self, job, show, interrupts):
            interrupts.ask("SIGTERM")

    train(tmp_path, **SHORT)
    with Console() as console:
        result = run(prepare(settings(tmp_path), Toy(), (), fresh=False), NeverStarts(), console)
    assert (result.state, result.spent.updates) == ("interrupted", 11)


@pytest.mark.slow
def test_a_start_that_cannot_make_a_process_gives_the_folder_back(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError):
        patch.setattr(sys, "executable", str(tmp_path / "gone"))
        train(tmp_path / "run", **SHORT)
    assert train(tmp_path / "run", **SHORT).state == "finished"


def test_requests_with_numpy_numbers_are_stored(tmp_path):
    requests = {2: ds.Anneal(np.float32(0.5)), 3: ds.Stop(np.float32(7))}

    def steer(event):
        return isinstance(event, ds.Trained) and requests.get(event.update)

    result = train(tmp_path, callbacks=[steer])
    assert (result.reason, result.learning_rate) == ("7.0", 0.1)


def test_a_doubtful_metric_is_questioned_after_the_first_updates(tmp_path, capsys):
    with pytest.raises(ds.InputError):
        train(tmp_path, validation={"metric": "maee", "goal": "min"})
    assert "training reports no 'maee'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_tail_of_a_reentered_epoch_is_not_summed_up(tmp_path, capsys):
    first = train(tmp_path).rollbacks[0]
    before, _, after = capsys.readouterr().err.partition("rolled back")
    assert f"Epoch {first.to_epoch} done" in before
    assert f"Epoch {first.to_epoch} done" not in after


def test_a_container_that_forbids_the_kernels_folders_gives_the_same_run(tmp_path, monkeypatch):
    def forbidding(call):
        def guarded(path, *arguments, **options):
            if str(path).startswith(("/sys/", "/proc/sys/")):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
            return call(path, *arguments, **options)

        return guarded

    expected = essence(train(tmp_path / "free", stop={"max_updates": 2}))
    monkeypatch.setattr(os, "stat", forbidding(os.stat))
    monkeypatch.setattr(io, "open", forbidding(io.open))
    assert essence(train(tmp_path / "run", stop={"max_updates": 2})) == expected
    # Another container with this host name must not judge the holder by its own process ids.
    namespace = Path("/proc/self/ns/pid")
    machine = read_holder(Folder(str(tmp_path / "run"))).machine
    assert not namespace.exists() or machine.endswith(f" {namespace.stat().st_ino}")


def test_the_callers_random_numbers_are_left_alone(tmp_path):
    def draws(between):
        seed_generators("the caller's")
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    undisturbed = draws(lambda: None)
    assert draws(lambda: train(tmp_path, stop={"max_updates": 2})) == undisturbed
    assert draws(lambda: ds.load(tmp_path, Toy())) == undisturbed


@pytest.mark.parametrize(("name", "value"), [("model", torch.nn.ReLU()), ("files", ["a.txt"])])
def test_an_attribute_that_hides_a_method_is_named(tmp_path, name, value):
    setattr(task := Toy(), name, value)
    with pytest.raises(ds.InputError, match=rf"Toy\.{name} is a .* another name"):
        train(tmp_path, task)
