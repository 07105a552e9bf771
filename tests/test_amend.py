"""Every way out of a dead end leads on: `--amend`, `init_from`, and the warnings about budgets."""

import copy
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import distsess as ds
from distsess.candidate import open_candidate
from distsess.control.events import Amended
from distsess.store.record import read_run
from tests.support.toy import Toy, contents, essence, settings

PLAIN = {
    "batch": {"size": 4, "shuffle": False},
    "validation": {"readings": 1, "patience": None},
    "tracking": {"every": "100 updates"},
    "checkpoint": {"every": "3 updates"},
}


class Line(ds.Task):
    def __init__(self, samples=24, bad=(), outputs=1, weight=1.0, decay=None):
        self.samples, self.bad, self.outputs = samples, list(bad), outputs
        self.weight, self.decay = weight, decay

    def model(self):
        torch.manual_seed(self.outputs)
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, self.outputs))

    def dataset(self, split):
        x = torch.arange(3.0 * (self.samples if split == "train" else 8)).view(-1, 3).sin()
        if split == "train":
            x[self.bad] = math.nan
        return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))

    def measure(self, model, batch):
        errors = model(batch[0]) - batch[1]
        return {
            "loss": ds.Sum(self.weight * errors.square().sum(), len(errors)),
            "mae": ds.Sum(errors.abs().sum(), len(errors)),
        }

    def optimizer(self, model):
        if self.decay is None:
            return None
        return torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=self.decay)


def go(run, updates, amend=False, task=(), callbacks=(), **changes):
    task = {"name": f"{__name__}:Line", **dict(task)}
    config = settings(run, task=task, stop={"max_updates": updates}, **PLAIN).updated(changes)
    return ds.TrainingSession(config, callbacks=callbacks).train(amend=amend)


def by_hand(model, optimizer, updates):
    x, y = Line().dataset("train").tensors
    for update in updates:
        rows = slice(update % 6 * 4, update % 6 * 4 + 4)
        optimizer.zero_grad()
        (model(x[rows]) - y[rows]).square().mean().backward()
        optimizer.step()


def assert_holds(run, model):
    loaded = ds.load(run, Line())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


NEWEST = {"validation": {"per_epoch": 0}}  # the last state is then the candidate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "kind", "keeps_state"),
    [
        ({"lr": 0.01, "weight_decay": 0.3, "betas": (0.5, 0.9)}, torch.optim.AdamW, True),
        ({"name": "adam", "lr": 0.05}, torch.optim.Adam, True),
        ({"lr": 0.05, "amsgrad": True}, torch.optim.AdamW, False),
        ({"name": "sgd", "lr": 0.01, "momentum": 0.9}, torch.optim.SGD, False),
        ({"name": "adagrad", "lr": 0.1}, torch.optim.Adagrad, False),
    ],
)
def test_an_amended_optimiser_goes_on_as_a_plain_loop_does(tmp_path, after, kind, keeps_state):
    go(tmp_path, 5, optimizer={"lr": 0.05}, **NEWEST)
    with pytest.raises(ds.InputError, match="pass --amend"):
        go(tmp_path, 9, optimizer=after, **NEWEST)
    go(tmp_path, 7, amend=True, optimizer=after, **NEWEST)
    go(tmp_path, 9, optimizer=after, **NEWEST)

    model = Line().model()
    by_hand(model, first := torch.optim.AdamW(model.parameters(), lr=0.05), range(5))
    second = kind(model.parameters(), **{k: v for k, v in after.items() if k != "name"})
    if keeps_state:
        second.state = first.state
    by_hand(model, second, range(5, 9))
    assert_holds(tmp_path, model)


def test_an_amended_argument_reaches_the_tasks_own_optimiser(tmp_path):
    go(tmp_path, 5, task={"decay": 0.0}, **NEWEST)
    go(tmp_path, 9, amend=True, task={"decay": 0.5}, **NEWEST)
    model = Line().model()
    by_hand(model, optimizer := Line(decay=0.0).optimizer(model), range(5))
    optimizer.param_groups[0]["weight_decay"] = 0.5
    by_hand(model, optimizer, range(5, 9))
    assert_holds(tmp_path, model)


def test_a_roll_back_to_before_an_amendment_keeps_the_amendment(tmp_path):
    def back(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 8:
            return ds.Anneal(1.0, roll_back=True)
        return None

    back.every = "1 updates"
    go(tmp_path, 6, optimizer={"lr": 0.01})
    amended = {"optimizer": {"lr": 0.01, "weight_decay": 2.0}, "callbacks": [back]}
    result = go(tmp_path, 10, amend=True, **amended)
    model = Line().model()
    by_hand(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.01), range(6))
    optimizer.param_groups[0]["weight_decay"] = 2.0
    by_hand(model, optimizer, range(6, 8))
    assert (len(result.rollbacks), result.candidate.update) == (1, 2)
    assert_holds(tmp_path, model)


