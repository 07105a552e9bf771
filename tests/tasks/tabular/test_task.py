"""The task on its own, without a session."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from distsess.errors import InputError
from distsess.formats import cntk_text, csv_reader, survey
from distsess.tasks.tabular import Tabular, schema
from tests.support import tables
from tests.support.tables import cntk_binary, saved

ROWS = "Size,Town,Kind,Price\n1,b,x,10.5\n3,a,y,20.5\n,,x,30.5\n5,b,y,40.5\n"


def prepared(tmp_path, text=ROWS, suffix=".csv", **arguments):
    task = Tabular(train=saved(tmp_path / f"train{suffix}", text), holdout=0, **arguments)
    task.prepare()
    return task


def whole(dataset):
    return dataset.__getitems__(range(len(dataset)))


def measured(task, dataset=None):
    model, batch = task.model().eval(), whole(dataset or task.dataset("train"))
    with torch.no_grad():
        return task.summarize(task.measure(model, batch)), task.predict(model, batch)


@pytest.mark.parametrize("chunk", [4, 1000])
def test_numbers_are_standardised_and_categories_one_hot(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(csv_reader, "CHUNK_VALUES", chunk)
    task = prepared(tmp_path, target="kind", ignore="PRICE")
    z = 2 / np.std([1, 3, 5])
    expected = [[-z, 0, 0, 0, 1], [0, 0, 0, 1, 0], [0, 1, 1, 0, 0], [z, 0, 0, 0, 1]]
    batch = whole(task.dataset("train"))
    np.testing.assert_allclose(batch.inputs[0], expected, rtol=1e-6)
    assert batch.targets[0].tolist() == [[0], [1], [0], [1]]


def test_fitted_assets_encode_a_new_file_without_the_training_file(tmp_path, caplog):
    assets = json.dumps(prepared(tmp_path, target="Kind", ignore="Price").assets)
    task = Tabular(train="gone.csv", target="Kind")
    task.assets.update(json.loads(assets))
    new = task.read(saved(tmp_path / "new.csv", "town;extra;SIZE\nz;1;3,0\n"))
    assert whole(pickle.loads(pickle.dumps(new))).inputs[0].tolist() == [[0, 0, 0, 0, 0]]
    assert "line 2: Town: 'z' is not in the training data" in caplog.text
    assert task.predict(task.model(), new[0])["Kind"][0] in "xy"
    with pytest.raises(InputError, match="no column or stream 'Kind'"):
        task.measure(task.model(), new[0])


@pytest.mark.parametrize(
    ("arguments", "line", "expected"),
    [
        ({"target": 3}, "7,8", [7, 8]),
        ({"target": 3}, "7,8,", [7, 8]),
        ({"target": 1}, ",7,8", [7, 8]),
        ({"target": "Y", "reader": {"rename": {3: "y"}}}, "7,8", [7, 8]),
        ({"target": 1}, "7,8", "2 columns, where the training file has 3"),
        ({"target": 1, "ignore": 3}, "7,8", "2 columns, where the training file has 3"),
        ({"target": 3}, "6,7,8,9", "4 columns, where the training file has 3"),
    ],
)
def test_columns_with_no_header_must_keep_their_places(tmp_path, arguments, line, expected):
    task = prepared(tmp_path, "1.5,2,3.5\n4.5,5,6.5\n", standardize=False, **arguments)
    path = saved(tmp_path / "new.csv", line)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            task.read(path)
    else:
        assert whole(task.read(path)).inputs[0].tolist() == [expected]


def test_too_many_categories_or_target_values_are_refused(tmp_path, monkeypatch):
    for module in (survey, schema):
        monkeypatch.setattr(module, "MAX_CATEGORIES", 2)
    with pytest.raises(InputError, match="Town: more than the limit of 2 categories"):
        prepared(tmp_path, target="Price")
    with pytest.raises(InputError, match=r"task\.target: wider than the limit of 2"):
        prepared(tmp_path, "|x 1 |y 1 2 3\n", ".ctf", target="y")


def test_several_targets_are_scored_in_their_own_units(tmp_path):
    metrics, outputs = measured(prepared(tmp_path, target=["Price", "Kind"]))
    price, errors = np.arange(10.5, 41, 10), outputs["Price"].numpy() - np.arange(10.5, 41, 10)
    assert metrics["Price/rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert metrics["Price/correlation"] == pytest.approx(np.corrcoef(price + errors, price)[0, 1])
    assert metrics["Kind/accuracy"] == np.mean(np.array(outputs["Kind"]) == list("xyxy"))
    own = [scores[kind] for scores, kind in zip(outputs["Kind_score"], "xyxy", strict=True)]
    assert metrics["loss"] == pytest.approx(np.mean(errors**2 / price.var() - np.log(own)), 1e-5)


@pytest.mark.parametrize(
    ("targets", "arguments", "metric"),
    [
        (["1", "2.0", "2", "1"], {}, "accuracy"),
        (["1", "2", "2", "1"], {"types": {"y": "number"}}, "rmse"),
        (["1", "2", "3", "4"], {}, "rmse"),
        (["1", "2", "3", "4"], {"types": {"y": "category"}}, "accuracy"),
        (["1 0", "0 1"], {"loss": "squared_error"}, "accuracy"),
        (["0:1", "2:1"], {"loss": "binary_cross_entropy"}, "accuracy"),
        (["1 1", "0 1"], {}, "rmse"),
        (["0:1 1:1", "1:1"], {"loss": "binary_cross_entropy"}, "rmse"),
    ],
)
def test_the_kind_of_target_is_inferred(tmp_path, targets, arguments, metric):
    text = "".join(f"|x {i} |y {y}\n" for i, y in enumerate(targets))
    task = prepared(tmp_path, text, ".ctf", target="y", **arguments)
    assert task.defaults()["validation"]["metric"] == metric
    assert np.isfinite(measured(task)[0][metric])


@pytest.mark.parametrize("target", [["Kind"], ["Kind", "Price"]])
@pytest.mark.parametrize("kinds", ["xyzz", "zzzy", "zzzz"])
def test_an_unseen_class_is_a_miss_and_is_left_out_of_the_loss(tmp_path, caplog, target, kinds):
    task = prepared(tmp_path, target=target, inputs="Size")
    text = "Size,Kind,Price\n" + "".join(f"{i},{kind},20\n" for i, kind in enumerate(kinds))
    metrics, outputs = measured(task, task.read(saved(tmp_path / "v.csv", text)))
    known = [-np.log(p[k]) for p, k in zip(outputs["Kind_score"], kinds, strict=True) if k in p]
    loss = np.mean(known) if known else np.nan
    if "Price" in target:
        loss += np.mean((outputs["Price"].numpy() - 20) ** 2) / np.var([10, 20, 30, 40])
    assert metrics["loss"] == pytest.approx(loss, 1e-5, nan_ok=True)
    misses = np.mean(np.array(outputs["Kind"]) != list(kinds))
    assert metrics.get("error", metrics.get("Kind/error")) == misses
    assert not any("#" in name for name in metrics)
    assert "Kind: 'z' is not in the training data" in caplog.text


def test_a_run_begun_in_format_1_keeps_the_scale_of_its_validation_loss(tmp_path):
    other = saved(tmp_path / "v.csv", ROWS.replace(",y,", ",z,"))
    task = prepared(tmp_path, target="Kind", validation=other, test=other)
    task.assets["schema"] = dict(task.assets["schema"])
    del task.assets["schema"]["unknown_as_zero"]
    task.prepare()
    counts = [
        task.measure(task.model(), whole(task.dataset(split)))["loss"].count
        for split in ("validation", "test")
    ]
    assert counts == [4, 2]


def test_a_sparse_target_that_training_lacks_is_mentioned(tmp_path, caplog):
    task = prepared(tmp_path, "|x 1 |y 0:1 1:1\n|x 2 |y 1:1\n", ".ctf", target="y")
    task.read(saved(tmp_path / "v.ctf", "|x 1 |y 0:1\n|x 1 |y 7:1\n"))
    assert "line 2: y: 7 is no index in the training data" in caplog.text


def test_a_label_is_matched_whatever_its_spacing_or_case(tmp_path, caplog):
    task = prepared(tmp_path, "x,y\nNew York,1.5\nNew\u00a0York,2\nOslo,3\noslo,4\n", target="y")
    assert "x: 'Oslo' and 'oslo' are read as different values" in caplog.text
    new = task.read(saved(tmp_path / "new.csv", "x\nNEW  YORK\noslo\n"))
    assert whole(new).inputs[0].tolist() == [[1, 0, 0], [0, 0, 1]]


def test_encoders_never_see_held_out_rows(tmp_path):
    text = "x,y\n" + "".join(f"{i * i},{i}.5\n" for i in range(50))
    task = Tabular(train=saved(tmp_path / "t.csv", text), target="y")
    task.prepare()
    train, held = (whole(task.dataset(split)) for split in ("train", "validation"))
    assert len(held.targets[0]) == 10
    assert sorted(torch.cat([*train.targets, *held.targets])[:, 0]) == list(np.arange(50) + 0.5)
    assert train.inputs[0].mean() == pytest.approx(0, abs=1e-6)
    assert task.dataset("test") is None


def test_inputs_map_to_streams_which_a_split_may_rename(tmp_path, monkeypatch):
    seen = []

    def factory(inputs, targets):
        seen.append((inputs, targets))
        return torch.nn.Bilinear(*inputs.values(), 1)

    monkeypatch.setattr(tables, "factory", factory, raising=False)
    other = saved(tmp_path / "v.ctf", "|a 9 9 |z 1 2 |b 3 |c 4 |y 0.5 |name not numbers\n")
    task = prepared(
        tmp_path,
        "|a 1 2 |b 3 |c 4 |y 0.5\n",
        ".ctf",
        validation={"path": other, "rename": {"z": "a"}},
        target="y",
        inputs={"right": "c", "left": ["b", "a"]},
        standardize=False,
        factory="tests.support.tables:factory",
    )
    assert [x.tolist() for x in whole(task.dataset("validation")).inputs] == [[[4]], [[3, 1, 2]]]
    assert measured(task)[0] and seen == [({"right": 1, "left": 3}, {"y": 1})]


def test_sparse_data_stays_sparse_and_unseen_indices_are_left_out(tmp_path):
    task = prepared(tmp_path, "1.5 2:4 900000:1\n2.5 2:-8\n", ".svm", target="label", layers=[2])
    (features,) = whole(task.read(saved(tmp_path / "v.svm", "2:4 999999:1\n"))).inputs
    assert features.shape == (1, 900_001)
    assert features.coalesce().indices().tolist() == [[0], [2]]
    assert features.coalesce().values().tolist() == [0.5]


def test_a_cntk_binary_file_sets_the_batch_size(tmp_path):
    content = cntk_binary({"x": [[1, 0]] * 7}, {"y": [[0, 1], [1, 0]] * 3 + [[0, 1]]}, 3)
    task = prepared(tmp_path, content, ".bin", target="y")
    assert task.defaults()["batch"]["size"] == 3
    assert whole(task.dataset("train")).targets[0].ravel().tolist() == [1, 0, 1, 0, 1, 0, 1]


@pytest.mark.slow
def test_more_rows_take_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_VALUES", 2000)
    peaks = []
    for rows in (2000, 2000, 20_000):
        path = saved(tmp_path / "t.csv", "x,y\n" + f"{len(peaks)},2.5\n" * rows)
        task = Tabular(train=path, target="y")
        tracemalloc.start()
        task.prepare()
        task.dataset("train").__getitems__([0, 5])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (ROWS, {"target": "Prize"}, "no column or stream 'Prize'; did you mean 'Price'"),
        ("1,2\n3,4\n", {"target": "y"}, "Line 1 is read as data.*reader.header"),
        (ROWS, {"target": "Town"}, "line 4: Town: the target is missing"),
        (ROWS, {"target": "Kind", "inputs": "kind"}, "'Kind' is a target"),
        (ROWS, {"target": "Price", "loss": "cross_entropy"}, "needs classes"),
        (ROWS, {"target": "Price", "loss": "binary_cross_entropy"}, "line 2: .* from 0 to 1"),
        (ROWS, {"target": "Kind", "layers": "2:5:2"}, "has 6 inputs and 2 outputs"),
        (ROWS, {"target": "Kind", "layers": [10**6, 10**6]}, "parameters; the limit is"),
        (ROWS, {"target": "Kind", "layers": [{"type": "lstm", "size": 2}]}, "no input is a seq"),
        (ROWS, {"target": "Kind", "layers": [10**18]}, "task.layers.0: .* 100000000"),
        (ROWS, {"target": "Kind", "layers": ["dropout"]}, "task.layers.0: .* needs a rate"),
        (ROWS, {"target": "Kind", "factory": "torch.nn:Identity"}, r"\(samples, 2\)"),
        ("x,y\n$1,a\n$2,b\n", {"target": "y"}, r"line 2: x: expected a plain number, not '\$1'"),
        ("x,y\n" + "".join(f"{i} km,a\n" for i in range(20)), {"target": "y"}, "not '0 km'"),
        ("x,y\n1,a\n2,a\n", {"target": "y"}, "one value in every training row"),
        ("x,y\n,a\n,b\n", {"target": "y"}, "no column or stream with values"),
    ],
)
def test_a_fault_is_explained(tmp_path, text, arguments, message):
    with pytest.raises(InputError, match=message):
        measured(prepared(tmp_path, text, **arguments))


def test_a_padded_sequence_takes_no_more_memory_than_was_checked_for(tmp_path, monkeypatch):
    def read(steps):
        text = "".join(f"{y} |a 0.5 |y {y}\n" + f"{y} |a 2\n" * (steps - 1) for y in (0, 1))
        task = prepared(tmp_path, text, ".ctf", target="y", reader={"dimensions": {"a": 8000}})
        assert len(task.dataset("train")) == 2

    checked = []
    monkeypatch.setattr(cntk_text, "check_room", lambda size, _: checked.append(size))
    read(2)  # or imports would be counted
    tracemalloc.start()
    try:
        read(250)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(checked) / 2 < peak <= max(checked)
