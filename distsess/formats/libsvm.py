"""LibSVM text, as the columns `label` and `features`."""

import re
from collections.abc import Iterator

import numpy as np

from distsess.errors import InputError
from distsess.formats.cells import NUMBER, parse_numbers, parse_pairs
from distsess.formats.columns import CHUNK_BYTES, CHUNK_VALUES, Chunk, Column
from distsess.formats.source import Source

_LINE = re.compile(r"(?:([^\s:]+)(?:\s+|$))?(?:qid:\S+\s*)?(.*)")


def read_libsvm(source: Source) -> Iterator[Chunk]:
    rows: list[tuple[int, str, str]] = []
    size = characters = 0
    for number, line in enumerate(source.lines(), 1):
        if (text := line.partition("#")[0].strip()) and (parts := _LINE.match(text)):
            rows.append((number, parts[1] or "", parts[2]))
            size += 1 + text.count(":")
            characters += len(text)
        if size >= CHUNK_VALUES or characters >= CHUNK_BYTES:
            yield _chunk(source, rows)
            rows, size, characters = [], 0, 0
    if rows:
        yield _chunk(source, rows)


def _chunk(source: Source, rows: list[tuple[int, str, str]]) -> Chunk:
    lines, labels, pairs = map(list, zip(*rows, strict=True))

    def fault(row: int, problem: str) -> InputError:
        return InputError(f"{source.path}, line {lines[row]}: {problem}")

    def label() -> Column:
        given, starts = parse_numbers(labels, NUMBER, fault)
        values = np.full((len(rows), 1), np.nan)
        values[np.diff(starts) > 0, 0] = given
        return Column(values)

    def features() -> Column:
        return Column(parse_pairs(pairs, NUMBER, source.dimension("features"), fault))

    return Chunk(source.path, "line", np.array(lines), {"label": label, "features": features})
