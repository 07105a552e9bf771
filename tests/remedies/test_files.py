"""What a message about a data file says to do is done, and the file is then read."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distsess as ds
from distsess.candidate import open_candidate
from distsess.formats import cntk_text, survey
from distsess.formats.cntk_writer import Layout, write_cntk
from distsess.planning.prepare import prepare
from tests.support.tables import cntk_binary, dssm_binary, read_all, saved
from tests.support.text import read_documents
from tests.support.toy import settings

TABLE = "x,z,y\n1,5,a\n2,6,b\n3,7,a\n4,8,b\n"
ROWS = TABLE.partition("\n")[2]
ACCENT = TABLE.replace("b", "é")
KILOS = TABLE.replace("7", "7kg")
RAGGED = TABLE.replace("3,7,a", "3,7,a,9")
WIDER = "|x 1 |y 1 0\n|x 1 2 |y 0 1\n"
DOUBLES = cntk_binary({"x": [[1.5], [2.5]]}, {"y": [[1, 0], [0, 1]]}, 2, "d")
UNNAMED = {"header": ["x", "z", "y"]}


def parquet(z):
    file = io.BytesIO()
    pq.write_table(pa.table({"x": [1.5, 2.5], "z": z, "y": ["a", "b"]}), file)
    return file.getvalue()


def npz(z):
    file = io.BytesIO()
    np.savez(file, x=[1.5, 2.5], z=z, y=["a", "b"])
    return file.getvalue()


def table(folder, name, content, **arguments):
    task = {"name": "tabular", "train": saved(folder / name, content), "target": "y", "holdout": 0}
    changes = {"stop": {"max_updates": 1}, "validation": {"per_epoch": 0}}
    return settings(folder / "run", task=task | {"layers": []} | arguments, **changes)


def samples_in(config):
    return prepare(config, None, (), fresh=False).job.plan.samples["train"]


@pytest.mark.parametrize(
    ("name", "content", "message", "remedy", "samples"),
    [
        ("t.csv", ACCENT.encode("cp1252"), "set reader.encoding", {"encoding": "cp1252"}, 4),
        ("t.dat", parquet([5, 6]), "or reader.format", {"format": "parquet"}, 2),
        ("t.csv", TABLE.replace(",", ":"), "set reader.delimiter if", {"delimiter": ":"}, 4),
        ("t.csv", "x:y\n1:a,b,c\n2:d,e\n3:f,g\n", "set reader.delimiter or", {"delimiter": ":"}, 3),
        ("t.csv", "by,me,now\n1,2\n" + TABLE, "or reader.skip_lines", {"skip_lines": 2}, 4),
        ("t.csv", "u,u,a\nv,w,b\n", "not the header, set reader.header", UNNAMED, 2),
        ("t.csv", "u,u,a\n" + TABLE, "not the header, .*reader.skip_lines", {"skip_lines": 1}, 4),
        ("t.csv", "p,q,a\nr,s,b\n", "as the header; if not, set reader.header", UNNAMED, 2),
        ("t.csv", "by,me,now\n" + TABLE, "as the header; .*skip_lines", {"skip_lines": 1}, 4),
        ("t.csv", ROWS, "list the names in reader.header", UNNAMED, 4),
        ("t.csv", "2023,2024,y\n" + ROWS, "set it to true", {"header": True}, 4),
        ("t.csv", 'x,z,y\np,p,a\n"q,q",b\nr,r,a\n', "reader.quotes to false", {"quotes": False}, 3),
        ("t.csv", KILOS, "add it to reader.missing", {"missing": ["7kg"]}, 4),
        ("t.ctf", WIDER, "set reader.dimensions", {"dimensions": {"x": 2}}, 2),
        ("t.bin", DOUBLES, "reader.dtype", {"dtype": "float64"}, 2),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_key_of_the_reader(tmp_path, name, content, message, remedy, samples):
    with pytest.raises(ds.InputError, match=message):
        samples_in(table(tmp_path, name, content))
    assert samples_in(table(tmp_path, name, content, reader=remedy)) == samples


def test_the_format_of_a_binary_file(tmp_path):
    path = saved(tmp_path / "t.bin", dssm_binary([[1, 0], [0, 2]]))
    with pytest.raises(ds.InputError, match=r"reader\.format"):
        read_all(path)
    assert [*read_all(path, format="dssm").values()] == [[[1, 0], [0, 2]]]


STRUCTS, DEEP, CUBES = parquet([{"a": 1}] * 2), parquet([[[[1]]]] * 2), npz(np.ones((2, 1, 1, 1)))
LISTED = {"inputs": ["x", "z"]}
AMOUNTS = "x,y\n1,0.5\n2,1.5\n"


@pytest.mark.parametrize(
    ("name", "content", "given", "message", "remedy", "samples"),
    [
        ("t.csv", ROWS, {}, "Use those numbers", {"target": 3}, 4),
        ("t.csv", TABLE, {"target": "yy"}, "did you mean 'y'", {}, 4),
        ("t.csv", KILOS, {}, "`types: {z: category}`", {"types": {"z": "category"}}, 4),
        ("t.csv", KILOS, {}, "to `ignore`", {"ignore": "z"}, 4),
        ("t.csv", KILOS, LISTED, "out of `inputs`", {"inputs": "x"}, 4),
        ("t.parquet", STRUCTS, {}, "cannot use the type .*`ignore`", {"ignore": "z"}, 2),
        ("t.parquet", STRUCTS, LISTED, "out of `inputs`", {"inputs": "x"}, 2),
        ("t.parquet", DEEP, {}, "nested too deeply.*`ignore`", {"ignore": "z"}, 2),
        ("t.npz", CUBES, {}, "up to 3 axes.*`ignore`", {"ignore": "z"}, 2),
        ("t.csv", AMOUNTS, {"holdout": 0.0001}, "set holdout to 0", {"holdout": 0}, 2),
        ("t.csv", TABLE, LISTED | {"ignore": "z"}, "inputs or ignore, not both", LISTED, 4),
        ("t.csv", TABLE, {"factory": "a:b"}, "layers or factory, not both", {}, 4),
        (
            "t.csv",
            AMOUNTS,
            {"loss": "cross_entropy"},
            "set `types: {y: category}`",
            {"loss": "cross_entropy", "types": {"y": "category"}},
            2,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_an_argument_of_the_task(tmp_path, name, content, given, message, remedy, samples):
    with pytest.raises(ds.InputError, match=message):
        samples_in(table(tmp_path, name, content, **given))
    assert samples_in(table(tmp_path, name, content, **remedy)) == samples


@pytest.mark.parametrize(
    ("name", "content", "message", "mended", "samples"),
    [
        ("t.csv", ACCENT.encode("cp1252"), "save it as utf-8", ACCENT, 4),
        ("t.csv", RAGGED, "found 4; mend the line", TABLE, 4),
        ("t.csv", TABLE.replace("3", '"3'), "never closed.*mend the line", TABLE, 4),
        ("t.csv", KILOS, "'7kg'; mend it", TABLE, 4),
        ("t.csv", TABLE + "Total,26,\n", "totals; delete it", TABLE, 4),
        ("t.xlsx", "PK", "save the sheet as CSV", TABLE, 4),
        ("t.parquet", parquet([[1], [2, 3]]), "list of lists", parquet([[[1]], [[2], [3]]]), 2),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_change_to_the_file(tmp_path, name, content, message, mended, samples):
    with pytest.raises(ds.InputError, match=message):
        samples_in(table(tmp_path, name, content))
    assert samples_in(table(tmp_path, name.replace("xlsx", "csv"), mended)) == samples


def test_too_many_categories(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_CATEGORIES", 2)
    content = "x,id,y\n1,p,a\n2,q,b\n3,r,a\n"
    with pytest.raises(ds.InputError, match="2 categories; add it to `ignore`"):
        samples_in(table(tmp_path, "t.csv", content))
    assert samples_in(table(tmp_path, "t.csv", content, ignore="id")) == 3


def test_a_stream_that_begins_late(tmp_path, monkeypatch):
    monkeypatch.setattr(cntk_text, "CHUNK_BYTES", 1)
    content = "|x 1 |y 1 0\n|x 2 |z 1 |y 0 1\n"
    with pytest.raises(ds.InputError, match="list the others in `inputs`"):
        samples_in(table(tmp_path, "t.ctf", content))
    assert samples_in(table(tmp_path, "t.ctf", content, inputs="x")) == 2


def fitted(config, **flags):
    ds.TrainingSession(config).train(**flags)
    return open_candidate(config.run_dir).task.schema


IDS = "x,id,y\n" + "".join(f"{n},{chr(0x4E00 + n)},{'ab'[n % 2]}\n" for n in range(24))
GRADES = "x,y\n" + "".join(f"{n},{n % 3}\n" for n in range(6))


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (IDS, "add it to `ignore`", {"ignore": "id"}),
        (GRADES, "`types: {y: number}` makes it a regression", {"types": {"y": "number"}}),
    ],
    ids=["ids", "grades"],
)
def test_a_warning_about_a_column_is_heeded_after_the_run_began(
    tmp_path, capsys, content, message, remedy
):
    first = fitted(table(tmp_path, "t.csv", content))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if message in line]
    assert "--fresh" in warning
    assert fitted(table(tmp_path, "t.csv", content, **remedy), fresh=True) != first
    assert message not in capsys.readouterr().err


def test_a_column_is_left_out_for_a_test_file_that_comes_later(tmp_path):
    ds.TrainingSession(table(tmp_path, "t.csv", TABLE)).train()
    later = {"test": saved(tmp_path / "test.csv", KILOS)}
    with pytest.raises(ds.InputError, match=r"`ignore` .*with --fresh if the run has begun"):
        samples_in(table(tmp_path, "t.csv", TABLE, **later))
    mended = table(tmp_path, "t.csv", TABLE, ignore="z", **later)
    assert ds.TrainingSession(mended).train(fresh=True).test["loss"] > 0


def test_a_column_of_ids_is_turned_into_numbers(tmp_path, caplog):
    samples_in(table(tmp_path, "t.csv", IDS))
    assert "turn it into numbers" in caplog.text
    caplog.clear()
    numbered = IDS.translate({0x4E00 + n: str(n) for n in range(24)})
    assert samples_in(table(tmp_path, "t.csv", numbered)) == 24 and not caplog.text


def test_a_file_is_saved_in_the_encoding_that_the_run_reads(tmp_path):
    config = table(tmp_path, "t.csv", TABLE.encode("utf-16"), reader={"encoding": "utf-16"})
    ds.TrainingSession(config).train()
    loaded = open_candidate(config.run_dir)
    with pytest.raises(ds.InputError, match="save it as utf-16"):
        loaded.evaluate(saved(tmp_path / "new.csv", TABLE))
    assert loaded.evaluate(saved(tmp_path / "utf16.csv", TABLE.encode("utf-16"))).samples == 4


def test_a_key_of_the_reader_for_a_file_given_with_data(tmp_path):
    ds.TrainingSession(config := table(tmp_path, "t.csv", TABLE)).train()
    data = saved(tmp_path / "new.csv", "x;z;y\n1.234;5;a\n")
    loaded = open_candidate(config.run_dir)
    with pytest.raises(ds.InputError, match=r"(?s)reader\.decimal.*Save it to suit.*train --amend"):
        loaded.evaluate(data)
    expected = loaded.evaluate(saved(tmp_path / "suited.csv", "x,z,y\n1.234,5,a\n"))
    ds.TrainingSession(table(tmp_path, "t.csv", TABLE, reader={"decimal": "."})).train(amend=True)
    assert open_candidate(config.run_dir).evaluate(data) == expected


TEXT = "café au lait\n"
WORDS = {"path": "words.txt", "format": "classes"}
NARROW = {"hidden": 8, "adaptive_cutoffs": [2, 4]}


@pytest.mark.parametrize(
    ("given", "message", "remedy"),
    [
        ({"train": "old.txt"}, "save it as utf-8", {}),
        ({"train": "old.txt"}, "task.encoding set", {"train": "old.txt", "encoding": "cp1252"}),
        ({"vocabulary": {"path": "words.txt"}}, "vocabulary.format right", {"vocabulary": WORDS}),
        ({"vocabulary": {"format": "classes"}}, "give its path too", {"vocabulary": WORDS}),
        ({"model": NARROW}, "raise hidden", {"model": NARROW | {"hidden": 16}}),
        ({"model": NARROW}, "use fewer", {"model": NARROW | {"adaptive_cutoffs": [2]}}),
    ],
)
def test_a_language_models_text(tmp_path, monkeypatch, given, message, remedy):
    def config(arguments):
        return settings("run", task={"name": "language_model", "train": "new.txt", **arguments})

    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "old.txt", TEXT.encode("cp1252"))
    saved(tmp_path / "new.txt", TEXT)
    saved(tmp_path / "words.txt", "café 0\nau 1\nlait 0\n")
    with pytest.raises(ds.InputError, match=message):
        samples_in(config(given))
    assert samples_in(config(remedy)) == 1


def test_the_field_of_json_lines(tmp_path):
    path = saved(tmp_path / "t.jsonl", json.dumps({"texts": "a b"}))
    with pytest.raises(ds.InputError, match=r"\(task\.field\); did you mean 'texts'"):
        list(read_documents(path, "utf-8", "text"))
    assert list(read_documents(path, "utf-8", "texts")) == ["a b"]


def test_a_file_of_labels(tmp_path):
    def written(name, labels):
        layout, file = Layout(labels=saved(tmp_path / name, labels)), io.StringIO()
        write_cntk([{"z": [[0.0, 1.0]]}], file, "category", layout)
        return file.getvalue()

    with pytest.raises(ds.InputError, match="save it as UTF-8"):
        written("old.txt", "tea\ncafé\n".encode("cp1252"))
    assert written("new.txt", "tea\ncafé\n") == "café\n"


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    config = table(tmp_path, "t.csv", TABLE)
    monkeypatch.setenv("DISTSESS_CACHE", str(tmp_path / "t.csv/below"))
    with pytest.raises(ds.InputError, match="set DISTSESS_CACHE to another folder"):
        samples_in(config)
    monkeypatch.setenv("DISTSESS_CACHE", str(tmp_path / "cache"))
    assert samples_in(config) == 4
