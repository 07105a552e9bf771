import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from distsess.formats import csv_reader, lines
from tests.support.tables import SEEDED, lines_of, mistyped, read_all, saved

CLEAN = "size,price,town\n1.5,1200.25,Oslo\n2,,New York\n-0.25,30,Oslo\n"
TABLE = {
    "size": [[1.5], [2], [-0.25]],
    "price": ["1200.25", None, "30"],
    "town": ["Oslo", "New York", "Oslo"],
}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": SEMICOLONS,
    "grouped with points": SEMICOLONS.replace("1200", "1.200"),
    "grouped with spaces": SEMICOLONS.replace("1200", "1\u00a0200"),
    "grouped with commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n  \n,,\n"),
    "title": "Prices 2024\n\n" + CLEAN,
    "padded title": "Prices;;\n;;\n" + SEMICOLONS,
    "comment": "# prices, by town\n" + CLEAN,
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , "),
    "quotes": CLEAN.replace("Oslo", ' "Oslo"'),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters in rows": CLEAN.replace("Oslo\n", "Oslo,\n"),
    "row numbers": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.splitlines())),
    "missing marker": CLEAN.replace(",,", ",n/a,"),
}


@pytest.mark.parametrize("kind", SAME)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, kind):
    assert read_all(saved(tmp_path / "t.csv", SAME[kind]), ["size"]) == TABLE


def test_compression_encoding_and_small_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_VALUES", 3)
    assert read_all(saved(tmp_path / "t.csv.gz", gzip.compress(CLEAN.encode())), ["size"]) == TABLE
    path = saved(tmp_path / "t.txt", CLEAN.encode("utf-16"))
    assert read_all(path, ["size"], encoding="utf-16") == TABLE


def test_a_table_with_no_header_is_numbered_or_named(tmp_path):
    path = saved(tmp_path / "t.csv", CLEAN.partition("\n")[2])
    assert read_all(path, ["1"]) == dict(zip("123", TABLE.values(), strict=True))
    assert read_all(path, ["size"], header=list(TABLE)) == TABLE
    assert list(read_all(saved(tmp_path / "p.csv", "0,1,2\n5,6,7\n"))) == ["0", "1", "2"]
    assert list(read_all(saved(tmp_path / "y.csv", "id,2023\n5,6\n"))) == ["id", "2023"]


def test_a_mark_that_could_be_either_needs_the_option(tmp_path):
    path = saved(tmp_path / "t.csv", "a;b\n7;1\n1.234;2\n")
    with pytest.raises(InputError, match=r"line 3: the mark in 1.234 .* reader.decimal"):
        read_all(path)
    assert read_all(path, decimal=",")["a"] == ["7", "1234"]
    assert read_all(path, decimal=".")["a"] == ["7", "1.234"]


@pytest.mark.parametrize("last", ["0.123", "3.142"])
def test_a_column_of_text_cannot_turn_anothers_decimals_into_thousands(tmp_path, last):
    path = saved(tmp_path / "t.csv", f'tags,x\n"1,2",1.234\n"3,4",2.718\n"5,6",{last}\n')
    with pytest.raises(InputError, match=r"line 2: the mark in 1.234 .* reader.decimal"):
        read_all(path)
    assert read_all(path, decimal=".")["x"] == ["1.234", "2.718", last]


def test_a_column_with_decimal_commas_may_group_with_points(tmp_path):
    path = saved(tmp_path / "t.tsv", "a\tb\n1.234\t1\n2,5\t2\n")
    assert read_all(path)["a"] == ["1234", "2.5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n\n1,"x\ny"\n2\n3,4\n', "line 5: expected 2 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: expected 2 cells"),
        ('a,b\n1,2\n3,"x\n4,y\n', "line 3: a quote is misplaced or never closed"),
        ("a,b\n1,2\n\n3kg,4\n", "line 4: a: expected a plain number, not '3kg'"),
        ("a,b\n1,2\n1e999,4\n", "line 3: a: a value is infinite"),
        ("a,a\n1,2\n", "line 1: two columns are named 'a'"),
        (b"a,b\n1,2\n3,caf\xe9\n", "line 3: byte 0xe9 is not utf-8 text; .*reader.encoding"),
        ("b,a\nx,1\ny,2\nTotal,3\n", "line 4: a row of totals"),
        ("a,b\n", "holds no rows"),
        ("\n \n", "holds no rows"),
        pytest.param("1," * 100_001, "limit of 100,000 columns", id="wide"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        read_all(saved(tmp_path / "t.csv", content), ["a"])


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: longer than the limit"):
        read_all(saved(tmp_path / "t.csv", "a,b\n" + "1" * (lines.MAX_LINE + 1)))


WORDS = st.text('xyé ,;|"\n', max_size=6).map(lambda middle: f"x{middle}y")


@SEEDED
@given(
    st.lists(st.tuples(st.floats(-1e9, 1e9), WORDS), min_size=1, max_size=8),
    st.sampled_from([",.", ";,", "\t.", "|."]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_comes_back(tmp_path, rows, marks, quoting):
    text = io.StringIO()
    cells = [(repr(number).replace(".", marks[1]), word) for number, word in rows]
    csv.writer(text, delimiter=marks[0], quoting=quoting).writerows([("a", "b"), *cells])
    table = read_all(saved(tmp_path / "t.csv", text.getvalue()), ["a"])
    assert table == {"a": [[number] for number, _ in rows], "b": [word for _, word in rows]}


@SEEDED
@given(
    st.sampled_from(["", "Prices\n", "Prices 2024\n\n", "# by town\n"]),
    st.booleans(),
    st.sampled_from(",;\t|"),
    st.booleans(),
    st.lists(st.tuples(st.integers(3, 999), st.integers(-9, 9), st.sampled_from("xy")), min_size=1),
)
def test_the_layout_is_found(tmp_path, title, header, delimiter, trailing, rows):
    cells = [list(map(str, row)) for row in ["abc"] * header + rows]
    text = "".join(delimiter.join(row + [""] * trailing) + "\n" for row in cells)
    columns = map(list, zip(*cells[header:], strict=True))
    expected = dict(zip("abc" if header else "123", columns, strict=True))
    assert read_all(saved(tmp_path / "t.csv", title + text)) == expected


@SEEDED
@given(mistyped(lines_of("1,x,2.5", '-1.5,"y, z",', "1e1,,words"), 'a1,;."\n\t #-e'))
def test_any_text_is_read_or_refused(tmp_path, text):
    try:
        table = read_all(saved(tmp_path / "t.csv", "a,b,c\n" + text), ["a"])
    except InputError as error:
        assert "t.csv" in str(error)
    else:
        rows = [row for row in csv.reader(io.StringIO(text)) if "".join(row).strip()]
        assert {len(column) for column in table.values()} == {len(rows)}
