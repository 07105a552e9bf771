"""Table files for tests, built from the formats' descriptions and not with the product's code."""

import struct

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from distsess.formats.cells import numbers
from distsess.formats.formats import read_chunks
from distsess.formats.source import Source

SEEDED = settings(
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@st.composite
def mistyped(draw, texts, slips):
    """A valid text with one slip in it. Random text is almost never valid, and tests little."""
    text = draw(texts)
    at = draw(st.sampled_from(range(len(text) + 1)))
    return text[:at] + draw(st.sampled_from(slips)) + text[at + draw(st.integers(0, 1)) :]


def lines_of(*lines):
    return st.lists(st.sampled_from(lines), min_size=2, max_size=4).map("\n".join)


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def read_all(path, numeric=(), **options):
    """Each stream as a list with one entry for each sample."""
    table = {}
    for chunk in read_chunks(Source(path=str(path), **options)):
        for name in chunk.columns:
            column = numbers(chunk, name) if name in numeric else chunk[name]
            values = column.values.toarray() if column.is_sparse else column.values
            rows = values.tolist()
            if column.starts is not None:
                rows = [rows[a:b] for a, b in zip(column.starts, column.starts[1:], strict=False)]
            table.setdefault(name, []).extend(rows)
    return table


def _entries(rows, real):
    pairs = [(index, value) for row in rows for index, value in enumerate(row) if value]
    layout = f"<i{len(pairs)}{real}{len(pairs)}i"
    return struct.pack(layout, len(pairs), *(v for _, v in pairs), *(i for i, _ in pairs))


def cntk_binary(features, labels, block_rows, real="f"):
    """`features` and `labels` map names to lists of dense rows."""
    rows = len(next(iter(features.values())))
    blocks = []
    for start in range(0, rows, block_rows):
        part = slice(start, start + block_rows)
        block = struct.pack("<i", min(block_rows, rows - start))
        for matrix in features.values():
            starts = np.cumsum([0, *np.count_nonzero(matrix[part], axis=1)])
            block += _entries(matrix[part], real) + struct.pack(f"<{len(starts)}i", *starts)
        for matrix in labels.values():
            block += b"".join(struct.pack(f"<{len(row)}{real}", *row) for row in matrix[part])
        blocks.append(block)
    header = struct.pack("<qqii", rows, len(blocks), len(features), len(labels))
    for name, matrix in (features | labels).items():
        header += struct.pack(f"<i{len(name)}si", len(name), name.encode(), len(matrix[0]))
    return header + _indexed(blocks)


def dssm_binary(rows, real="f"):
    header = struct.pack("<qiq", len(rows), len(rows[0]), np.count_nonzero(rows))
    return header + _indexed([_entries([row], real) for row in rows])


def _indexed(parts):
    offsets = np.cumsum([0, *map(len, parts)])[:-1]
    return struct.pack(f"<{len(parts)}q", *offsets) + b"".join(parts)
