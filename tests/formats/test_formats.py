"""The formats that a library reads, and the choice of a reader."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distsess.errors import InputError
from distsess.formats import arrays, cntk_text, parquet
from distsess.formats.formats import format_of
from distsess.formats.source import Source
from tests.support.tables import read_all, saved

COLUMNS = {
    "n": [1, 2, 3],
    "word": ["a", "é", "c"],
    "vector": [[1.0, 2], [3, 4], [5, 6]],
    "steps": [[[1.0], [2]], [[3], [4]], [[5], [6]]],
}


def write(path):
    if path.suffix == ".parquet":
        pq.write_table(pa.table(COLUMNS), path, row_group_size=2)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **COLUMNS)
    elif path.suffix == ".npy":
        np.save(path, np.array(COLUMNS["vector"], ">f4", order="F"))
    else:
        with h5py.File(path, "w") as file:
            file.update(COLUMNS)
    return path


@pytest.mark.parametrize("suffix", [".parquet", ".npz", ".h5"])
def test_scalars_text_vectors_and_sequences(tmp_path, monkeypatch, suffix):
    for module in (arrays, parquet):
        monkeypatch.setattr(module, "CHUNK_VALUES", 12)
    assert read_all(write(tmp_path / f"t{suffix}")) == COLUMNS | {"n": [[1], [2], [3]]}


def test_a_lone_array_has_numbered_or_named_columns(tmp_path):
    assert read_all(write(tmp_path / "t.npy")) == {"1": [[1], [3], [5]], "2": [[2], [4], [6]]}
    np.save(tmp_path / "s.npy", np.array([(1.5, "x")], [("a", "f4"), ("b", "U1")]))
    assert read_all(tmp_path / "s.npy") == {"a": [[1.5]], "b": ["x"]}


@pytest.mark.parametrize("suffix", [".parquet", ".npz", ".npy", ".h5"])
def test_a_truncated_file_is_refused(tmp_path, suffix):
    whole = write(tmp_path / f"t{suffix}").read_bytes()
    for size in (3, len(whole) // 2, len(whole) - 1):
        with pytest.raises(InputError, match=f"cut{suffix}"):
            read_all(saved(tmp_path / f"cut{suffix}", whole[:size]))


def test_what_cannot_be_a_table_is_refused(tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([{}], object))
    np.savez(tmp_path / "uneven.npz", x=np.zeros(3), y=np.zeros(2))
    pq.write_table(pa.table({"v": [[1, 2], [3]]}), tmp_path / "ragged.parquet")
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.create_dataset("x", (10**12, 10), "f4")
    saved(tmp_path / "sheet.xlsx", "PK")
    for name, message in {
        "pickle.npy": "not a NumPy array of numbers",
        "uneven.npz": "x has 3, y has 2",
        "ragged.parquet": "row 2: v: 1 numbers, where other rows have 2",
        "hollow.h5": "no values were ever written",
        "sheet.xlsx": "save the sheet as CSV",
    }.items():
        with pytest.raises(InputError, match=message):
            read_all(tmp_path / name)


@pytest.mark.parametrize(
    ("module", "limit", "suffix"),
    [
        (parquet, "MAX_COLUMNS", ".parquet"),
        (parquet, "MAX_DENSE_WIDTH", ".parquet"),
        (arrays, "MAX_COLUMNS", ".h5"),
        (arrays, "MAX_DENSE_WIDTH", ".h5"),
        (cntk_text, "MAX_COLUMNS", ".ctf"),
    ],
)
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, module, limit, suffix):
    monkeypatch.setattr(module, limit, 1)
    path = tmp_path / f"t{suffix}"
    with pytest.raises(InputError, match=r"limits? (of|are) 1 "):
        read_all(saved(path, "|a 1 |b 2") if suffix == ".ctf" else write(path))


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("|x 1 2 |y 1", "cntk_text"),
        ("3 |# note", "cntk_text"),
        ("-1 3:0.5", "libsvm"),
        ("3:0.5 4:1", "libsvm"),
        ("1|2|3", "csv"),
        ("12:30,4", "csv"),
    ],
)
def test_an_unknown_extension_goes_by_the_first_line(tmp_path, line, kind):
    assert format_of(Source(path=saved(tmp_path / "t.txt", line))) == kind
