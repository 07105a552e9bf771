"""The rows of a CSV file, and whether its quotation marks enclose cells or are only text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import dropwhile, islice

from distsess.errors import InputError
from distsess.formats.columns import warn_once
from distsess.formats.lines import MAX_LINE, TEXT_COST
from distsess.formats.memory import check_room
from distsess.formats.source import Source

Record = tuple[int, list[str]]
"""A row's first line, and its cells."""

AS_TEXT = "if quotation marks are ordinary text in this file, set reader.quotes to false"
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 1_000_000
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


class QuoteError(InputError):
    pass


def records(source: Source, delimiter: str, quotes: bool, above: int) -> Iterator[Record]:
    """The rows that are not blank. Python's reader is strict about quotes, and counts lines."""
    line, size = above + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for text in islice(source.lines(), above, None):
            if size and (size + len(text)) // _SAMPLE_CHARACTERS > size // _SAMPLE_CHARACTERS:
                check_room(TEXT_COST * size, f"{source.path}, line {line}: the row")
            size += len(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(
        lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line, size = above + reader.line_num + 1, 0
    except csv.Error as error:
        cause = str(error).replace("\t", r"\t")
        problem = f"a quote is misplaced or never closed ({cause}); mend the line, or {AS_TEXT}"
        raise QuoteError(f"{source.path}, line {line}: {problem}") from None


def sample(source: Source, delimiter: str, quotes: bool) -> list[Record]:
    """The first rows. Quotes that only make sense under another delimiter cut it short."""
    rows: list[Record] = []
    size = 0
    try:
        for row in records(source, delimiter, quotes, source.skip_lines or 0):
            rows.append(row)
            size += sum(map(len, row[1])) + len(row[1])
            if len(rows) >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and len(rows) > 2):
                break
    except QuoteError:
        pass
    return rows


def usual_width(rows: list[Record]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_number(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip()))


def is_plain_tsv(source: Source, titled: bool) -> bool:
    """Whether the file is a table of tabs only if quotation marks are text, as TSV has it."""
    width = usual_width(sample(source, "\t", quotes=False))
    if width < 2 or not any('"' in line for line in source.lines()):
        return False
    if not _may_be_plain(source, "\t", width, titled):
        return False
    rows = records(source, "\t", True, source.skip_lines or 0)
    if_quoted = usual_width(sample(source, "\t", quotes=True))
    try:
        return any(len(cells) != if_quoted for _, cells in rows if "\t" in "".join(cells))
    except QuoteError:
        return True


def _may_be_plain(source: Source, delimiter: str, width: int, titled: bool = True) -> bool:
    """Each line is a whole row, and nothing shows the hand of a program that quotes cells."""
    rows: Iterable[Record] = records(source, delimiter, False, source.skip_lines or 0)
    if titled:
        rows = dropwhile(lambda row: len(row[1]) != width, rows)
    lead = 0  # of rows with a quoted cell over the others
    for _, cells in rows:
        quoted = [cell[1:-1] for cell in cells if '"' in cell and _is_quoted(cell)]
        if len(cells) != width or any('""' in inside for inside in quoted):
            return False
        lead += 1 if quoted else -1
    return lead < 0


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


class StrayQuotes:
    """Two stray marks, such as in `"Big Bear` and `5"`, would make the rows between one cell."""

    def __init__(self, source: Source, delimiter: str, rows: list[Record]) -> None:
        self._source, self._delimiter, self._width = source, delimiter, usual_width(rows)
        self._edges = [Counter(self._shape(cells[at]) for _, cells in rows) for at in (0, -1)]

    def check(self, line: int, cells: list[str]) -> None:
        """Refuses a row that may as well be several, and warns of one that is less likely to be."""
        text = self._delimiter.join(cells)
        if "\n" not in text:
            return
        parts = [part.split(self._delimiter) for part in text.split("\n") if part.strip()]
        whole = sum(len(part) == self._width for part in parts)
        if whole < 2 or 2 * whole <= len(parts):
            return
        last = line + text.count("\n")
        doubt = InputError(
            f"{self._source.path}, line {line}: a quotation mark joins lines {line} to {last} into "
            f"one row, though they could be rows of their own; {AS_TEXT}, and otherwise to true"
        )
        likely = len(cells) != self._width or self._look_like_rows(parts[1][0], parts[0][-1])
        if likely and self._could_be_plain:
            raise doubt
        if likely or self._could_be_plain:
            warn_once(self._source.path, "", doubt)

    @cached_property
    def _could_be_plain(self) -> bool:
        return _may_be_plain(self._source, self._delimiter, self._width)

    def _look_like_rows(self, *seam: str) -> bool:
        """By the text after and before a line break, which would be a first and a last cell."""
        pairs = list(zip(map(self._shape, seam), self._edges, strict=True))
        if any(shape not in ("0", "") and 2 * seen["0"] >= seen.total() for shape, seen in pairs):
            return False  # a word in a column of numbers
        has_tabs = self._delimiter == "\t" and self._width > 1  # prose has commas, but few tabs
        return has_tabs or any(shape and shape in seen for shape, seen in pairs)

    def _shape(self, cell: str) -> str:
        """All numbers are alike, and so are ids such as `a7` and `a12`."""
        cell = cell.strip().lower()
        if cell in map(str.lower, self._source.missing):
            return ""
        return "0" if is_number(cell) else re.sub(r"\d+", "0", cell)
