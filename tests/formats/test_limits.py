"""Small files that expand beyond memory or the disk."""

import bz2
import errno
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distsess import files
from distsess.errors import InputError
from distsess.formats import arrays, cntk_text, csv_reader, libsvm, lines, memory, parquet
from distsess.formats.formats import read_chunks
from distsess.formats.matrices import Matrices
from distsess.formats.source import Source
from tests.support.tables import read_all, saved
from tests.support.text import cached_sequences, count_words

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
UNDER_A_CAP = """
import json, resource, sys, psutil
from distsess.formats import formats, shards, source, text, vocabulary
from distsess.errors import InputError
from tests.support.text import read_documents

readers = {
    "txt": lambda path: text.count_words(shards.list_shards(path), "utf-8"),
    "jsonl": lambda path: list(read_documents(path, "utf-8", "text")),
    "words": lambda path: vocabulary.read_vocabulary(path, "words", "utf-8"),
}
table = lambda path: sum(map(len, formats.read_chunks(source.Source(path=path))))
cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        readers.get(path.split(".")[-2], table)(path)
    except InputError as error:
        print(json.dumps(str(error)))
"""


def expanding(path, start, unit, megabytes):
    """Compressed parts may simply be joined."""
    compress = COMPRESS[path.suffix[1:]]
    return saved(path, compress(start) + compress(unit * (10**6 // len(unit))) * megabytes)


@pytest.mark.cluster
def test_a_line_or_row_too_long_for_memory_is_refused(tmp_path):
    cases = {  # most are within the fixed limits, and fail only by what they become
        "t.txt.gz": (b"a\n", b"ab ", 100),
        "t.txt.bz2": (b"a\n", b"ab ", 5000),
        "t.txt.zst": (b"a\n", "\U0001f600".encode(), 900),
        "t.jsonl.gz": (b'{"text": "a"}\n[', b"[],", 100),
        "document.jsonl.gz": (b'{"text": "a"}\n{"text": "' + b"a" * 10**6 + b'"}', b"\n", 0),
        "t.words.gz": (b"a\n", b"ab ", 100),
        "t.csv.gz": (b"a,b\n", b"ab,", 15),
        "t.svm.gz": (b"1 1:1\n", b"1:1 ", 5000),
        "t.ctf.gz": (b"|a 1\n|a ", b"11 ", 15),
        "row.csv.gz": (b"a,b\n", b'"ab\nab",' + b"ab," * 50, 5000),
        "sequence.ctf.gz": (b"0 |a 1\n", b"1 |a 1 2 3 4 5 6 7 8 9 10\n", 5000),
    }
    paths = [expanding(tmp_path / name, *case) for name, case in cases.items()]
    command = [sys.executable, "-c", UNDER_A_CAP, *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    for path, message in zip(paths, map(json.loads, done.stdout.splitlines()), strict=True):
        assert message.startswith(f"{path}, line 2: ") and "memory" in message


def test_a_refused_line_is_read_once_it_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "free_memory", lambda: 4_000_000)
    with pytest.raises(InputError, match=r"line 1: .* 4 MB of free memory .* split it"):
        count_words(saved(tmp_path / "a.txt", "ab " * 100_000), "utf-8")
    halves = saved(tmp_path / "b.txt", ("ab " * 50_000 + "\n") * 2)
    assert count_words(halves, "utf-8") == ({"ab": 100_000}, 2)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    saved(tmp_path / "memory.max", "max\n")
    assert memory.free_memory() > 0
    saved(tmp_path / "memory.max", "1000\n")
    assert memory.free_memory() == 0


WORD = "1" * 1000


def write_long_values(path):
    if path.suffix == ".npz":
        np.savez_compressed(path, a=[WORD] * 100)
    elif path.suffix == ".parquet":  # short values first, and one long one that is stored once
        column = [[word] if path.stem == "lists" else word for word in ["a"] * 50 + [WORD] * 50]
        pq.write_table(pa.table({"a": column}), path, row_group_size=50)
    else:
        line = {".csv": "1,{}\n", ".svm": "1 1:{}\n", ".ctf": "|a {}\n"}[path.suffix]
        saved(path, line.format(WORD) * 100)
    return str(path)


@pytest.mark.parametrize("name", ["t.csv", "t.svm", "t.ctf", "t.npz", "t.parquet", "lists.parquet"])
def test_a_chunk_is_bounded_by_its_expanded_bytes(tmp_path, monkeypatch, name):
    for module in (arrays, cntk_text, csv_reader, libsvm, parquet):
        monkeypatch.setattr(module, "CHUNK_BYTES", 10 * len(WORD))
    sizes = list(map(len, read_chunks(Source(path=write_long_values(tmp_path / name)))))
    assert sum(sizes) == 100 and max(sizes) <= 10


@pytest.mark.parametrize(("word", "probes"), [("a", 0), (WORD, 10)], ids=["short", "long"])
def test_a_row_group_is_probed_once_and_only_if_it_may_be_large(
    tmp_path, monkeypatch, word, probes
):
    columns = {f"text.{at}": [word] * 100 for at in range(5)}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=10)
    readers, read = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *a, **k: readers.append(1) or read(*a, **k)
    )
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 100 * len(WORD))
    sizes = list(map(len, read_chunks(Source(path=str(tmp_path / "t.parquet")))))
    assert len(readers) == probes + 1
    assert sum(sizes) == 100 and max(sizes) * 5 * len(word) <= parquet.CHUNK_BYTES


