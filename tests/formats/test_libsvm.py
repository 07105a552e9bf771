import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from tests.support.tables import SEEDED, lines_of, mistyped, read_all, saved


def test_labels_query_ids_and_comments(tmp_path):
    text = "# made by hand\n+1 qid:3 1:.5 3:2 # first\n\n-1\n2.5\t0:1e2\r\n"
    assert read_all(saved(tmp_path / "no_extension", text)) == {
        "label": [[1], [-1], [2.5]],
        "features": [[0, 0.5, 0, 2], [0, 0, 0, 0], [100, 0, 0, 0]],
    }


@pytest.mark.parametrize("line", ["1 2:x", "1 2", "1 -2:1", "a 1:1", "1 1:1e999", "1 2:"])
def test_a_fault_is_named_with_its_line(tmp_path, line):
    with pytest.raises(InputError, match=r"t\.svm, line 3: expected"):
        read_all(saved(tmp_path / "t.svm", f"1 1:1\n\n{line}\n"))


ROW = st.tuples(st.integers(-5, 5), st.dictionaries(st.integers(0, 5), st.floats(-1e9, 1e9)))


@SEEDED
@given(st.lists(ROW, min_size=1, max_size=6))
def test_what_is_written_comes_back(tmp_path, rows):
    text = "\n".join(f"{y} " + " ".join(f"{i}:{v!r}" for i, v in x.items()) for y, x in rows)
    assert read_all(saved(tmp_path / "t.svm", text), dimensions={"features": 6}) == {
        "label": [[y] for y, _ in rows],
        "features": [[x.get(i, 0) for i in range(6)] for _, x in rows],
    }


@SEEDED
@given(mistyped(lines_of("1 2:1.5 12:-2", "-2.5 1:1e2 # note", "2:21"), "12: \n.#-e"))
def test_any_text_is_read_or_refused(tmp_path, text):
    try:
        table = read_all(saved(tmp_path / "t.svm", text), dimensions={"features": 30})
    except InputError as error:
        assert "t.svm" in str(error)
    else:
        assert (
            len(table["label"])
            == len(table["features"])
            == sum(bool(line.partition("#")[0].strip()) for line in text.split("\n"))
        )