def test_the_difference_is_shown_and_kept_once(tmp_path, capsys):
    go(tmp_path, 4)
    go(tmp_path, 6, amend=True, batch={"size": 2})
    go(tmp_path, 8, amend=True, batch={"size": 2})
    (event,) = [e for e in read_run(str(tmp_path)).history() if isinstance(e, Amended)]
    assert (event.spent.updates, event.changes) == (4, {"batch.size": [4, 2]})
    assert (
        "Amended the recipe at epoch 1, update 4:\n  batch.size: 4 -> 2" in capsys.readouterr().err
    )
    assert read_run(str(tmp_path)).result.spent.samples == 4 * 4 + 4 * 2
    assert "batch.size" in (tmp_path / "history.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "name", "factor"),
    [({"validation": {"metric": "mae"}}, "mae", 1), ({"task": {"weight": 1e-3}}, "loss", 1e-3)],
)
def test_the_candidate_is_judged_again_on_the_new_terms(tmp_path, changes, name, factor):
    first = go(tmp_path, 6, optimizer={"lr": 0.05})
    data = Line().dataset("validation").tensors
    expected = Line().measure(ds.load(tmp_path, Line()), data)[name].mean * factor
    result = go(tmp_path, 7, amend=True, optimizer={"lr": 30.0}, **changes)
    assert result.candidate.path == first.candidate.path
    assert (result.candidate.value, result.test[name]) == pytest.approx((expected, expected))


def test_a_kill_after_an_amendment_changes_nothing(tmp_path):
    def crash(kind, event):
        if isinstance(event, kind):
            raise KeyError

    go(tmp_path / "a", 8)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    changes = {"optimizer": {"name": "sgd", "lr": 0.02}, "validation": {"metric": "mae"}}
    for amend, kind in ((True, ds.Started), (False, ds.Committed), (False, ds.Validated)):
        with pytest.raises(KeyError):
            go(tmp_path / "b", 14, amend, callbacks=[partial(crash, kind)], **changes)
    unbroken = go(tmp_path / "a", 14, amend=True, **changes)
    assert essence(go(tmp_path / "b", 14, **changes)) == essence(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "error", "remedy"),
    [
        (
            {"task": {"bad": [17]}, "stop": {"max_skips": 0}},
            "max_skips .* mend the data",
            {"task": {"bad": []}},
        ),
        (
            {"task": {"bad": [17]}, "batch": {"size": {"0 updates": 4, "3 updates": 24}}},
            "every update ahead .* lower batch.size",
            {"batch": {"size": 4}},
        ),
    ],
)
def test_an_error_that_names_amend_is_mended_by_it(tmp_path, wrong, error, remedy):
    with pytest.raises(ds.RunError, match=f"{error}.*--amend"):
        go(tmp_path, 12, **wrong)
    kept = read_run(str(tmp_path)).result.spent.updates
    result = go(tmp_path, 12, amend=True, **wrong | remedy)
    (event,) = [e for e in read_run(str(tmp_path)).history() if isinstance(e, Amended)]
    assert (result.state, event.spent.updates) == ("finished", kept) and kept > 0


@pytest.mark.slow
@pytest.mark.parametrize("remedy", [{"lr": 0.01}, {"lr": 1e12, "clip_norm": 1e-14}])
def test_weights_that_diverged_are_left_behind_by_an_amendment(tmp_path, remedy):
    def sgd(amend=True, updates=30, **optimizer):
        changes = {"optimizer": {"name": "sgd", **optimizer}, "stop": {"max_rollbacks": 0}}
        return go(tmp_path, updates, amend, checkpoint={"every": None}, **changes)

    first = sgd(amend=False, updates=2, lr=0.01)
    with pytest.raises(
        ds.RunError, match=r"Lower optimizer.lr or set optimizer.clip_norm.*--amend"
    ):
        sgd(lr=1e12)
    assert sgd(**remedy).candidate.value < first.candidate.value


def test_validation_data_in_which_nothing_counts_is_named_and_can_be_mended(tmp_path):
    def start(labels, amend=False):
        for name, kinds in (("train", "ab"), ("validation", labels)):
            rows = "".join(f"{n},{kinds[n % 2]}\n" for n in range(12))
            (tmp_path / f"{name}.csv").write_text(f"x,kind\n{rows}")
        task = {name: str(tmp_path / f"{name}.csv") for name in ("train", "validation")}
        task |= {"name": "tabular", "target": "kind"}
        changes = {"validation": {"metric": "loss", "readings": 1}, "stop": {"max_epochs": 1}}
        config = settings(tmp_path / "run", task=task, **changes)
        return ds.TrainingSession(config).train(amend=amend)

    with pytest.raises(ds.InputError, match=r"nothing in the validation data counts.*--amend"):
        start("xy")
    assert start("ab", amend=True).candidate.value > 0


