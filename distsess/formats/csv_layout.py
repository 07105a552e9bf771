"""How a spreadsheet or a person laid a CSV file out, judged from its first lines."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from distsess.errors import InputError
from distsess.formats.csv_records import (
    Record,
    StrayQuotes,
    is_number,
    is_plain_tsv,
    records,
    sample,
    usual_width,
)
from distsess.formats.source import Source
from distsess.formats.streams import MAX_STREAMS


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    quotes: bool
    strays: StrayQuotes | None
    """Checks each row, where quotes are only assumed to enclose cells."""
    names: list[str]
    """One for each column. It is empty for a column to leave out."""
    lines_above: int
    """Before the first row of data."""
    hint: str
    numbered: bool = False


def find_layout(source: Source) -> CsvLayout:
    delimiter, quotes, rows = _dialect(source)
    if not rows:
        next(records(source, delimiter, quotes, 0), None)  # raises if quotes are why
        raise InputError(f"{source.path}: holds no rows")
    width = usual_width(rows)
    if width > MAX_STREAMS:
        raise InputError(f"{source.path}: more than the limit of {MAX_STREAMS:,} columns")
    strays = None
    if quotes and source.quotes is None:
        strays = StrayQuotes(source, delimiter, rows)
        for row in rows:  # also those that will pass for a title or the header
            strays.check(*row)
    layout = partial(CsvLayout, delimiter, quotes, strays)
    if source.skip_lines is None:
        rows = rows[next((i for i, row in enumerate(rows) if not _is_title(row[1], width)), 0) :]
    line, top = rows[0]
    hint = "No delimiter was found; set reader.delimiter if there is one.\n" if width == 1 else ""
    if isinstance(source.header, list):
        return layout(source.header, line - 1, hint)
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
        return layout(names, line + "".join(top).count("\n"), hint)
    while len(top) > 1 and not any("".join(cells[len(top) - 1 :]).strip() for _, cells in rows):
        top = top[:-1]  # every line ends in a delimiter
    hint += (
        f"Line {line} is read as data, so the columns are named 1 to {len(top)}. Use those numbers,"
        " list the names in reader.header, or set it to true if this line is the header."
    )
    return layout([str(i + 1) for i in range(len(top))], line - 1, hint, numbered=True)


def _dialect(source: Source) -> tuple[str, bool, list[Record]]:
    """The delimiter, whether quotation marks enclose cells, and the first rows."""
    marks, quotes = source.delimiter or "\t;,|", source.quotes is not False
    delimiter, rows = max(
        ((mark, sample(source, mark, quotes)) for mark in marks),
        key=lambda trial: _regularity(trial[1]),
    )
    if source.quotes is None and "\t" in marks:
        # A misplaced quote cuts the tabs' sample short, so that another mark may have won.
        tabs_won = delimiter == "\t" or usual_width(rows) == 1
        if is_plain_tsv(source, titled=tabs_won):
            return "\t", False, sample(source, "\t", quotes=False)
    return delimiter, quotes, rows


def _regularity(rows: list[Record]) -> tuple[int, int]:
    """A true delimiter cuts the most rows into the same number of cells, and more than one."""
    width = usual_width(rows)
    return sum(len(cells) == width > 1 for _, cells in rows), len(rows)


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    if cells[0].startswith("#") and len(cells) != width:
        return True
    short = len(cells) < width - 1 or len(filled) == 1 < width - 1 or len(cells) == 1 < width
    return short and not is_number(filled[0])


def _is_header(top: list[str], below: list[Record], source: Source) -> bool:
    """It is all words, or has a word above numbers, or counts from 0 as pandas does."""
    missing = {"", *map(str.lower, source.missing)}
    words = [i for i, cell in enumerate(top) if not is_number(cell)]
    for i in words:
        column = [cells[i] for _, cells in below if i < len(cells)]
        numeric = 2 * sum(map(is_number, column)) > len(column)
        if numeric and top[i].strip().lower() not in missing:
            return True
    numbers = [cell for cell in top if is_number(cell)]
    return not numbers or (len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))])
