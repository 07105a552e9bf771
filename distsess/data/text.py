"""Text files with one sentence a line, read as a stream."""

import gzip
import io
import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from distsess import files
from distsess.errors import InputError, suggestion


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError("expected an encoding such as utf-8, cp1252 or utf-16") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]

_ADVICE = "save the file as {0}, or train with task.encoding set, such as to cp1252 or utf-16"


def read_lines(uri: str, encoding: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, blank ones included. A name ending in .gz means gzip."""
    opener = gzip.open if uri.lower().endswith(".gz") else open
    advice = _ADVICE.format(encoding)
    number = 0
    try:
        with opener(files.local_copy(uri), "rt", encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise InputError(f"{uri}, line {number}: text holds no zero bytes; {advice}")
                yield number, line.removeprefix("\ufeff").removesuffix("\n")
    except UnicodeDecodeError as error:
        # Decoding runs a block ahead of the lines that were handed out.
        number += len(error.object[: error.start + 1].splitlines())
        found = f"byte 0x{error.object[error.start]:02x} is not {encoding}"
        raise InputError(f"{uri}, line {number}: {found}; {advice}") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{uri}: cannot be read: {error}") from None


def split_words(line: str) -> list[str]:
    """Splits at any white space. An accent is the same whether or not it was saved composed."""
    return unicodedata.normalize("NFC", line).split()


def count_words(uri: str, encoding: str) -> tuple[Counter[str], int]:
    """How often each word occurs, and the number of sentences. Counted once for each content."""

    def count(folder: Path) -> None:
        counts: Counter[str] = Counter()
        sentences = 0
        for _, line in read_lines(uri, encoding):
            words = split_words(line)
            counts.update(words)
            sentences += bool(words)
        (folder / "counts.json").write_text(json.dumps([counts, sentences]))

    folder = files.cached("word-counts-1", [files.digest(uri), encoding], count)
    counts, sentences = json.loads((folder / "counts.json").read_text())
    return Counter(counts), sentences


def is_json_lines(uri: str) -> bool:
    return uri.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def read_documents(uri: str, encoding: str, field: str) -> Iterator[str]:
    """The text of each line, or in JSON Lines its `field`. A blank line gives an empty string."""
    as_json = is_json_lines(uri)
    for number, line in read_lines(uri, encoding):
        text = line.strip()
        yield _text_in(text, field, f"{uri}, line {number}") if text and as_json else text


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
