"""`task.ensemble`, against its members taken apart and computed one by one."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import distsess as ds
from distsess.export.formats import export_run
from distsess.tasks.registry import describe_built_in
from distsess.tasks.tabular import Tabular
from tests.support.tables import saved
from tests.tasks.tabular.test_task import prepared, whole
from tests.tasks.tabular.test_training import sequences, trained

SQUARES = np.arange(33.0) ** 2
ROWS = "size,flag,kind\n" + "".join(
    f"{size},{i % 2},{'abc'[i % 3]}\n" for i, size in enumerate([*SQUARES, *[""] * 9])
)
BRIEF = {"stop": {"max_updates": 4}}


def test_ramps_join_the_quantiles_of_the_numbers_that_are_present(tmp_path):
    task = prepared(tmp_path, ROWS, target="kind", ensemble=2)
    found = task.model().ramps["0"](whole(task.dataset("train")).inputs[0])
    edges, sizes = SQUARES[::2], [*SQUARES, *[SQUARES.mean()] * 9]
    expected = np.stack([np.interp(sizes, edges[i : i + 2], [0, 1]) for i in range(16)], 1)
    np.testing.assert_allclose(found, expected - expected[:33].mean(0), atol=1e-5)


def test_members_are_trained_each_by_itself_and_judged_together(tmp_path):
    task = prepared(tmp_path, ROWS, target="kind", ensemble=3, layers=[5])
    model, batch = task.model(), whole(task.dataset("train"))
    (x,), classes, (shared, _, last) = batch.inputs, batch.targets[0][:, 0], model.head
    outputs = []
    for member, own in enumerate(zip(last.weight.chunk(3), last.bias.chunk(3), strict=True)):
        ramps = model.ramps["0"](x) * (model.ramp_scales[0] if member == 0 else 0)
        hidden = shared(torch.cat([x * model.scales["0"][member], ramps], 1)).relu()
        outputs.append(functional.linear(hidden, *own))
    apart = sum(functional.cross_entropy(each, classes) for each in outputs) / 3
    together = functional.cross_entropy(sum(outputs) / 3, classes)
    for mode, expected in ((True, apart), (False, together)):
        loss = task.measure(model.train(mode), batch)["loss"]
        torch.testing.assert_close(loss.total / loss.count, expected)


def test_numbers_beside_a_sparse_stream_get_the_same_ramps(tmp_path):
    text = "".join(f"|words {i % 5}:1 |size {size} |y {i / 7}\n" for i, size in enumerate(SQUARES))
    found = []
    for inputs in (["words", "size"], ["size"]):
        task = prepared(tmp_path, text, ".ctf", target="y", inputs=inputs, ensemble=2)
        model, batch = task.model(), whole(task.dataset("train"))
        task.measure(model, batch)["loss"].total.backward()
        assert all(parameter.grad.any() for parameter in model.parameters())
        found.append(model.ramps["0"](batch.inputs[0]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ensemble": 1}, "ensemble"),
        ({"ensemble": 2, "factory": "a:b"}, "ensemble or factory"),
        ({"ensemble": 2, "layers": []}, "hidden layer"),
    ],
)
def test_what_cannot_be_an_ensemble_is_refused(tmp_path, arguments, message):
    with pytest.raises(ds.InputError, match=message):
        prepared(tmp_path, ROWS, target="kind", **arguments).model()


def test_without_it_a_run_records_what_it_did_before(tmp_path):
    assert "ensemble" not in describe_built_in(task := prepared(tmp_path, ROWS, target="kind"))
    assert task.assets.keys() == {"schema"}


def test_new_outputs_keep_the_ramps_that_the_weights_were_trained_on(tmp_path):
    old = prepared(tmp_path, ROWS, target="kind", ensemble=2).assets
    other = saved(tmp_path / "other.csv", "size,flag,y\n1,0,u\n2,1,v\n3,0,u\n4,1,v\n")
    for inputs, is_kept in ((["size", "flag"], True), (["flag", "size"], False)):
        task = Tabular(train=other, target="y", inputs=inputs, holdout=0, ensemble=2)
        task.assets.update(old)
        task.prepare()
        task._fit_new_outputs()
        assert (task.assets["ramps"] == old["ramps"]) == is_kept
        assert set(task.assets["ramps"]["features"]["places"]) == {inputs.index("size")}


@pytest.mark.slow
def test_an_export_predicts_missing_values_without_the_training_file(tmp_path):
    import mlflow

    task = {"train": saved(tmp_path / "t.csv", ROWS), "target": "kind", "ensemble": 4}
    trained(tmp_path / "run", task, **BRIEF)
    (tmp_path / "t.csv").unlink()
    export_run(str(tmp_path / "run"), tmp_path / "out", "mlflow")
    frame = pd.DataFrame({"size": [np.nan, 1e6], "flag": [0.0, 1.0]})
    scores = mlflow.pyfunc.load_model(str(tmp_path / "out")).predict(frame)["kind_score"]
    expected = ds.load(tmp_path / "run")(torch.tensor([[0.0, 1.0, 0.0]])).softmax(1)[0]
    assert list(scores[0].values()) == pytest.approx(expected.tolist(), abs=1e-6)
    assert sum(scores[1].values()) == pytest.approx(1)


@pytest.mark.slow
def test_two_workers_and_a_resume_give_the_bits_of_one(tmp_path):
    path = tmp_path / "t.ctf"
    sequences(path, 60, 0)
    lines = path.read_text().splitlines()
    path.write_text("\n".join(s.replace("|flip", f"|n {i} |flip") for i, s in enumerate(lines)))
    task = {"train": str(path), "target": ["class", "flip"], "ensemble": 3}
    settings = {"reproducible": True, "validation": {"per_epoch": 1}}

    def go(name, epochs, workers):
        cluster = {"workers": workers, "threads": 1}
        return trained(
            tmp_path / name, task, stop={"max_epochs": epochs}, cluster=cluster, **settings
        )

    one, _, two = go("one", 2, 1), go("two", 1, 1), go("two", 2, 2)
    assert (two.weights_sha256, two.validations) == (one.weights_sha256, one.validations)
