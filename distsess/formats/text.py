"""The lines of text files, and the rows of JSON Lines and Parquet, read as a stream."""

import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from distsess.errors import InputError
from distsess.formats.conversion import Conversion, convert
from distsess.formats.lines import extension, read_lines
from distsess.formats.shards import JSON_LINES, PARQUET, Shard

MAX_TEXT_LINE = 250_000_000
"""Some corpora are one line: text8 has 100,000,000 characters."""


def read_text(uri: str, encoding: str) -> Iterator[str]:
    """Each line, blank ones included."""
    advice = f"save it as {encoding}, or train with task.encoding set, such as to cp1252 or utf-16"
    if extension(uri) in PARQUET:
        advice = "this takes text, and only causal_lm reads a corpus in Parquet"
    return read_lines(uri, encoding, advice, MAX_TEXT_LINE)


def composed(text: str) -> str:
    """An accent is the same whether or not it was saved apart from its letter."""
    return unicodedata.normalize("NFC", text)


def split_words(line: str) -> list[str]:
    return composed(line).split()


def count_words(shards: Sequence[Shard], encoding: str) -> tuple[Counter[str], int]:
    """How often each word occurs, and the number of sentences. Counted once for each content."""
    conversions = [
        Conversion(shard, "word-counts-1", encoding, partial(_count, shard, encoding), _counted)
        for shard in shards
    ]
    total: Counter[str] = Counter()
    sentences = 0
    for _, (counts, some) in convert(conversions, "Counting words"):
        total.update(counts)
        sentences += some
    return total, sentences


def _count(shard: Shard, encoding: str, folder: Path) -> None:
    counts: Counter[str] = Counter()
    sentences = 0
    for line in read_text(shard.uri, encoding) if shard.size else ():
        words = split_words(line)
        counts.update(words)
        sentences += bool(words)
    (folder / "counts.json").write_text(json.dumps([counts, sentences]))


def _counted(folder: Path) -> tuple[dict[str, int], int]:
    counts, sentences = json.loads((folder / "counts.json").read_text())
    return counts, sentences


def is_json_lines(uri: str) -> bool:
    return extension(uri) in JSON_LINES


class Row(NamedTuple):
    place: str
    """Its file, and its line or row there."""
    value: str | dict[str, Any]
    """A line of text, which is empty for a blank line, or a record."""


def read_rows(uri: str, encoding: str, columns: Collection[str]) -> Iterator[Row]:
    """A record has at least those of `columns` that the file gives it."""
    if extension(uri) in PARQUET:
        from distsess.formats.parquet import read_records  # slow to import

        for number, record in enumerate(read_records(uri, columns), 1):
            yield Row(f"{uri}, row {number}", record)
        return
    as_json = is_json_lines(uri)
    for number, line in enumerate(read_text(uri, encoding), 1):
        text, place = line.strip(), f"{uri}, line {number}"
        yield Row(place, _record_in(text, place) if text and as_json else text)


def _record_in(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{place}: expected one JSON object on each line: {cause}") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected one JSON object on each line")
    return record