def test_what_expands_beyond_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 10**7)
    pq.write_table(pa.table({"a": ["a" * 5_000_000]}), tmp_path / "t.parquet", compression="zstd")
    with h5py.File(tmp_path / "chunk.h5", "w") as file:
        file.create_dataset("a", data=np.zeros(2**21), chunks=2**21, compression="lzf")
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.create_dataset("a", (10**12,), "f4", chunks=(10,))[0] = 1
    saved(tmp_path / "t.ctf", "7 |a 1\n" * 10)
    for name, message in {
        "t.parquet": "a row, once expanded, needs 20 MB of memory, and 10 MB is free",
        "chunk.h5": "a chunk, once expanded, needs 33 MB",
        "hollow.h5": "nearly all of its 4,000,000 MB were never written",
        "t.ctf": "padding to 1,000,000 values needs 400 MB",
    }.items():
        with pytest.raises(InputError, match=message):
            read_all(tmp_path / name, dimensions={"a": 10**6})


def test_an_archive_is_unpacked_only_where_it_fits(tmp_path, monkeypatch):
    path, roomy = write_long_values(tmp_path / "t.npz"), tmp_path / "roomy"
    roomy.mkdir()

    def usage(folder):
        return SimpleNamespace(free=10**9 if Path(folder).parent == roomy else 10**5)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with pytest.raises(InputError, match=r"t\.npz: unpacked, .* set TMPDIR"):
        read_all(path)
    monkeypatch.setenv("TMPDIR", str(roomy))
    monkeypatch.setattr("tempfile.tempdir", None)
    assert read_all(path) == {"a": [WORD] * 100}


@pytest.mark.parametrize("name", ["0.values", "sequences", "counts.json"])
def test_a_full_disk_reaches_the_cache_as_it_is(tmp_path, monkeypatch, name):
    source = Source(path=saved(tmp_path / "t.ctf", "|a 1\n"))
    (tmp_path / name).symlink_to("/dev/full")
    monkeypatch.setattr(files, "digest", str)
    monkeypatch.setattr(files, "known_digest", lambda _: files.sha256_of(tmp_path / "t.ctf"))
    monkeypatch.setattr("distsess.cache.cached", lambda kind, key, build: build(tmp_path))
    with pytest.raises(OSError) as raised:
        if name == "sequences":
            cached_sequences(source.path, None, lambda _: [[1, 2]])
        elif name == "counts.json":
            count_words(source.path, "utf-8")
        else:
            Matrices.of(source, None, ([chunk["a"]] for chunk in read_chunks(source)))
    assert raised.value.errno == errno.ENOSPC
