"""Each model is loaded by MLflow itself, and compared with what the run predicts from a file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import distsess as ds
from distsess.candidate import open_candidate
from distsess.export.formats import export_run
from distsess.tasks.tabular import Tabular
from tests.export.exported import export_alone, train
from tests.support.tables import saved
from tests.support.text import sentences, write
from tests.tasks.causal_lm.test_texts import LINES, save_model


def load(path):
    import mlflow

    return mlflow.pyfunc.load_model(path)


def served(model, request):
    """The answer to a JSON request, through the code of `mlflow models serve`."""
    from mlflow.pyfunc.scoring_server import invocations

    schema = model.metadata.get_input_schema()
    answer = invocations(json.dumps(request), "application/json", model, schema)
    return json.loads(answer.response)["predictions"]


def predicted(run, data, name, task=None):
    batches = open_candidate(run, task).predict(data)
    return [row for batch in batches for row in np.asarray(batch[name]).tolist()]


@pytest.mark.parametrize("name", ["language_model", "causal_lm"])
def test_a_language_model_scores_texts(work, out, name):
    model = save_model(work / "base") if name == "causal_lm" else {"embedding": 8, "hidden": 8}
    run = train(work, {"name": name, "train": write(work / "a.txt", LINES), "model": model})
    texts = [*sentences(3, seed=2), "", "never seen"]
    expected = predicted(run, write(work / "new.txt", texts), "log_probability")
    model = load(export_alone(work, out, "mlflow"))
    cache = set(Path(os.environ["DISTSESS_CACHE"]).rglob("*"))

    found = model.predict(pd.DataFrame({"text": [text.replace(" ", "\n") for text in texts]}))
    assert found["log_probability"].tolist() == pytest.approx(expected)
    assert model.metadata.get_output_schema().input_names() == list(found)
    (answer,) = served(model, {"dataframe_records": [{"text": texts[0]}]})
    assert answer["log_probability"] == pytest.approx(expected[0])
    assert set(Path(os.environ["DISTSESS_CACHE"]).rglob("*")) == cache


def test_a_table_model_takes_raw_columns_as_pandas_reads_them(work, out):
    rows = [
        f"{n},{n / 3 if n % 7 else ''},{['a', 'b', ''][n % 3]},{n % 4},{n % 5 > 2},{'yn'[n % 2]}"
        for n in range(60)
    ]
    data = write(work / "a.csv", ["whole,gappy,word,deck,flag,label", *rows])
    task = Tabular(train=data, target="label", types={"deck": "category"}, layers=[8])
    expected = predicted(train(work, task), data, "label_score", task)
    frame = pd.read_csv(data).drop(columns="label").set_axis(range(100, 160))
    model = load(export_alone(work, out, "mlflow", task))

    found = model.predict(frame)
    assert model.metadata.get_input_schema().input_names() == list(frame)
    assert found.index.equals(frame.index)
    assert found["label_score"].tolist() == expected
    answers = served(model, {"dataframe_records": json.loads(frame[:3].to_json(orient="records"))})
    assert [each["label_score"] for each in answers] == [pytest.approx(e) for e in expected[:3]]
    with pytest.raises(ds.InputError, match=r"row 2: whole: .*'many'"):
        model.predict(frame[:2].assign(whole=[1, "many"]))


def test_vectors_sparse_rows_and_sequences(work, out):
    lines = [f"{n} |v {n} 1 |s {n}:2 |q {n} |y {n / 7}\n{n} |q 0.5" for n in range(20)]
    data = write(work / "a.ctf", lines)
    run = train(work, {"name": "tabular", "train": data, "target": "y"})
    expected = predicted(run, data, "y")
    records = [{"v": [n, 1], "s": {n: 2}, "q": [n, 0.5]} for n in range(20)]
    answers = served(load(export_alone(work, out, "mlflow")), {"dataframe_records": records})
    assert [each["y"] for each in answers] == pytest.approx(expected)


def test_dssm_compares_a_query_with_a_document(work, out):
    data = saved(work / "a.ctf", "".join(f"|query {n}:1 |document {n}:1 9:2\n" for n in range(9)))
    run = train(work, {"name": "dssm", "train": data, "layers": [4]})
    expected = predicted(run, data, "similarity")
    frame = pd.DataFrame([{"query": {n: 1}, "document": {n: 1, 9: 2}} for n in range(9)])
    found = load(export_alone(work, out, "mlflow")).predict(frame)
    assert found["similarity"].tolist() == pytest.approx(expected, abs=1e-6)


class Regression(ds.Task):
    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout())

    def dataset(self, split):
        return torch.utils.data.TensorDataset(torch.randn(20, 4), torch.randn(20, 2))

    def measure(self, model, batch):
        return {"loss": ds.Sum(((model(batch[0]) - batch[1]) ** 2).sum(), len(batch[1]))}


class Bag(ds.Task):
    def model(self):
        return torch.nn.Embedding(9, 2)

    def dataset(self, split):
        return [torch.arange(1 + n % 9) for n in range(20)] if split == "train" else None

    def collate(self, samples):
        ids = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
        return {"ids": ids, "mask": ids > 0, "labels": torch.ones(len(ids)), "source": "a.txt"}

    def measure(self, model, batch):
        return {"loss": ds.Sum(self.predict(model, batch)["sum"].square().sum(), len(batch["ids"]))}

    def predict(self, model, batch):
        total = (model(batch["ids"]) * batch["mask"][..., None]).sum(1)
        return {"sum": total, "larger": total.argmax(1)}


def test_a_users_model_takes_its_input_without_the_target(work, out):
    x = torch.randn(7, 4, dtype=torch.float64)
    expected = ds.load(train(work, Regression(), precision="float64"), Regression())(x).detach()
    model = load(export_alone(work, out, "mlflow", Regression()))
    assert str(model.metadata.get_input_schema()) == "['input_0': Tensor('float64', (-1, 4))]"
    np.testing.assert_array_equal(model.predict(x.numpy()), expected)
    np.testing.assert_allclose(served(model, {"inputs": {"input_0": x[:1].tolist()}}), expected[:1])
    assert "distsess" not in (out / "requirements.txt").read_text()


def test_a_users_predict_takes_named_tensors_of_any_length(work, out):
    batch = Bag().collate([torch.arange(30) % 9, torch.tensor([3])])
    expected = Bag().predict(ds.load(train(work, Bag()), Bag()).requires_grad_(False), batch)
    model = load(export_alone(work, out, "mlflow", Bag()))
    assert model.metadata.get_input_schema().input_names() == ["ids", "mask"]
    found = model.predict({name: batch[name].numpy() for name in ("mask", "ids")})
    np.testing.assert_equal(found, {name: value.numpy() for name, value in expected.items()})


@dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Pairs(Regression):
    def collate(self, samples):
        return Pair(*torch.utils.data.default_collate(samples))

    def measure(self, model, batch):
        return super().measure(model, (batch.x, batch.y))

    def predict(self, model, batch):
        return model(batch.x)


def test_a_dataclass_gives_the_inputs_the_names_of_its_fields(work, out):
    x = torch.randn(7, 4)
    expected = ds.load(train(work, Pairs()), Pairs())(x).detach()
    model = load(export_alone(work, out, "mlflow", Pairs()))
    assert model.metadata.get_input_schema().input_names() == ["x"]
    np.testing.assert_array_equal(model.predict({"x": x.numpy()}), expected)


@pytest.mark.parametrize(
    "predict",
    [
        lambda model, batch: ["a"] * len(batch[0]),
        lambda model, batch: batch[0] if batch[0].sum() > 0 else -batch[0],
    ],
)
def test_what_cannot_be_traced_is_refused(work, out, predict, capsys):
    run, task = train(work, Regression()), Regression()
    task.predict = predict
    with pytest.raises(ds.InputError, match=r"Regression\.predict cannot be traced"):
        export_run(run, out, "mlflow", task)
    assert not out.exists()
    assert "def forward" not in capsys.readouterr().err
