"""A user's task gets the commands of the built-in ones by having the same methods."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch

import distsess as ds
from distsess.candidate import open_candidate
from distsess.cli.candidate import sample
from distsess.export.formats import export_run
from tests.export.exported import export_alone, train
from tests.export.test_mlflow_model import Regression, load

NAME = "tests.export.test_protocols:Lengths"


class Lengths(ds.Task):
    serving_types: ClassVar = {"word": "string"}
    serving_packages = ("numpy",)

    def __init__(self, scale=1.0):
        self.scale = scale

    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return self.serving_dataset({"word": ["a", "bb", "ccc"]})

    def measure(self, model, batch):
        return {"loss": ds.Sum(model(batch).square().sum(), len(batch))}

    def serving_example(self):
        return {"word": ["a"]}

    def serving_dataset(self, columns):
        return torch.tensor([[self.scale * len(word)] for word in columns["word"]])

    def read_for_prediction(self, path):
        return self.serving_dataset({"word": Path(path).read_text().split()})

    def continue_text(self, model, prefix, temperature, max_length):
        return f"{prefix} {temperature} {max_length}"

    def export_huggingface(self, model, folder):
        (folder / "bias").write_text(str(model.bias.item()))


def test_every_command_takes_it(work, out, tmp_path, capsys):
    run = train(work, {"name": NAME, "scale": 3.0})
    model = ds.load(run, NAME).requires_grad_(False)
    expected = model(torch.tensor([[12.0], [3.0]]))

    sample(run, "go", count=2, max_length=5, task=NAME)
    assert capsys.readouterr().out == "go 1.0 5\n" * 2
    (work / "words").write_text("four a")
    (predicted,) = open_candidate(run, NAME).predict(str(work / "words"))
    assert predicted["output"].equal(expected)
    export_run(run, tmp_path / "hf", "huggingface", NAME)
    assert float((tmp_path / "hf/bias").read_text()) == model.bias.item()

    served = load(export_alone(work, out, "mlflow", NAME))
    assert str(served.metadata.get_input_schema()) == "['word': string (required)]"
    found = served.predict(pd.DataFrame({"word": ["four", "a"]}))
    assert found["output"].tolist() == expected.tolist()
    assert f"numpy=={np.__version__}" in (out / "requirements.txt").read_text().split()


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("serving_types", {"word": "text"}, "signature: .*'text'"),
        ("serving_packages", ["no such"], "serving_packages: .*'no such'"),
        ("serving_dataset", lambda self, columns: torch.ones(2, 1), "2 samples of 1 rows"),
        ("predict", lambda self, model, batch: model(batch).sum(), "one entry for each"),
    ],
)
def test_a_mistake_in_serving_is_found_at_export(work, out, monkeypatch, name, value, problem):
    run = train(work, {"name": NAME})
    monkeypatch.setattr(Lengths, name, value)
    with pytest.raises(ds.InputError, match=problem):
        export_run(run, out, "mlflow", NAME)
    assert not out.exists()


def test_arguments_that_no_configuration_holds_are_not_lost(work, out):
    with pytest.raises(ds.InputError, match="name it and them in the configuration"):
        export_run(train(work, Lengths(3.0)), out, "mlflow", Lengths(3.0))


def test_a_missing_method_is_named(work):
    with pytest.raises(ds.InputError, match="Regression, which has no continue_text"):
        sample(train(work, Regression()), task=Regression())
