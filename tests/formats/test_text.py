import bz2
import gzip
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.errors import InputError
from distsess.formats import text
from distsess.formats.text import read_text, split_words
from tests.support.tables import SEEDED, saved
from tests.support.text import count_words, read_documents

CLEAN = "le café est prêt\n猫 が 寝る\nthe end\n"
SAVED = {
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "blank lines": f"\n{CLEAN}".replace("\n", "\n \t\n").encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "no-break spaces": CLEAN.replace(" ", "\u00a0").encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN).encode(),
}
WORDS = [["le", "café", "est", "prêt"], ["猫", "が", "寝る"], ["the", "end"]]


def words_in(path, encoding="utf-8"):
    return [words for line in read_text(str(path), encoding) if (words := split_words(line))]


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(tmp_path, form):
    (tmp_path / "a.txt").write_bytes(SAVED[form])
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(SAVED[form]))
    assert words_in(tmp_path / "a.txt") == words_in(tmp_path / "a.txt.gz") == WORDS
    counts, sentences = count_words(str(tmp_path / "a.txt"), "utf-8")
    assert (counts.total(), counts["café"], sentences) == (9, 1, 3)


@pytest.mark.parametrize("before", [0, 2, 5000])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", ["café noir", "école"])
def test_another_encoding_is_refused_with_its_line(tmp_path, before, newline, line):
    path = tmp_path / "a.txt"
    path.write_bytes((f"plain text{newline}" * before + line + newline).encode("cp1252"))
    with pytest.raises(InputError, match=rf"a\.txt, line {before + 1}: byte 0xe9 .*task\.encoding"):
        words_in(path)
    assert words_in(path, "cp1252")[-1] == line.split()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_is_never_read_as_utf8(tmp_path, encoding):
    path = tmp_path / "a.txt"
    path.write_bytes("the end\n".encode(encoding))
    with pytest.raises(InputError, match=r"line 1: .*task\.encoding"):
        words_in(path)
    assert words_in(path, encoding) == [["the", "end"]]


@pytest.mark.parametrize(
    "content", [CLEAN.encode(), gzip.compress(CLEAN.encode())[:-12]], ids=["plain", "cut short"]
)
def test_broken_gzip_is_refused(tmp_path, content):
    (tmp_path / "a.gz").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.gz: cannot be read"):
        words_in(tmp_path / "a.gz")


def test_joined_files_and_other_compressions(tmp_path):
    part = SAVED["byte-order mark"]
    assert words_in(saved(tmp_path / "a.TXT.GZ", gzip.compress(part) * 2)) == WORDS * 2
    assert words_in(saved(tmp_path / "a.bz2", bz2.compress(part))) == WORDS


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_LINE", 10)
    with pytest.raises(InputError, match="line 2: longer than the limit of 10 characters"):
        words_in(saved(tmp_path / "a.txt", "the end\nis not yet near"))


@SEEDED
@given(st.lists(st.text(max_size=5), min_size=1, max_size=4), st.booleans())
def test_whatever_json_writes_comes_back(tmp_path, texts, escaped):
    lines = [json.dumps({"text": each}, ensure_ascii=escaped) for each in texts]
    path = saved(tmp_path / "a.jsonl", "\r\n".join(lines))
    assert list(read_documents(path, "utf-8", "text")) == texts


def test_documents_are_lines_or_json_fields(tmp_path):
    content = '{"id": 1, "body": "a\\nb"}\n\n {"body": "c\u2028d"} '
    for name in ("a.jsonl", "a.txt"):
        (tmp_path / name).write_text(content, encoding="utf-8")
    as_json = read_documents(str(tmp_path / "a.jsonl"), "utf-8", "body")
    assert list(as_json) == ["a\nb", "", "c\u2028d"]
    as_text = read_documents(str(tmp_path / "a.txt"), "utf-8", "body")
    assert list(as_text) == [line.strip() for line in content.split("\n")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "one JSON object on each line"),
        ('["a"]', "one JSON object on each line"),
        ('{"texts": "a"}', "task.field.*did you mean 'texts'"),
        ('{"text": null}', "expected text"),
        ('{"text": "\\ud83d"}', "surrogate"),
    ],
)
def test_a_bad_json_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "fine"}}\n{line}\n')
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        list(read_documents(str(tmp_path / "a.jsonl"), "utf-8", "text"))
