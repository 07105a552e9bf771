"""Text files with one sentence a line, read as a stream."""

import gzip
import io
import json
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from distsess import files
from distsess.errors import InputError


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
