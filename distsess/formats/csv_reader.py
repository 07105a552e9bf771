"""CSV and TSV. Every column is text, with its numbers respelled in the plain way."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsess.errors import InputError
from distsess.formats.cells import matches
from distsess.formats.csv_layout import CsvLayout, find_layout
from distsess.formats.csv_records import AS_TEXT, records
from distsess.formats.source import Source
from distsess.formats.streams import CHUNK_BYTES, CHUNK_VALUES, Chunk, Stream, first

_SPACES, _MINUS = " \u00a0\u202f", "\u2212"
_OTHER_MARK = {".": ",", ",": "."}
_TOTALS = ("total", "totals", "grand total", "sum")
_EITHER = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"


def read_csv(source: Source) -> Iterator[Chunk]:
    layout = find_layout(source)
    missing = pa.array(["", *map(str.lower, source.missing)])
    decimal: str | None = source.decimal
    for lines, cells in _blocks(source, layout):
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), missing), None, cells)
        decimal = decimal or _find_decimal(cells, lines, source.path, layout.delimiter)
        cells = _respelled(cells, decimal or ".")
        streams = {
            name: partial(_column, cells, i, len(layout.names))
            for i, name in enumerate(layout.names)
            if name
        }
        yield Chunk(source.path, "line", np.array(lines), streams, layout.hint, layout.numbered)


def _column(cells: pa.Array, index: int, width: int) -> Stream:
    return Stream(cells.take(np.arange(index, len(cells), width)))


def _blocks(source: Source, layout: CsvLayout) -> Iterator[tuple[list[int], pa.Array]]:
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
