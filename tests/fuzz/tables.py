"""The four table formats: read, compared with a plain reader, encoded, and given to their task."""

import math
import shutil
import struct
from collections import defaultdict
from contextlib import ExitStack, suppress
from itertools import pairwise
from unittest.mock import patch
from zlib import crc32

import numpy as np
from scipy import sparse

from distsess.errors import InputError
from distsess.formats import cntk_binary, cntk_text, libsvm
from distsess.formats.formats import format_of, read_chunks
from distsess.formats.source import Source
from distsess.formats.survey import Survey, fitted_input
from distsess.tasks.dssm import Dssm
from distsess.tasks.tabular import Tabular
from tests.fuzz import references
from tests.fuzz.mutations import LONGEST
from tests.support import tables

DECLARED, TINY_CHUNKS, FLOAT64 = 1, 2, 4
_TASK_ONE_IN = 8  # a task writes to the cache, which takes far longer than the parser
_MOST_STREAMS = 8
X, Y = [[1, 0, 0, 2], [0, 0.5, 0, 0], [0, 0, 0, 0], [-3, 0, 7, 0]], [[1], [0], [0], [1]]
TEXT_WORDS = [
    "1e38",
    "4e38",
    "1e308",
    "1e999",
    "1e-320",
    "nan",
    "inf",
    "99999999",
    "999999",
    "9" * 19,
]
TEXT_WORDS += ["\r\n", "\ufeff", "\u00a0", "\u2028", "\x85", "\x1c", "\u0663", " 3:1", "-0", "+1."]
BINARY_WORDS = [struct.pack("<i", n) for n in (-1, 0, 1, 2, 10**6, 10**8 - 1, 10**8, 2**31 - 1)]
BINARY_WORDS += [struct.pack(f"<{r}", x) for r in "fd" for x in (math.nan, math.inf, 3e38, 1e-44)]


class Table:
    is_tree = False

    def __init__(self, scratch):
        self._path, self._cache = scratch / "table", scratch / "cache"

    def seeds(self):
        variants = (0, DECLARED, TINY_CHUNKS)
        return [bytes([more | own]) + file for own, file in self.files for more in variants]

    def check(self, options, content):
        self._path.write_bytes(content)
        reader = {"format": self.format, "dtype": "float64" if options & FLOAT64 else "float32"}
        if options & DECLARED:
            reader["dimensions"] = dict.fromkeys(["features", "x", "word", "tag"], 12)
        source = Source(path=str(self._path), **reader)
        with ExitStack() as stack:
            if options & TINY_CHUNKS and len(content) < LONGEST // 8:
                for module in (cntk_binary, cntk_text, libsvm):
                    stack.enter_context(patch.object(module, "CHUNK_VALUES", 3))
            with suppress(InputError):
                format_of(Source(path=source.path))
            try:
                chunks = list(read_chunks(source))
            except InputError as error:
                assert str(error).startswith(source.path), "the message does not name the file"
                raise
            names = list(dict.fromkeys(name for chunk in chunks for name in chunk.columns))
            encoders = []  # a task holds them all at once
            for name in names[:_MOST_STREAMS]:
                with suppress(InputError):
                    self._compare(chunks, name, content, "d" if options & FLOAT64 else "f")
                    encoders.append(_fit_and_encode(chunks, name))
            if crc32(content) % _TASK_ONE_IN == 0 or content in (file for _, file in self.files):
                self._take_a_batch(source, names, sum(map(len, chunks)))

    def task(self, source, names):
        return Tabular(train=source, target=names[-1], holdout=0)

    def _compare(self, chunks, name, content, real):
        if all(name in chunk.columns for chunk in chunks):
            found = [sample for chunk in chunks for sample in _samples(chunk[name])]
            expected = getattr(references, self.format)(content, name, real)
            assert list(map(len, found)) == list(map(len, expected)), "other samples or steps"
            for steps, expected_steps in zip(found, expected, strict=True):
                assert all(map(_is_same, steps, expected_steps)), (steps, expected_steps)

    def _take_a_batch(self, source, names, samples):
        shutil.rmtree(self._cache, ignore_errors=True)
        task = self.task(source, names)
        task.prepare()
        data = task.dataset("train")
        assert len(data) == samples
        data.__getitems__([0, samples - 1])


def _samples(column):
    rows = sparse.csr_array(column.values)
    entries = list(zip(rows.indices.tolist(), rows.data.tolist(), strict=True))
    steps = [dict(entries[begin:end]) for begin, end in pairwise(rows.indptr)]
    starts = range(len(steps) + 1) if column.starts is None else column.starts
    return [steps[begin:end] for begin, end in pairwise(starts)]


def _is_same(found, entries):
    """The values of an index that is given several times add up, in no set order."""
    given = defaultdict(list)
    for index, value in entries:
        given[index].append(value)
    for index in found.keys() | given.keys():
        value, parts = found.get(index, 0.0), given[index]
        slack = 1e-12 * sum(map(abs, parts)) if len(parts) > 1 else 0
        if repr(value) != repr(sum(parts)) and not abs(value - sum(parts)) <= slack:
            return False
    return True


def _fit_and_encode(chunks, name):
    survey = Survey(name)
    for chunk in chunks:
        survey.add(chunk)
    fitted = fitted_input(name, [survey], standardize=True)
    for chunk in chunks:
        encoded = fitted.encode(chunk)
        assert encoded.values.shape[1] == fitted.width
        values = encoded.values.data if encoded.is_sparse else encoded.values
        assert np.isfinite(values).all() and (not encoded.is_sparse or (abs(values) <= 1).all())
    return fitted


class CntkText(Table):
    format = "cntk_text"
    words = tuple(word.encode() for word in [*TEXT_WORDS, "|x ", "|tag ", "|#", "\n7 |", "\n8 |"])
    files = (
        (0, b"7 |word 3:1 |# a comment |tag 0 1\n7 |word 0:0.5 9:-1e-2\n8 |word 4:1 |tag 1 0\n"),
        (0, b"|x 1 2.5 -3 |y 1\r\n|y 0 |x 4 5\r\n\r\n|x 1e2 0 0 |y 1\r\n|x |y 0"),
        (0, b"\xef\xbb\xbf0\t|a 1:2 |b 5:1\t|c 0:1\n1 |a |b 2:3 2:4 |c 2:1\n|a 0:1\n"),
    )


class LibSvm(Table):
    format = "libsvm"
    words = tuple(word.encode() for word in [*TEXT_WORDS, "qid:", " # ", "\n1 "])
    files = (
        (0, b"# a title\n+1 qid:3 1:.5 3:2 # first\n\n-1\n2.5\t0:1e2\r\n"),
        (0, b"1 1:1 11:3\n0 2:-4 2:1\n1 5:1e-3\n0 7:2 1:9\n"),
    )

    def task(self, source, names):
        return super().task(source, ["label"])


class CntkBinary(Table):
    format = "cntk_binary"
    words = BINARY_WORDS
    files = (
        (0, tables.cntk_binary({"x": X}, {"y": Y}, 2)),
        (0, tables.cntk_binary({"x": X, "z": X[::-1]}, {"y": [[1, 0], [0, 1]] * 2}, 3)),
        (FLOAT64, tables.cntk_binary({"x": X}, {"w": X, "y": Y}, 4, "d")),
    )


class DssmRows(Table):
    format = "dssm"
    words = BINARY_WORDS
    files = (
        (0, tables.dssm_binary(X)),
        (0, tables.dssm_binary(X[:2])),
        (FLOAT64, tables.dssm_binary(X, "d")),
    )

    def task(self, source, names):
        return Dssm(train=[source, source])
