"""The task in a session."""

import runpy

import numpy as np
import pytest

import distsess as ds
from distsess.candidate import open_candidate
from distsess.cli.candidate import evaluate
from distsess.launch.processes import Processes
from distsess.planning.prepare import prepare
from distsess.session import run
from distsess.tracking.console import Console
from tests.support.outside import ROOT, shared
from tests.support.tables import saved

SHORT = {"tracking": {"enabled": False}, "stop": {"max_updates": 150}}


def trained(run_dir, task, **settings):
    config = ds.Config(run_dir=run_dir, task={"name": "tabular", **task}, **SHORT | settings)
    if config.cluster.most == 1:
        return ds.TrainingSession(config).train()
    with Console() as console:  # on plain processes, without the time that Ray takes to start
        return run(prepare(config, None, (), fresh=False), Processes(), console)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "good"),
    [("table", lambda accuracy: accuracy > 0.9), ("table-regression", lambda mae: mae < 1.5)],
)
def test_the_example_configs_learn(tmp_path, monkeypatch, name, good):
    monkeypatch.chdir(ROOT)
    config = ds.Config.from_yaml(f"configs/{name}.yaml", [f"run_dir={tmp_path}/run"])
    assert good(ds.TrainingSession(config.updated(SHORT)).train().candidate.value)


def test_a_file_of_unknown_classes_has_no_loss(tmp_path, capsys):
    rows = "x,kind\n" + "".join(f"{i},{'high' if i > 20 else 'low'}\n" for i in range(40))
    test = saved(tmp_path / "test.csv", rows.replace("h\n", "h.\n").replace("w\n", "w.\n"))
    task = {"train": saved(tmp_path / "t.csv", rows), "validation": test, "test": test}
    for _ in range(2):  # the second time reads the stored result
        result = trained(tmp_path / "run", task | {"target": "kind"}, stop={"max_updates": 3})
        assert np.isnan(result.test["loss"]) and result.test["accuracy"] == 0
    evaluate(str(tmp_path / "run"), test)
    assert "loss nan (over 0)\naccuracy 0 (over 40)" in capsys.readouterr().out


@pytest.mark.slow
def test_the_convolution_example_is_short_and_learns(tmp_path):
    path = ROOT / "examples/convolution.py"
    assert len(path.read_text().splitlines()) < 40
    config = ds.Config(
        run_dir=tmp_path / "run", stop={"max_epochs": 1}, tracking={"enabled": False}
    )
    task = runpy.run_path(str(path))["Classifier"]()
    assert ds.TrainingSession(config, task=task).train().test["accuracy"] > 0.95


def sequences(path, count, seed):
    """The class is that of the first word, flipped by a stream with one step."""
    draws, lines = np.random.default_rng(seed), []
    for i in range(count):
        first, *others = draws.integers(0, 4, draws.integers(1, 4))
        flip = draws.integers(2)
        lines.append(f"{i} |word {first}:1 |flip {flip} |class {(first + flip) % 2}:1")
        lines += [f"{i} |word {word}:1" for word in others]
    return saved(path, "\n".join(lines))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float64", "bf16"])
def test_an_lstm_reads_sparse_sequences_beside_other_inputs(tmp_path, precision):
    task = {"train": sequences(tmp_path / "t.ctf", 400, 0), "target": "class"}
    result = trained(tmp_path / "run", task, precision=precision, stop={"max_updates": 100})
    assert result.candidate.value > 0.9


@pytest.mark.slow
def test_iris_needs_only_its_files_and_target(tmp_path):
    files = {
        split: shared(f"data/tables/iris.{split[:5]}.ctf") for split in ("train", "validation")
    }
    trained(tmp_path / "run", {**files, "target": "species"})
    assert open_candidate(str(tmp_path / "run")).evaluate(None).metrics["accuracy"] >= 0.85


@pytest.mark.slow
def test_two_workers_with_loaders_and_a_resume_give_the_bits_of_one(tmp_path):
    task = {"train": sequences(tmp_path / "t.ctf", 101, 0), "target": ["class", "flip"]}
    task["types"] = {"flip": "number"}
    settings = {"reproducible": True, "stop": {"max_epochs": 2}, "validation": {"per_epoch": 1}}
    one = trained(tmp_path / "one", task, cluster={"threads": 1}, **settings)
    trained(
        tmp_path / "two", task, cluster={"threads": 1}, **settings | {"stop": {"max_epochs": 1}}
    )
    spread = {"cluster": {"workers": 2, "threads": 1}, "batch": {"loader_workers": 1}}
    two = trained(tmp_path / "two", task, **spread, **settings)
    assert (two.weights_sha256, two.validations) == (one.weights_sha256, one.validations)
