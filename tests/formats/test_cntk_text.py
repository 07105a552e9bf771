import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from distsess.formats import cntk_text
from distsess.formats.formats import read_chunks
from distsess.formats.source import Source
from distsess.formats.survey import Survey
from tests.support.tables import SEEDED, lines_of, mistyped, read_all, saved


def read(tmp_path, text, **options):
    return read_all(saved(tmp_path / "t.ctf", text), **options)


def test_sequences_comments_and_sparse_streams(tmp_path):
    text = "7 |word 3:1 |# a comment |# more |tag 0 1\r\n7 |word 0:0.5 2:-1e-2\n8 |tag\t1 0|word"
    assert read(tmp_path, text) == {
        "word": [[[0, 0, 0, 1], [0.5, 0, -0.01, 0]], [[0, 0, 0, 0]]],
        "tag": [[0, 1], [1, 0]],
    }


def test_what_starts_a_sequence(tmp_path):
    text = "5 |a 1\n|a 2\n3 |a 3\n\n5 |a 4\n"
    assert read(tmp_path, text) == {"a": [[[1], [2]], [[3]], [[4]]]}
    assert read(tmp_path, "|a 1\n5 |a 2\n5 |a 3\n") == {"a": [[1], [2], [3]]}


def test_short_dense_rows_are_padded(tmp_path, caplog):
    assert read(tmp_path, "|a 1 2\n|a 3\n") == {"a": [[1, 2], [3, 0]]}
    assert "line 2: a: 1 of 2 values" in caplog.text
    options = {"rename": {"A": "b"}, "dimensions": {"b": 3}}
    assert read(tmp_path, "|a 1\n|a 3 4\n", **options) == {"b": [[1, 0, 0], [3, 4, 0]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("|a 1\n|a 1 2\n", "line 2: a: 2 values, but the width is 1"),
        ("|a 1\n|a .5\n", "line 2: a: expected a number, not '.5'"),
        ("|a 1\n|a nan\n", "line 2: a: expected a number, not 'nan'"),
        ("|s 1:1\n|s 4:1\n", "line 2: s: the index 4 is outside the dimension 4"),
        ("|a 1:1\n|a 2\n", "line 2: a: expected index:value"),
        ("|a 999999999999:1\n", "line 1: a: .* the limit of 100,000,000"),
        ("|a 1 |a 2\n", "line 1: the stream 'a' is on this line twice"),
        ("|a 1 |b 1\n|a 2\n", "line 2: the stream 'b' is missing"),
        ("1 |a 1\n1 |b 2\n", "line 1: no stream is on every line"),
        ("|a 1\nx |a 2\n", "line 2: expected |name"),
        ("|a 1 | 2\n", "line 1: expected a stream's name"),
        ("|wide 1\n", "line 1: wide: wider than the limit"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"t\.ctf, {message}".replace("|", r"\|")):
        read(tmp_path, text, dimensions={"s": 4, "wide": 2_000_000})


NUMBERS = st.floats(-1e30, 1e30)
STEP = st.tuples(st.lists(NUMBERS, min_size=2, max_size=2), st.integers(0, 4), NUMBERS)


@SEEDED
@given(st.lists(st.lists(STEP, min_size=2, max_size=3), min_size=1, max_size=5), st.integers(1, 30))
def test_what_is_written_comes_back_whatever_the_chunks(tmp_path, monkeypatch, sequences, chunk):
    monkeypatch.setattr(cntk_text, "CHUNK_VALUES", chunk)
    text = "".join(
        f"{i} |s {index}:{value!r} |d {x!r} {y!r}\n"
        for i, steps in enumerate(sequences)
        for (x, y), index, value in steps
    )
    assert read(tmp_path, text, dimensions={"s": 5}) == {
        "s": [[[v * (i == at) for i in range(5)] for _, at, v in steps] for steps in sequences],
        "d": [[dense for dense, _, _ in steps] for steps in sequences],
    }


TEXTS = lines_of("|a 1 2.5  |b 2:3  |# a note", " |b 10:-1e2  |a 120 345  |# another note")
SLIPS = ["1", " ", "|a ", "|#", "2:3", "\n", "-", ".", "e", ":", "\u00a0"]


@SEEDED
@given(mistyped(TEXTS, SLIPS))
def test_any_text_is_read_or_refused(tmp_path, text):
    try:
        table = read(tmp_path, text, dimensions={"a": 3})
    except InputError as error:
        assert "t.ctf, line" in str(error)
    else:
        assert len({len(stream) for stream in table.values()}) == 1


def surveyed(tmp_path, text):
    chunks, survey = list(read_chunks(Source(path=saved(tmp_path / "t.ctf", text)))), Survey("a")
    for chunk in chunks:
        survey.add(chunk)
    return survey.found.encoder(standardize=True), chunks


def test_a_high_index_takes_no_memory_of_its_width(tmp_path, monkeypatch):
    monkeypatch.setattr(cntk_text, "CHUNK_VALUES", 1)
    tracemalloc.start()
    try:
        encoder, chunks = surveyed(tmp_path, "|a 99999999:-8 3:0.5\n|a 99999999:2 0:1 2:4 7:0.25\n")
        rows = [encoder.encode(chunk).values for chunk in chunks]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (encoder.width, encoder.scaled, encoder.scale) == (10**8, [2, 10**8 - 1], [4, 8])
    assert [row.data.tolist() for row in rows] == [[0.5, -1], [1, 1, 0.25, 0.25]]
    assert peak < 10**7


def test_a_dense_stream_that_is_empty_for_a_whole_chunk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cntk_text, "CHUNK_VALUES", 2)
    with pytest.raises(InputError, match=r"line 3: a: .* too late .* give some on line 1"):
        surveyed(tmp_path, "|a\n|a\n|a 1 2\n")
    assert surveyed(tmp_path, "|a 0 0\n|a\n|a 1 2\n")[0].width == 2
