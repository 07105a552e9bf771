"""What a command's message says to do is done, and the command then works."""

from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

import distsess as ds
from distsess.cli.app import app
from distsess.export.formats import export_run
from tests.support.tables import saved
from tests.support.toy import settings

ONE_UPDATE = {"stop": {"max_updates": 1}, "batch": {"size": 1}, "validation": {"batch_size": 1}}


class Bare(ds.Task):
    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return torch.ones(2, 1) if split == "train" else None

    def measure(self, model, batch):
        return {"loss": ds.metrics.mse(model(batch), batch)}


class Reads(Bare):
    def read(self, path):
        return torch.tensor([[1.0], [2.0]])


class Total(Reads):
    def predict(self, model, batch):
        return model(batch).sum()


class Widening(Reads):
    def predict(self, model, batch):
        return torch.zeros(len(batch), int(batch.max()) + 1)


class Listing(Widening):
    def predict(self, model, batch):
        return super().predict(model, batch).tolist()


class Pair(Reads):
    def predict(self, model, batch):
        return {"first": model(batch), "second": -model(batch)}


def network(inputs, targets):
    return torch.nn.Linear(sum(inputs.values()), sum(targets.values()))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    table = {"name": "tabular", "train": saved(folder / "t.csv", "x,y\n1,a\n2,b\n"), "target": "y"}
    table |= {"holdout": 0, "factory": f"{__name__}:network"}
    for name, task in {"own": f"{__name__}:Bare", "table": table}.items():
        ds.TrainingSession(settings(folder / name, task=task, **ONE_UPDATE)).train()
    job = {"run_dir": "/runs/a", "task": table | {"train": "/data/t.csv"}}
    saved(folder / "job.yaml", yaml.safe_dump(job))
    return folder


@pytest.fixture
def distsess(runs, monkeypatch):
    monkeypatch.chdir(runs)

    def invoke(line):
        arguments = line.replace("--task :", f"--task {__name__}:").split()
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output

    return invoke


PREDICT = "predict own --data t.csv --task "
EXPORT = "export own --task :Bare "
MANIFEST = "manifest job.yaml --image i "


@pytest.mark.parametrize(
    ("given", "message", "remedy", "printed"),
    [
        ("evaluate table --data t.csv", "pass --task tabular", "+ --task tabular", "samples 2"),
        ("evaluate own --task :Reads", "pass --data FILE", "+ --data t.csv", "samples 2"),
        (PREDICT + ":Bare", r"needs a read\(path\)", PREDICT + ":Reads", "output"),
        (PREDICT + ":Total", "Give the task a predict", PREDICT + ":Pair", "first,second"),
        (PREDICT + ":Widening", "return a list", PREDICT + ":Listing", "0.0 0.0\n0.0 0.0 0.0"),
        (PREDICT + ":Pair --format real", "--select one of first", "+ --select first", "."),
        (PREDICT + ":Pair --select frist", "mean 'first'", PREDICT + ":Pair --select first", "."),
        (PREDICT + ":Reads --layout prologue=Hi", "needs --format real", "+ --format real", "Hi"),
        (PREDICT + ":Reads --output own", "leave it out", PREDICT + ":Reads", "output"),
        (EXPORT + "s3://bucket/out", "to a local folder", EXPORT + "local", "local"),
        (EXPORT + "table", "not an empty folder; name a new one", EXPORT + "new", "new"),
        (MANIFEST + "run_dir=a", "Give an s3:// URI", MANIFEST + "run_dir=s3://b/a", "RayJob"),
        (MANIFEST + "run_dir=a", "or an absolute path", MANIFEST + "run_dir=/runs/a", "RayJob"),
        (
            MANIFEST + "tracking.uri=sqlite:///mlflow.db",
            "Give an MLflow server's URL",
            MANIFEST + "tracking.uri=http://127.0.0.1:5000",
            "RayJob",
        ),
    ],
)
def test_a_refusal(distsess, given, message, remedy, printed):
    """A `+` stands for the command as it was given."""
    with pytest.raises(ds.InputError, match=message):
        distsess(given)
    assert printed in distsess(remedy.replace("+", given))


@pytest.mark.parametrize(
    ("note", "remedy"),
    [
        ("name another with --volume", "--volume mine:/runs"),
        ("for MLflow, set tracking.uri", "tracking.uri=http://127.0.0.1:5000"),
        ("task.train is on no --volume", "--volume data:/data"),
    ],
)
def test_a_note_on_a_manifest(distsess, note, remedy):
    assert note in distsess(MANIFEST)
    assert note not in distsess(MANIFEST + remedy)


def test_an_export_to_the_current_folder(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ds.InputError, match="current folder; name a new one"):
        export_run(str(runs / "own"), Path(), "safetensors", Bare())
    export_run(str(runs / "own"), Path("new"), "safetensors", Bare())
    assert load_file("new/model.safetensors").keys() == {"weight", "bias"}


def test_a_model_that_cannot_be_traced(runs, tmp_path):
    with pytest.raises(ds.InputError, match="export --format safetensors"):
        export_run(str(runs / "own"), tmp_path / "out", "mlflow", Listing())
    export_run(str(runs / "own"), tmp_path / "out", "safetensors", Listing())
    assert load_file(tmp_path / "out/model.safetensors").keys() == {"weight", "bias"}
