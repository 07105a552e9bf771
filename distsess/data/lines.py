"""The lines of a text file, which may be compressed."""

import codecs
import io
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated

import pyarrow as pa
from pydantic import AfterValidator

from distsess import files
from distsess.errors import InputError

MAX_LINE = 16_000_000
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
    name = PurePosixPath(uri.partition("?")[0].lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSIONS else name).suffix


def read_lines(uri: str, encoding: str, advice: str, longest: int = MAX_LINE) -> Iterator[str]:
    """Each line, ending in a newline whichever kind the file has.

    `advice` is for a file that is not text in this encoding.
    """
    path, number = files.local_copy(uri), 1
    try:
        stream = pa.input_stream(path, _COMPRESSIONS.get(path.suffix.lower()))
        with io.TextIOWrapper(stream, encoding) as file:
            while line := file.readline(longest + 1):
                if len(line) > longest:
                    problem = f"longer than the limit of {longest:,} characters"
                    raise InputError(f"{uri}, line {number}: {problem}")
                if "\0" in line:  # as in UTF-16, whose ASCII would pass for UTF-8
                    raise UnicodeError
                yield line.removeprefix("\ufeff")  # joined files have one at each seam
                number += 1
    except UnicodeError as error:
        problem = f"not {encoding} text"
        if isinstance(error, UnicodeDecodeError):  # the decoder runs a block ahead of the lines
            number += len(error.object[: error.start + 1].splitlines()) - 1
            problem = f"byte 0x{error.object[error.start]:02x} is {problem}"
        raise InputError(f"{uri}, line {number}: {problem}; {advice}") from None
    except OSError as error:
        raise InputError(f"{uri}: cannot be read: {error}") from None
