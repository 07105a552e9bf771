"""CSV and TSV, laid out as their first lines suggest.

Every column is text, with its numbers respelled in the plain way.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsess.errors import InputError
from distsess.formats.cells import matches
from distsess.formats.columns import CHUNK_BYTES, CHUNK_VALUES, MAX_COLUMNS, Chunk, Column, first
from distsess.formats.csv_records import (
    AS_TEXT,
    Record,
    StrayQuotes,
    is_number,
    is_plain_tsv,
    records,
    sample,
    usual_width,
)
from distsess.formats.source import Source

_SPACES, _MINUS = " \u00a0\u202f", "\u2212"
_OTHER_MARK = {".": ",", ",": "."}
_TOTALS = ("total", "totals", "grand total", "sum")
_EITHER = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"


@dataclass(frozen=True)
class _Layout:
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


def read_csv(source: Source) -> Iterator[Chunk]:
    layout = _find_layout(source)
    missing = pa.array(["", *map(str.lower, source.missing)])
    decimal: str | None = source.decimal
    for lines, cells in _blocks(source, layout):
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), missing), None, cells)
        decimal = decimal or _find_decimal(cells, lines, source.path, layout.delimiter)
        cells = _respelled(cells, decimal or ".")
        columns = {
            name: partial(_column, cells, i, len(layout.names))
            for i, name in enumerate(layout.names)
            if name
        }
        yield Chunk(source.path, "line", np.array(lines), columns, layout.hint, layout.numbered)


def _find_layout(source: Source) -> _Layout:
    delimiter, quotes, rows = _dialect(source)
    if not rows:
        next(records(source, delimiter, quotes, 0), None)  # raises if quotes are why
        raise InputError(f"{source.path}: holds no rows")
    width = usual_width(rows)
    if width > MAX_COLUMNS:
        raise InputError(f"{source.path}: more than the limit of {MAX_COLUMNS:,} columns")
    strays = None
    if quotes and source.quotes is None:
        strays = StrayQuotes(source, delimiter, rows)
        for row in rows:  # also those that will pass for a title or the header
            strays.check(*row)
    layout = partial(_Layout, delimiter, quotes, strays)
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


def _column(cells: pa.Array, index: int, width: int) -> Column:
    return Column(cells.take(np.arange(index, len(cells), width)))


def _blocks(source: Source, layout: _Layout) -> Iterator[tuple[list[int], pa.Array]]:
    """The line of each row, and all cells row after row."""
    width = len(layout.names)
    needed = max((i + 1 for i, name in enumerate(layout.names) if name), default=0)
    lines: list[int] = []
    cells: list[str] = []
    size = 0
    for line, row in records(source, layout.delimiter, layout.quotes, layout.lines_above):
        text = "".join(row)
        if layout.strays and "\n" in text:
            layout.strays.check(line, row)
        if len(row) != width:
            if len(row) < needed or any(map(str.strip, row[width:])):
                problem = f"expected {width} cells separated by {layout.delimiter!r}"
                quoted = "\n" in text or layout.delimiter in text
                raise InputError(
                    f"{source.path}, line {line}: {problem}, found {len(row)}; mend the line, or "
                    + (AS_TEXT if quoted else "set reader.delimiter or reader.skip_lines")
                )
            row = (row + [""] * width)[:width]
        if len(cells) >= CHUNK_VALUES or size >= CHUNK_BYTES:
            yield lines, pa.array(cells, pa.large_string())
            lines, cells, size = [], [], 0
        lines.append(line)
        cells += row
        size += len(text)
    if lines:
        label = next(filter(str.strip, cells[-width:]))
        if label.strip(" :").lower() in _TOTALS and cells.count(label) == 1 < len(lines):
            raise InputError(f"{source.path}, line {lines[-1]}: a row of totals; delete it")
        yield lines, pa.array(cells, pa.large_string())


def _number(decimal: str) -> str:
    """A number with this decimal mark, whose thousands may be marked off."""
    whole = f"[0-9]*|[1-9][0-9]{{0,2}}([{_OTHER_MARK[decimal]}{_SPACES}][0-9]{{3}})+"
    return f"^[-+{_MINUS}]?({whole})([{decimal}][0-9]+)?([eE][-+]?[0-9]+)?$"


def _find_decimal(cells: pa.Array, lines: list[int], path: str, delimiter: str) -> str | None:
    """The mark that most cells prove, or None while no cell has one."""
    usual = "," if delimiter == ";" else "."
    unusual = _OTHER_MARK[usual]
    fits = {mark: matches(cells, _number(mark)).reshape(len(lines), -1) for mark in ".,"}
    lead = int(fits[usual].sum()) - int(fits[unusual].sum())
    if lead > 0:
        return usual
    either = matches(cells, _EITHER).reshape(len(lines), -1)
    if lead < 0:  # that may be the doing of a column of text, such as "1,2", so each needs proof
        either &= ~(fits[unusual] & ~fits[usual]).any(axis=0)
    as_thousands = matches(cells, f"[{usual if lead else unusual}]")
    if (at := first(either.ravel() & as_thousands)) is not None:
        raise InputError(
            f"{path}, line {lines[at * len(lines) // len(cells)]}: the mark in {cells[at]} may "
            "stand before decimals or thousands; set reader.decimal to '.' or ','"
        )
    return unusual if lead else usual if either.any() else None


def _respelled(cells: pa.Array, decimal: str) -> pa.Array:
    marks = f"[,{_SPACES}{_MINUS}{'' if decimal == '.' else '.'}]"
    if not (marked := matches(cells, marks)).any():
        return cells
    marked[marked] = matches(cells.filter(marked), _number(decimal))
    plain = pc.replace_substring_regex(
        cells.filter(marked), f"[{_OTHER_MARK[decimal]}{_SPACES}]", ""
    )
    plain = pc.replace_substring(pc.replace_substring(plain, decimal, "."), _MINUS, "-")
    return pc.replace_with_mask(cells, marked, plain)
