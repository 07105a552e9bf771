"""Quotation marks that enclose cells, and those that are only text."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from tests.support.tables import SEEDED, read_all, saved

HEADER = ("kind", "price", "name")


def table_with(*names, at=2):
    """Ordinary rows, with `names` from row `at` on."""
    names = [*(f"item {i}" for i in range(at)), *names, "last item"]
    return [(("toy", "tool")[i % 2], str(i), name) for i, name in enumerate(names)]


def plain(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def quoted(rows, delimiter="\t", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    return text.getvalue()


def rows_in(tmp_path, text, **options):
    return list(zip(*read_all(saved(tmp_path / "t.txt", text), **options).values(), strict=True))


@pytest.mark.parametrize("at", [0, 2, 300])
@pytest.mark.parametrize("title", ["", "Prices\n\n"])
@pytest.mark.parametrize(
    "names",
    [
        ['"Big Bear" with hat'],
        ['"never closed'],
        ['"Big', "plain", '"Small', '"Whole"', '5" nail'],
    ],
)
def test_a_tsv_file_with_no_quoting_is_read_as_it_stands(tmp_path, names, title, at):
    rows = table_with(*names, at=at)
    assert rows_in(tmp_path, title + plain([HEADER, *rows])) == rows


def test_messages_with_commas_and_no_header(tmp_path):
    rows = [("ham", '"Soon" he said, twice'), *[("spam", f"Win, win {i}") for i in range(9)]]
    assert rows_in(tmp_path, plain(rows), header=["label", "text"]) == rows


def test_marks_in_different_columns_cannot_be_a_pair(tmp_path):
    rows = [('"toy', "1", "a"), ("tool", "2", 'b"'), ("toy", "3", "c"), ("toy", "4", "d")]
    assert rows_in(tmp_path, plain(rows)) == rows
    with pytest.raises(InputError, match=r"line 1: .* joins lines 1 to 2 .*reader\.quotes"):
        rows_in(tmp_path, plain(rows, ","))  # the joined row would pass for a title


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", "\t,;|")
@pytest.mark.parametrize("at", [2, 300])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("names", [['"Big', "plain", 'nail 5"'], ['"', '"']])
def test_marks_that_may_join_rows_need_the_option(tmp_path, delimiter, at, order, names):
    rows = table_with(*names, at=at)
    rows = [row[::order] for row in [HEADER, *rows]]
    text, lines = plain(rows, delimiter), f"lines {at + 2} to {at + 1 + len(names)}"
    with pytest.raises(InputError, match=rf"line {at + 2}: .*{lines} .*reader\.quotes to false"):
        rows_in(tmp_path, text)
    assert rows_in(tmp_path, text, quotes=False) == rows[1:]
    assert len(rows_in(tmp_path, text, quotes=True)) == at + 2


@pytest.mark.parametrize(
    "text",
    [
        'a,b\n1,x\n2,"Big" y\n',
        '"a"\t"b"\n1\t"x"\n2\t"a \\"b\\" c"\n',  # R's write.table
        'a\tb\n1\t"5"" nail"\n2\t"cut short\n',
    ],
)
def test_a_misplaced_mark_among_quoted_cells_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"line 3: a quote is misplaced.*reader\.quotes to false"):
        rows_in(tmp_path, text)
    assert len(rows_in(tmp_path, text, quotes=False)) == 2


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("cell", ["one\ntwo", "a\tb", "Hello\nBob, hi\tthere", 'a "b"\n\nc'])
def test_quoted_cells_keep_their_line_breaks(tmp_path, delimiter, quoting, cell):
    rows = [(str(i), cell) for i in range(3)]
    assert rows_in(tmp_path, quoted([("id", "text"), *rows], delimiter, quoting)) == rows


def test_a_quoted_file_whose_cell_looks_like_rows_is_read_with_a_warning(tmp_path, caplog):
    rows = table_with("a, b", "Big\ntool,7,nail")
    assert rows_in(tmp_path, quoted([HEADER, *rows], ",")) == rows
    assert "line 5: a quotation mark joins lines 5 to 6" in caplog.text


CELLS = st.lists(st.sampled_from(["x", '"x', 'x"', '"', '"x" y', 'x"y']), min_size=2, max_size=8)


@pytest.mark.slow
@SEEDED
@given(CELLS, st.sampled_from("\t,;|"), st.permutations(range(3)))
def test_no_row_vanishes(tmp_path, names, delimiter, order):
    rows = [tuple(row[i] for i in order) for row in [HEADER, *table_with(*names)]]
    try:
        found = rows_in(tmp_path, plain(rows, delimiter))
    except InputError as error:
        assert "reader.quotes" in str(error)
        found = rows_in(tmp_path, plain(rows, delimiter), quotes=False)
    assert found == rows[1:]
