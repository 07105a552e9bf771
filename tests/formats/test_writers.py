import csv
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from distsess.formats.cntk_writer import Layout, write_cntk
from distsess.formats.predictions import write_csv
from tests.support.tables import SEEDED, saved

Z = torch.tensor([[[0.1, 0.7, 0.2], [1, 0, -0.0]]])


def as_csv(*batches):
    write_csv(batches, file := io.StringIO())
    return file.getvalue()


def as_cntk(batches, kind, **layout):
    write_cntk(batches, file := io.StringIO(), kind, Layout(**layout))
    return file.getvalue()


def test_every_kind_of_output_becomes_columns():
    outputs = {
        "n": torch.tensor([[0.1], [-2]]),
        "v": torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16),
        "ragged": [torch.tensor([-1.5, -2]), []],
        "p": [{"a": 1, "b": 2}, {"a": 3, "b": 4}],
        "text": ["x,y", ["two", "words"]],
    }
    rows = '0.1,1.0,2.0,-1.5 -2.0,1,2,"x,y"\n-2.0,3.0,4.0,,3,4,two words\n'
    assert as_csv(outputs, outputs) == "n,v_0,v_1,ragged,p_a,p_b,text\n" + 2 * rows


def test_text_cannot_become_a_formula():
    texts = ["=1+1", " +A1", "-A1", "@SUM(A1)", "\tx", ["=a", "b"], "-1", "a;=1", "a\r=1"]
    written = as_csv({"=name": texts})
    assert [row[0] for row in csv.reader(io.StringIO(written, newline=""))] == [
        *("'=name", "'=1+1", "' +A1", "'-A1", "'@SUM(A1)", "'\tx", "'=a b"),
        *("-1", "a;=1", "a\r=1"),
    ]
    assert '"a;=1"' in written


def test_an_output_whose_width_changes_is_refused():
    with pytest.raises(InputError, match="return a list"):
        as_csv({"v": torch.zeros(1, 2)}, {"v": torch.zeros(1, 3)})


@pytest.mark.parametrize(
    ("kind", "layout", "expected"),
    [
        ("real", {}, "0.100000 0.700000 0.200000\n1.000000 0.000000 0.000000\n"),
        ("real", {"precision": ".1", "transpose": False}, "0.1 1.0\n0.7 0.0\n0.2 0.0\n"),
        ("category", {"labels": 1, "sequence_prologue": r"%s\s%d\s(%x):"}, "z 0 (3 2):b\na\n"),
        ("category", {"transpose": False}, "1 0\n"),
        ("sparse", {"precision": ".1", "transpose": False}, "0.1[0;0] 0.7[1;0] 0.2[2;0] [0;1]\n"),
        (
            "sparse",
            {"precision": ".1", "labels": 1},
            "0.1[0=a;0]\n[0=a;1]\n0.7[1=b;0]\n0.2[2=c;0]\n",
        ),
    ],
)
def test_cntks_worked_examples(tmp_path, kind, layout, expected):
    if "labels" in layout:
        layout = layout | {"labels": saved(tmp_path / "labels", "a\r\nb\r\nc\r\n")}
    assert as_cntk([{"z": Z}], kind, **layout) == expected


def test_ties_separators_and_a_mapping_of_the_wrong_size(tmp_path, caplog):
    batch = {"label": ["1"], "z": torch.tensor([[2.0, 2, 1]])}
    text = as_cntk(
        [batch, batch],
        "category",
        labels=saved(tmp_path / "labels", "a\nb\n"),
        prologue="%s<",
        epilogue=">",
        sequence_separator=r"\t",
        sequence_epilogue="@%n",
    )
    assert text == "%s<1@0\t1@1>"
    assert "2 labels for 3 dimensions" in caplog.text


def test_one_numeric_output_must_be_picked():
    assert as_cntk([{"p": [{"no": 0.2, "yes": 0.8}]}], "category") == "yes\n"
    with pytest.raises(InputError, match="--select one of a, b"):
        as_cntk([{"a": Z, "b": Z}], "real")


MEANINGS = {r"\n": "\n", r"\s": " ", "%s": "z", "%d": "0", "%x": "1 1", "%q": "%q", "n": "n"}


@SEEDED
@given(st.lists(st.sampled_from(list(MEANINGS))))
def test_each_escape_of_a_layout_is_expanded_once(pieces):
    written = as_cntk([{"z": [2.0]}], "real", precision=".0", sequence_prologue="".join(pieces))
    assert written == "".join(map(MEANINGS.get, pieces)) + "2\n"
