"""How a spreadsheet or a person laid a CSV file out, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from distsess.data.lines import MAX_LINE
from distsess.data.source import Source
from distsess.data.streams import MAX_STREAMS
from distsess.errors import InputError

Record = tuple[int, list[str]]
"""A row's first line, and its cells."""

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 1_000_000
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    names: list[str]
    """One for each column. It is empty for a column to leave out."""
    lines_above: int
    """Before the first row of data."""
    hint: str
    numbered: bool = False


def records(lines: Iterable[str], delimiter: str, path: str, above: int = 0) -> Iterator[Record]:
    """The rows that are not blank. Python's reader is strict about quotes, and counts lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(
        islice(lines, above, None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = f"a quote is misplaced or never closed ({error})"
        raise InputError(f"{path}, line {line}: {problem}") from None


def find_layout(source: Source) -> CsvLayout:
    delimiter, rows = max(
        ((mark, _sample(source, mark)) for mark in source.delimiter or "\t;,|"),
        key=lambda trial: _regularity(trial[1]),
    )
    if not rows:
        next(records(source.lines(), delimiter, source.path), None)  # raises if quotes are why
        raise InputError(f"{source.path}: holds no rows")
    width = _usual_width(rows)
    if width > MAX_STREAMS:
        raise InputError(f"{source.path}: more than the limit of {MAX_STREAMS:,} columns")
    if source.skip_lines is None:
        rows = rows[next((i for i, row in enumerate(rows) if not _is_title(row[1], width)), 0) :]
    line, top = rows[0]
    hint = "No delimiter was found; set reader.delimiter if there is one.\n" if width == 1 else ""
    if isinstance(source.header, list):
        return CsvLayout(delimiter, source.header, line - 1, hint)
    if _is_header(top, rows[1:], source) if source.header is None else source.header:
        names = [" ".join(cell.split()) for cell in top]
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                problem = f"two columns are named {name!r}; if this is not the header, set"
                raise InputError(
                    f"{source.path}, line {line}: {problem} reader.header or reader.skip_lines"
                )
        hint += (
            f"Line {line} is read as the header; if not, set reader.header or reader.skip_lines."
        )
        return CsvLayout(delimiter, names, line + "".join(top).count("\n"), hint)
    while len(top) > 1 and not any("".join(cells[len(top) - 1 :]).strip() for _, cells in rows):
        top = top[:-1]  # every line ends in a delimiter
    hint += (
        f"Line {line} is read as data, so the columns are named 1 to {len(top)}. Use those numbers,"
        " list the names in reader.header, or set it to true if this line is the header."
    )
    return CsvLayout(
        delimiter, [str(i + 1) for i in range(len(top))], line - 1, hint, numbered=True
    )


def _sample(source: Source, delimiter: str) -> list[Record]:
    rows: list[Record] = []
    size = 0
    try:
        for row in records(source.lines(), delimiter, source.path, source.skip_lines or 0):
            rows.append(row)
            size += sum(map(len, row[1])) + len(row[1])
            if len(rows) >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and len(rows) > 2):
                break
    except InputError as error:
        # Quotes that only make sense under another delimiter count against this one.
        if not isinstance(error.__context__, csv.Error):
            raise
    return rows


def _usual_width(rows: list[Record]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _regularity(rows: list[Record]) -> tuple[int, int]:
    """A true delimiter cuts the most rows into the same number of cells, and more than one."""
    width = _usual_width(rows)
    return sum(len(cells) == width > 1 for _, cells in rows), len(rows)


def _is_number(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip()))


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    if cells[0].startswith("#") and len(cells) != width:
        return True
    short = len(cells) < width - 1 or len(filled) == 1 < width - 1 or len(cells) == 1 < width
    return short and not _is_number(filled[0])


def _is_header(top: list[str], below: list[Record], source: Source) -> bool:
    """It is all words, or has a word above numbers, or counts from 0 as pandas does."""
    missing = {"", *map(str.lower, source.missing)}
    words = [i for i, cell in enumerate(top) if not _is_number(cell)]
    for i in words:
        column = [cells[i] for _, cells in below if i < len(cells)]
        numeric = 2 * sum(map(_is_number, column)) > len(column)
        if numeric and top[i].strip().lower() not in missing:
            return True
    numbers = [cell for cell in top if _is_number(cell)]
    return not numbers or (len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))])