def test_data_that_was_mended_unseen_gets_another_chance(tmp_path):
    def start(task, amend):
        config = settings(tmp_path, **PLAIN, stop={"max_updates": 12, "max_skips": 1})
        return ds.TrainingSession(config, task).train(amend=amend)

    with pytest.raises(ds.RunError, match="mend the data"):
        start(Line(bad=[5, 17]), amend=False)
    assert [skip.spent_updates for skip in start(Line(), amend=True).skipped] == [2]


def test_rows_that_are_held_out_by_position_must_keep_it(tmp_path):
    def start(rows, amend=True, **changes):
        (tmp_path / "t.csv").write_text("x,kind\n" + "".join(f"{x},{'ab'[x % 2]}\n" for x in rows))
        task = {"name": "tabular", "train": str(tmp_path / "t.csv"), "target": "kind"}
        config = settings(tmp_path / "run", task=task, stop={"max_updates": 2 + amend}, **changes)
        return ds.TrainingSession(config).train(amend=amend)

    start(range(20), amend=False)
    with pytest.raises(ds.InputError, match="Mend rows in place"):
        start(range(1, 20))
    with pytest.raises(ds.InputError, match="seed: cannot be amended"):
        start(range(20), seed=2)
    assert start([40, *range(1, 20)]).spent.updates == 3


def test_another_batch_size_keeps_the_paired_test_and_the_end_of_the_warm_up(tmp_path):
    same = {"validation": {"confidence": 0.6}, "optimizer": {"schedule": {"warmup": "1 epoch"}}}
    go(tmp_path, 7, **same)
    result = go(tmp_path, 9, amend=True, batch={"size": 1}, **same)
    assert (result.state, result.learning_rate) == ("finished", 0.2)


def test_a_start_that_was_waiting_does_not_undo_an_amendment(tmp_path, monkeypatch):
    def meanwhile(task):
        monkeypatch.undo()
        go(tmp_path, 4, amend=True, optimizer={"name": "sgd"})

    go(tmp_path, 2)
    monkeypatch.setattr(Line, "prepare", meanwhile)
    config = settings(tmp_path, **PLAIN, stop={"max_updates": 6})
    with pytest.raises(ds.InputError, match="another command just used"):
        ds.TrainingSession(config, Line()).train()
    assert read_run(str(tmp_path)).result.state == "finished"


@pytest.mark.slow
def test_a_lost_candidate_does_not_lead_back_to_before_an_amendment(tmp_path):
    changes = {"checkpoint": {"keep": "all"}, "validation": {"min_improvement": 9}}
    go(tmp_path, 6, **changes)
    Path(go(tmp_path, 9, amend=True, optimizer={"lr": 0.01}, **changes).candidate.path).unlink()
    result = go(tmp_path, 10, optimizer={"lr": 0.01}, **changes)
    assert (result.state, result.spent.updates) == ("finished", 10)


@pytest.mark.slow
@pytest.mark.parametrize("first", [None, 0.0])
def test_a_tasks_optimiser_with_other_state_starts_anew(tmp_path, first, monkeypatch):
    go(tmp_path, 3, task={"decay": first}, optimizer={"name": "sgd", "momentum": 0.5}, **NEWEST)
    model = ds.load(tmp_path, Line())
    monkeypatch.setattr(torch.optim, "AdamW", partial(torch.optim.AdamW, amsgrad=True))
    go(tmp_path, 6, amend=True, task={"decay": 0.1}, **NEWEST)
    by_hand(model, Line(decay=0.1).optimizer(model), range(3, 6))
    assert_holds(tmp_path, model)


def test_a_run_of_format_1_can_be_amended(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "store/format-1", tmp_path / "run")
    config = settings(run, precision="float64", optimizer={"lr": 0.0}, stop={"max_updates": 48})
    config = config.updated({"validation": {"patience": None}})
    before = read_run(str(run)).result.weights_sha256
    assert ds.TrainingSession(config, Toy()).train(amend=True).weights_sha256 == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"task": {"outputs": 2}}, r"1\.weight: stored as \(1, 4\), now \(2, 4\)"),
        ({"precision": "float64"}, "stored as torch.float32, now torch.float64"),
    ],
)
def test_another_model_is_refused_and_init_from_takes_what_fits(tmp_path, changes, shown):
    go(tmp_path / "old", 4)
    before = contents(tmp_path)
    with pytest.raises(ds.InputError, match=f"(?s){shown}.*strict: false"):
        go(tmp_path / "old", 8, amend=True, **changes)
    assert contents(tmp_path) == before
    origin = {"run": tmp_path / "old", "strict": False}
    assert go(tmp_path / "new", 2, init_from=origin, **changes).state == "finished"


