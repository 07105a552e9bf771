"""Which files a name stands for, and the rows in them."""

import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distsess.errors import InputError
from distsess.formats.shards import list_shards
from distsess.formats.text import read_rows, read_text


def make(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text("a\n")


def found(entry):
    return [shard.uri for shard in list_shards(entry)]


def test_a_folder_is_its_data_in_order_and_says_what_it_leaves_out(caplog):
    data = ["d/B.jsonl", "d/a/z.jsonl.gz", "d/a-1.jsonl", "d/a.jsonl.zst"]
    make(*data, "d/README.md", "d/_SUCCESS", "d/.git/x.jsonl", "d/dataset_info.json", "d/a.crc")
    Path("d/a/loop").symlink_to("..")
    with caplog.at_level(logging.INFO):
        assert found("d") == found("d/") == found("d/*") == found("d/**") == data
    assert caplog.messages[0] == (
        "d: 4 shards, B.jsonl to a.jsonl.zst; left out as not data: "
        ".git/, README.md, _SUCCESS, a.crc, dataset_info.json"
    )


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("*.txt", ["top.txt"]),
        ("d/*.txt", ["d/a1.txt", "d/a[1].txt"]),
        ("d/a[1].txt", ["d/a[1].txt"]),
        ("d/a[12].txt", ["d/a1.txt"]),
        ("d/**/?.txt", ["d/2024/b.txt", "d/2024/x/c.txt"]),
        ("d/20*", ["d/2024/b.txt", "d/2024/x/c.txt"]),
        ("d/_*.txt", ["d/_a.txt"]),
        ("d/README.txt", ["d/README.txt"]),
        ("v[2]/*.txt", ["v[2]/e.txt"]),
        ("v[2]", ["v[2]/e.txt"]),
    ],
)
def test_globs_and_names_that_look_like_them(entry, expected):
    make("top.txt", "d/a1.txt", "d/a[1].txt", "d/_a.txt", "d/README.txt", "v[2]/e.txt")
    make("d/2024/b.txt", "d/2024/x/c.txt")
    assert found(entry) == expected


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("d/*.parquet", "no file matches"),
        ("nowhere/*", "no file matches"),
        ("nowhere", "no such file"),
        ("about", "the folder holds no data; left out as not data: README.md"),
        ("broken", "cannot be read: .*broken/a.txt"),
    ],
)
def test_a_name_that_leads_to_no_data_is_refused(entry, problem):
    make("d/a.txt", "about/README.md", "broken/b.txt")
    Path("broken/a.txt").symlink_to("gone")
    with pytest.raises(InputError, match=problem):
        list_shards(entry)


def test_stray_files_are_refused_until_a_glob_names_the_shards():
    make("d/a.jsonl", "d/stats.json", "e/a.csv", "f/news.en-00001-of-2", "f/wiki_00")
    for entry, problem in [("d", "a.jsonl, stats.json"), ("d/*", "kinds"), ("e", "a.csv is not")]:
        with pytest.raises(InputError, match=f"{problem}.* with a glob"):
            list_shards(entry)
    assert found("d/*.jsonl") + found("e/*.csv") == ["d/a.jsonl", "e/a.csv"]
    assert len(found("f")) == 2


def test_a_table_with_a_log_is_refused_until_a_glob_names_the_shards():
    make("d/t/old.parquet", "d/t/new.parquet", "d/t/_delta_log/0.json")
    for entry in ("d", "d/t", "d/t/*"):
        with pytest.raises(InputError, match=r"Delta or Hudi table.* with a glob"):
            list_shards(entry)
    assert found("d/t/n*.parquet") == ["d/t/new.parquet"]


@pytest.mark.parametrize("name", ["a.jsonl-00001-of-00002", "a.jsonl.01.gz", "a.json.aa"])
def test_records_are_not_taken_for_text_until_they_are_renamed(name):
    make(f"d/{name}")
    with pytest.raises(InputError, match=r"read as plain text. Rename .* to end in \.json"):
        list_shards("d/*")
    Path("d", name).rename(f"d/{name}.jsonl")
    assert len(found("d")) == 1


def test_a_question_mark_in_a_local_name_hides_no_format():
    Path("why?.jsonl").write_text('{"text": "a"}\n')
    assert [row.value for row in read_rows("why?.jsonl", "utf-8", ["text"])] == [{"text": "a"}]


def test_parquet_rows_are_plain_python():
    chat = [{"role": "user", "content": "é"}, {"role": "assistant", "content": None}]
    rows = [{"text": str(n), "messages": chat if n % 2 else None} for n in range(600)]
    pq.write_table(pa.Table.from_pylist([row | {"id": 1} for row in rows]), "a.pq", 250)
    read = list(read_rows("a.pq", "utf-8", ["text", "messages", "prompt"]))
    assert read == [(f"a.pq, row {n}", row) for n, row in enumerate(rows, 1)]
    assert next(read_rows("a.pq", "utf-8", ["txet"])).value.keys() == {"text", "messages", "id"}
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), "none.parquet")
    assert not list(read_rows("none.parquet", "utf-8", ["text"]))


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_parquet_is_read_alike_however_it_holds_text_and_messages(kind):
    rows = [{"text": f"é{n}", "messages": [{"role": f"{n}", "content": "é"}]} for n in range(5)]
    for message in (pa.struct({"role": kind, "content": kind}), pa.map_(pa.string(), kind)):
        schema = pa.schema({"text": kind, "messages": pa.large_list(message)})
        pq.write_table(pa.Table.from_pylist(rows, schema), "a.pq", row_group_size=2)
        assert [row.value for row in read_rows("a.pq", "utf-8", ["text", "messages"])] == rows


def test_parquet_given_for_text_is_not_blamed_on_its_encoding():
    pq.write_table(pa.table({"text": ["a"]}), "a.pq")
    with pytest.raises(InputError, match="only causal_lm reads a corpus in Parquet"):
        list(read_text("a.pq", "utf-8"))


def test_bad_parquet_is_named_by_row():
    texts = pa.array([b"fine"] * 299 + [b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 300: not valid Parquet"):
        list(read_rows("a.parquet", "utf-8", ["text"]))
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"a\.parquet, row 1: not valid Parquet"):
        list(read_rows("a.parquet", "utf-8", ["text"]))
