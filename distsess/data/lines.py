"""The lines of a table in text, which may be compressed."""

import io
from collections.abc import Generator

import pyarrow as pa

from distsess import files
from distsess.data.source import Source
from distsess.errors import InputError

MAX_LINE = 16_000_000


def read_lines(source: Source) -> Generator[str, None, None]:
    """Each line, ending in a newline whichever kind the file has."""
    encoding = "utf-8-sig" if source.encoding == "utf-8" else source.encoding
    path, number = files.local_copy(source.path), 1
    advice = "save it as UTF-8, or set reader.encoding (such as cp1252 or utf-16) or reader.format"
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding) as file:
            while line := file.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    problem = f"longer than the limit of {MAX_LINE:,} characters"
                    raise InputError(f"{source.path}, line {number}: {problem}")
                if "\0" in line:
                    raise UnicodeError
                yield line
                number += 1
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # the decoder runs ahead of the lines
            number += error.object.count(b"\n", 0, error.start)
        problem = f"not {source.encoding} text; {advice}"
        raise InputError(f"{source.path}, line {number}: {problem}") from None
    except OSError as error:
        raise InputError(f"{source.path}, line {number}: cannot be read: {error}") from None