def test_a_new_head_keeps_its_own_weights_and_is_listed(tmp_path, capsys):
    go(tmp_path / "old", 4)
    changes = {"task": {"outputs": 2}, "optimizer": {"lr": 0}}
    with pytest.raises(ds.InputError, match=r"(?s)init_from: .*1\.bias.*strict: false"):
        go(tmp_path / "new", 1, init_from=tmp_path / "old", **changes)
    go(tmp_path / "new", 1, init_from={"run": tmp_path / "old", "strict": False}, **changes)
    expected = Line(outputs=2).model()
    expected[0] = copy.deepcopy(ds.load(tmp_path / "old", Line())[0])
    loaded = ds.load(tmp_path / "new", Line(outputs=2))
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert "but these:\n  1.weight: stored as (1, 4), now (2, 4)" in capsys.readouterr().err


def test_init_from_takes_the_newest_state_of_a_run_with_no_candidate(tmp_path):
    with pytest.raises(ds.RunError, match="max_skips"):
        go(tmp_path / "old", 12, task={"bad": [17]}, stop={"max_skips": 0})
    go(tmp_path / "new", 1, init_from=tmp_path / "old", optimizer={"lr": 0})
    model = Line().model()
    by_hand(model, torch.optim.AdamW(model.parameters(), lr=0.2), range(4))
    assert_holds(tmp_path / "new", model)


def test_a_table_with_other_classes_gets_a_new_head(tmp_path, capsys):
    def table(name, kinds, shift, **changes):
        rows = "".join(f"{n + shift},{kinds[n % len(kinds)]}\n" for n in range(30))
        (tmp_path / f"{name}.csv").write_text(f"x,kind\n{rows}")
        task = {"name": "tabular", "train": str(tmp_path / f"{name}.csv"), "target": "kind"}
        config = settings(tmp_path / name, task=task, stop={"max_updates": 2}, **changes)
        ds.TrainingSession(config).train()
        return open_candidate(str(tmp_path / name)).task.schema

    old = table("old", "ab", 0)
    new = table("new", "cde", 5, init_from={"run": tmp_path / "old", "strict": False})
    assert (new.inputs, new.targets[0].labels) == (old.inputs, ["c", "d", "e"])
    assert "fitted again" in capsys.readouterr().err


def test_amend_refuses_what_it_cannot_do(tmp_path):
    go(tmp_path / "a", 2)
    go(tmp_path / "b", 2)
    with pytest.raises(ds.InputError, match="cannot take other weights"):
        go(tmp_path / "b", 4, amend=True, init_from=tmp_path / "a")
    with pytest.raises(ds.InputError, match="would set aside"):
        go(tmp_path / "b", 4, amend=True, checkpoint={"restore": False})


class OneEpoch(Line):
    def defaults(self):
        return {"stop": {"max_epochs": 1}}


@pytest.mark.slow
def test_a_default_budget_that_comes_first_is_pointed_out(tmp_path, capsys):
    def spent(**stop):
        config = ds.Config(run_dir=tmp_path, stop=stop, **PLAIN).updated(
            {"tracking": {"enabled": False}}
        )
        return ds.TrainingSession(config, OneEpoch()).train().spent.updates, capsys.readouterr().err

    assert "warning" not in spent(max_updates=3)[1]
    updates, said = spent(max_updates=20)
    assert updates == 6
    assert "ends this run after 6 updates, before your stop.max_updates" in said
    assert "Set stop.max_epochs: null" in said
    updates, said = spent(max_updates=20, max_epochs=None)
    assert updates == 20 and "warning" not in said


@pytest.mark.slow
def test_a_rate_of_zero_is_pointed_out(tmp_path, capsys):
    cosine = {"type": "cosine"}
    first = go(tmp_path, 6, optimizer={"schedule": cosine})
    assert "warning" not in capsys.readouterr().err
    assert go(tmp_path, 8, optimizer={"schedule": cosine}).weights_sha256 == first.weights_sha256
    assert "rate of zero from here. Raise optimizer.schedule.over" in capsys.readouterr().err
    longer = {"schedule": cosine | {"over": "12 updates"}}
    assert go(tmp_path, 12, amend=True, optimizer=longer).weights_sha256 != first.weights_sha256
    assert "warning" not in capsys.readouterr().err
