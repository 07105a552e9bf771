"""Text files with one sentence a line, read as a stream."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from distsess import files
from distsess.errors import InputError, suggestion
from distsess.formats.lines import extension, read_lines
from distsess.formats.memory import check_room

MAX_TEXT_LINE = 250_000_000
"""Some corpora are one line: text8 has 100,000,000 characters."""
_TOKENIZER_COST = 300
"""The bytes that a Hugging Face tokenizer may take for each of UTF-8. It aborts without them."""


def read_text(uri: str, encoding: str) -> Iterator[str]:
    """Each line, blank ones included."""
    advice = f"save it as {encoding}, or train with task.encoding set, such as to cp1252 or utf-16"
    return read_lines(uri, encoding, advice, MAX_TEXT_LINE)


def composed(text: str) -> str:
    """An accent is the same whether or not it was saved apart from its letter."""
    return unicodedata.normalize("NFC", text)


def split_words(line: str) -> list[str]:
    return composed(line).split()


def count_words(uri: str, encoding: str) -> tuple[Counter[str], int]:
    """How often each word occurs, and the number of sentences. Counted once for each content."""

    def count(folder: Path) -> None:
        counts: Counter[str] = Counter()
        sentences = 0
        for line in read_text(uri, encoding):
            words = split_words(line)
            counts.update(words)
            sentences += bool(words)
        (folder / "counts.json").write_text(json.dumps([counts, sentences]))

    folder = files.cached("word-counts-1", [files.digest(uri), encoding], count)
    counts, sentences = json.loads((folder / "counts.json").read_text())
    return Counter(counts), sentences


def is_json_lines(uri: str) -> bool:
    return extension(uri) in (".jsonl", ".ndjson", ".json")


def read_documents(uri: str, encoding: str, field: str) -> Iterator[str]:
    """The text of each line, or in JSON Lines its `field`. A blank line gives an empty string."""
    as_json = is_json_lines(uri)
    for number, line in enumerate(read_text(uri, encoding), 1):
        text, place = line.strip(), f"{uri}, line {number}"
        text = _text_in(text, field, place) if text and as_json else text
        check_room(_TOKENIZER_COST * len(text.encode()), f"{place}: tokenising so long a text")
        yield text


def _text_in(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{place}: expected one JSON object on each line: {cause}") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected one JSON object on each line")
    if field not in record:
        raise InputError(f"{place}: no key {field!r} (task.field); {suggestion(field, record)}")
    text = record[field]
    if not isinstance(text, str):
        raise InputError(f"{place}: expected text under {field!r} (got {repr(text)[:80]})")
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"{place}: the text holds half of a surrogate pair, as if cut short")
    return text
