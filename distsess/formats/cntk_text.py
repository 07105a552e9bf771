"""CNTK text: `7 |word 3:1 |# a comment |tag 0 1`, with streams, widths and sparsity inferred."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from distsess.errors import InputError
from distsess.formats.cells import parse_numbers, parse_pairs
from distsess.formats.columns import (
    CHUNK_BYTES,
    CHUNK_VALUES,
    MAX_COLUMNS,
    MAX_DENSE_WIDTH,
    Chunk,
    Column,
    Fault,
    first,
    starts_of,
    warn_once,
)
from distsess.formats.lines import TEXT_COST
from distsess.formats.memory import TRIFLE, check_room
from distsess.formats.source import Source

_NUMBER = r"[-+]?[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?"
_SEQUENCE_ID = re.compile(r"[0-9]{1,20}")
_FIELD_COST = 400  # the bytes that hold one stream of one line, beside its text
_PADDED_COST = 40  # the bytes for one dense value, with the copies that standardising it makes

Line = tuple[int, dict[str, str]]
"""A line's number, and the text of each stream on it."""


@dataclass
class _Fields:
    """The steps of one stream in a chunk."""

    texts: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)


def read_cntk_text(source: Source) -> Iterator[Chunk]:
    widths: dict[str, int] = {}  # of each stream that has shown a value; 0 for a sparse one
    streams: dict[str, _Fields] = defaultdict(_Fields)
    places: list[int] = []
    size = characters = 0

    def chunk() -> Chunk:
        parsers = {
            name: partial(_stream, source, name, fields, widths.get(name, 0), places)
            for name, fields in streams.items()
        }
        return Chunk(source.path, "line", np.array(places), parsers)

    for sequence in _sequences(source):
        for number, texts in sequence:
            for name, text in texts.items():
                if name not in widths and text:
                    widths[name] = 0 if ":" in text else source.dimension(name) or len(text.split())
                fields = streams[name]
                fields.texts.append(text)
                fields.lines.append(number)
                fields.samples.append(len(places))
                size += widths.get(name) or 1 + text.count(":")
                characters += len(text)
        if len(streams) > MAX_COLUMNS:
            raise InputError(f"{source.path}: more than the limit of {MAX_COLUMNS:,} streams")
        places.append(sequence[0][0])
        if size >= CHUNK_VALUES or characters >= CHUNK_BYTES:
            yield chunk()
            streams, places, size, characters = defaultdict(_Fields), [], 0, 0
    if places:
        yield chunk()


def _sequences(source: Source) -> Iterator[list[Line]]:
    sequence: list[Line] = []
    current: int | None = None  # stays None if the first line has no id: all ids are then ignored
    size = checked = 0
    for number, line in enumerate(source.lines(), 1):
        try:
            given, texts = _split(line)
        except ValueError as error:
            raise InputError(f"{source.path}, line {number}: {error}") from None
        if not texts:
            continue
        if not sequence:
            current = given
        elif current is None or given not in (None, current):
            yield _checked(sequence, source.path)
            sequence, current = [], None if current is None else given
            size = checked = 0
        sequence.append((number, texts))
        size += TEXT_COST * len(line) + _FIELD_COST * len(texts)
        if size > checked + TRIFLE:
            check_room(size, f"{source.path}, line {sequence[0][0]}: the sequence that starts here")
            checked = size
    if sequence:
        yield _checked(sequence, source.path)


def _split(line: str) -> tuple[int | None, dict[str, str]]:
    head, *fields = line.split("|")
    if (head := head.strip()) and not (fields and _SEQUENCE_ID.fullmatch(head)):
        raise ValueError(f"expected |name, or a sequence id and then |name, not {head[:40]!r}")
    texts = {}
    for text in fields:
        if text.startswith("#"):
            continue
        if not text[:1].strip():
            raise ValueError("expected a stream's name right after the bar")
        name, *rest = text.split(maxsplit=1)
        if name in texts:
            raise ValueError(f"the stream {name[:40]!r} is on this line twice")
        texts[name] = rest[0] if rest else ""
    return int(head) if head else None, texts


def _checked(sequence: list[Line], path: str) -> list[Line]:
    if len(sequence) > 1 and not set(sequence[0][1]).intersection(*(t for _, t in sequence)):
        problem = "no stream is on every line of the sequence that starts here"
        raise InputError(f"{path}, line {sequence[0][0]}: {problem}")
    return sequence


def _stream(source: Source, name: str, fields: _Fields, width: int, places: list[int]) -> Column:
    def fault(step: int, problem: str) -> InputError:
        return InputError(f"{source.path}, line {fields.lines[step]}: {name}: {problem}")

    lengths = np.bincount(fields.samples, minlength=len(places))
    if (sample := first(lengths == 0)) is not None:
        raise InputError(f"{source.path}, line {places[sample]}: the stream {name!r} is missing")
    if width:
        values = _dense(source, name, fields.texts, width, fault)
    else:
        values = parse_pairs(fields.texts, _NUMBER, source.dimension(name), fault)
    return Column(values, starts_of(lengths) if lengths.max() > 1 else None)


def _dense(source: Source, name: str, texts: list[str], width: int, fault: Fault) -> Any:
    if width > MAX_DENSE_WIDTH:
        raise fault(0, f"wider than the limit of {MAX_DENSE_WIDTH:,} dense values")
    given, starts = parse_numbers(texts, _NUMBER, fault)
    counts, declared = np.diff(starts), source.dimension(name)
    origin = "reader.dimensions" if declared else "its first line (or set reader.dimensions)"
    if (step := first(counts > width)) is not None:
        raise fault(step, f"{counts[step]} values, but the width is {width} by {origin}")
    if not declared and (step := first(counts < width)) is not None:
        padded = fault(step, f"{counts[step]} of {width} values; the rest are zeros")
        warn_once(source.path, name, padded)
    size = _PADDED_COST * len(texts) * width
    check_room(size, f"{source.path}: {name}: padding to {width:,} values")
    values = np.zeros((len(texts), width))
    values[np.arange(width) < counts[:, None]] = given
    return values
