"""The lines of a text file, which may be compressed."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, TextIO

import pyarrow as pa
from pydantic import AfterValidator

from distsess import files
from distsess.errors import InputError
from distsess.formats.memory import free_memory, megabytes
from distsess.formats.progress import note_share_read

MAX_LINE = 16_000_000
TEXT_COST = 24
"""The bytes that a character may come to once its line is split into short words or cells."""
_SHORT_LINE = 100_000
_BETWEEN_REPORTS = 1_000_000
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("expected an encoding such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


def extension(uri: str) -> str:
    """In lower case, and looking past that of a compression: `a.CSV.gz` has `.csv`."""
    name = PurePosixPath((uri.partition("?")[0] if files.is_remote(uri) else uri).lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSIONS else name).suffix


def read_lines(uri: str, encoding: str, advice: str, longest: int = MAX_LINE) -> Iterator[str]:
    """Each line, ending in a newline whichever kind the file has.

    `advice` is for a file that is not text in this encoding. A line is refused before it is
    whole if it passes `longest`, or would not fit in memory.
    """
    path, number, short = files.local_copy(uri), 1, min(longest, _SHORT_LINE)
    try:
        raw = pa.OSFile(os.fsencode(path))
        stream = pa.input_stream(raw, _COMPRESSIONS.get(path.suffix.lower()))
        size, unreported = raw.size(), 0
        with io.TextIOWrapper(stream, encoding) as file:
            while line := file.readline(short + 1):
                if len(line) > short:
                    line = _long_line(line, file, longest, f"{uri}, line {number}")
                if "\0" in line:  # as in UTF-16, whose ASCII would pass for UTF-8
                    raise UnicodeError
                yield line.removeprefix("\ufeff")  # joined files have one at each seam
                number += 1
                if (unreported := unreported + len(line)) > _BETWEEN_REPORTS:
                    note_share_read(raw.tell() / size)
                    unreported = 0
    except UnicodeError as error:
        problem = f"not {encoding} text"
        if isinstance(error, UnicodeDecodeError):  # the decoder runs a block ahead of the lines
            number += len(error.object[: error.start + 1].splitlines()) - 1
            problem = f"byte 0x{error.object[error.start]:02x} is {problem}"
        raise InputError(f"{uri}, line {number}: {problem}; {advice}") from None
    except OSError as error:
        raise InputError(f"{uri}: cannot be read: {error}") from None


def _long_line(start: str, file: TextIO, longest: int, place: str) -> str:
    free = free_memory()
    most = min(longest, free // TEXT_COST)
    line = start if start.endswith("\n") else start + file.readline(max(0, most + 1 - len(start)))
    if len(line) > longest:
        raise InputError(f"{place}: longer than the limit of {longest:,} characters")
    if len(line) > most:
        raise InputError(
            f"{place}: longer than the {most:,} characters that {megabytes(free)} of free memory "
            "can take; split it into shorter lines"
        )
    return line
