import math
import struct
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from tests.support.tables import SEEDED, cntk_binary, dssm_binary, read_all, saved

X, Y = [[1, 0, 0, 2], [0, 0.5, 0, 0]], [[1], [0]]
FILES = {"cntk_binary": cntk_binary({"x": X}, {"y": Y}, 2), "dssm": dssm_binary(X)}


def read(tmp_path, content, **options):
    return read_all(saved(tmp_path / "t.bin", content), **options)


def test_the_worked_examples(tmp_path):
    assert len(FILES["cntk_binary"]) == 102
    block = struct.unpack_from("<ii3f3i3i2f", FILES["cntk_binary"], 50)
    assert block == (2, 3, 1, 2, 0.5, 0, 3, 1, 0, 2, 3, 1, 0)
    assert read(tmp_path, FILES["cntk_binary"], rename={"x": "z"}) == {"z": X, "y": Y}
    assert len(FILES["dssm"]) == 68
    assert struct.unpack_from("<2q", FILES["dssm"], 20) == (0, 20)
    wider = read(tmp_path, FILES["dssm"], format="dssm", dimensions={"features": 5})
    assert wider == {"features": [[*row, 0] for row in X]}


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_is_missing_like_any_other(tmp_path):
    content = FILES["cntk_binary"][:-4] + struct.pack("<I", 0x7F800001)
    (first,), (second,) = read(tmp_path, content, numeric=["y"])["y"]
    assert first == 1 and math.isnan(second)


def test_the_minibatch_must_be_the_first_blocks(tmp_path):
    assert read(tmp_path, FILES["cntk_binary"], minibatch=2)["y"] == Y
    with pytest.raises(InputError, match=r"minibatch size is 2, but reader\.minibatch is 3"):
        read(tmp_path, FILES["cntk_binary"], minibatch=3)


@pytest.mark.parametrize("kind", FILES)
def test_every_truncation_and_the_wrong_dtype_are_refused_with_an_offset(tmp_path, kind):
    for content in [FILES[kind] + b"x", *(FILES[kind][:n] for n in range(1, len(FILES[kind])))]:
        with pytest.raises(InputError, match=r"t\.bin, offset \d+"):
            read(tmp_path, content, format=kind)
    with pytest.raises(InputError, match=r"reader\.dtype \(float64\)"):
        read(tmp_path, FILES[kind], format=kind, dtype="float64")


@pytest.mark.parametrize(("kind", "at"), [("cntk_binary", 0), ("cntk_binary", 8), ("dssm", 0)])
def test_a_huge_count_in_the_header_allocates_nothing(tmp_path, kind, at):
    content = bytearray(FILES[kind])
    struct.pack_into("<q", content, at, 2**62)
    with pytest.raises(InputError, match="offset"):
        read(tmp_path, content, format=kind)


ROWS = st.lists(st.lists(st.sampled_from([0, 0, 1, -2.5]), min_size=3, max_size=3), min_size=1)


@SEEDED
@given(ROWS, st.integers(1, 4), st.sampled_from([("f", "float32"), ("d", "float64")]))
def test_what_is_written_comes_back(tmp_path, rows, block, real):
    content = cntk_binary({"a": rows, "b": rows[::-1]}, {"y": rows}, block, real[0])
    assert read(tmp_path, content, dtype=real[1]) == {"a": rows, "b": rows[::-1], "y": rows}
    pair = dssm_binary(rows, real[0])
    assert read(tmp_path, pair, format="dssm", dtype=real[1]) == {"features": rows}


@pytest.mark.parametrize("kind", FILES)
def test_any_changed_byte_is_read_or_refused(tmp_path, kind):
    """Every byte in turn, since few of them are values, where a change goes unseen."""
    accepted = 0
    for at, flip in product(range(len(FILES[kind])), (1, 128)):
        content = bytearray(FILES[kind])
        content[at] ^= flip
        try:
            table = read(tmp_path, content, format=kind, dimensions={"x": 4, "features": 4})
        except InputError as error:
            assert "t.bin, offset" in str(error)
        else:
            assert {len(stream) for stream in table.values()} == {2}
            accepted += 1
    assert accepted > 10
