import csv
import io

import pytest
import torch
from typer.testing import CliRunner

import distsess as ds
from distsess.cli.app import app
from distsess.errors import InputError
from tests.support.tables import saved

QUIET = {"tracking": {"enabled": False}, "stop": {"max_updates": 30}}
OWN_TASK = """
import os, torch, distsess as ds

class Double(ds.Task):
    def model(self):
        print("building")
        return torch.nn.Linear(1, 2)

    def dataset(self, split):
        return torch.ones(4, 1) if split == "train" else None

    def measure(self, model, batch):
        return {"loss": ds.metrics.mse(model(batch), batch.expand(-1, 2))}

    def predict(self, model, batch):
        print("from Python")
        os.write(1, b"from a native library")
        return model(batch)

    def read(self, path):
        return torch.tensor([[float(line)] for line in open(path)])
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    rows = "".join(f"{x},{'=high' if x > 0 else 'low'}\n" for x in range(-50, 51) if abs(x) > 9)
    task = {"name": "tabular", "train": saved(folder / "t.csv", "x,y\n" + rows), "target": "y"}
    ds.TrainingSession(ds.Config(run_dir=folder / "run", task=task, **QUIET)).train()
    (folder / "t.csv").unlink()
    return folder / "run"


def predict(*arguments):
    arguments = ["predict", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_a_file_with_no_target_is_predicted_in_order(run, tmp_path):
    xs = [40 if i % 3 else -40 for i in range(100)]
    data = saved(tmp_path / "new.csv", "X\n" + "\n".join(map(str, xs)))
    rows = list(csv.DictReader(io.StringIO(predict(run, "--data", data))))
    assert [row["y"] for row in rows] == ["'=high" if x > 0 else "low" for x in xs]
    assert float(rows[0]["y_score_low"]) + float(rows[0]["y_score_=high"]) == pytest.approx(1)


def test_select_and_cntks_formats(run, tmp_path):
    data = saved(tmp_path / "new.csv", "x,y\n-40,\n40,low\n")
    assert predict(run, "--data", data, "--select", "y") == "y\nlow\n'=high\n"
    layout = "--layout", r"sequence_prologue=%d\s"
    assert predict(run, "--data", data, "--format", "category", *layout) == "0 low\n1 =high\n"


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("x\n1\nbad\n", [], "line 3: x: expected a plain number"),
        ("x\n1\n", ["--select", "z"], "no output 'z'; choose from y, y_score"),
        ("x\n1\n", ["--format", "real", "--select", "y"], "one numeric output"),
        ("x\n1\n", ["--format", "real", "--layout", "precission=.1"], "did you mean 'precision'"),
        ("x\n1\n", ["--layout", "precision=.1"], "needs --format"),
    ],
)
def test_a_failure_leaves_the_old_output(run, tmp_path, rows, flags, message):
    data, output = saved(tmp_path / "new.csv", rows), saved(tmp_path / "out.csv", "old")
    with pytest.raises(InputError, match=message):
        predict(run, "--data", data, "--output", output, *flags)
    assert (tmp_path / "out.csv").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", "out.csv"]


def test_an_output_that_cannot_or_must_not_be_written_is_refused(run, tmp_path):
    data = saved(tmp_path / "new.csv", "x\n1\n")
    for output in (data, tmp_path, tmp_path / "no/folder.csv"):
        with pytest.raises(InputError, match="--output"):
            predict(run, "--data", data, "--output", output)


def test_a_users_own_task_which_prints(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    saved(tmp_path / "doubling.py", OWN_TASK)
    ds.TrainingSession(ds.Config(run_dir="run", task="doubling:Double", **QUIET)).train()
    data = saved(tmp_path / "new.txt", "3\n-1\n")
    assert predict("run", "--data", data, "--task", "doubling:Double", "--output", "out.csv") == ""
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    expected = ds.load("run", task="doubling:Double")(torch.tensor([[3.0], [-1]]))
    printed = predict("run", "--data", data, "--task", "doubling:Double")
    assert printed == (tmp_path / "out.csv").read_text()
    assert "native" not in capfd.readouterr().out
    assert header == ["output_0", "output_1"]
    torch.testing.assert_close(torch.tensor([list(map(float, row)) for row in rows]), expected)
    exported = CliRunner().invoke(app, ["export", "run", "weights", "--task", "doubling:Double"])
    assert exported.stdout == "weights\n" and "building" in exported.stderr
