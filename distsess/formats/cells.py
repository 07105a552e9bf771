"""Text as numbers and as category labels: a table's cells, and CNTK's and LibSVM's fields."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsess.formats.columns import (
    ANEW,
    LEAVE_OUT,
    Chunk,
    Column,
    Fault,
    Indices,
    first,
    row_of,
    sparse_rows,
    starts_of,
)

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_LARGEST = float(np.finfo(np.float32).max)
# Amounts such as $5, 12 %, (3.5) or 1'200 were meant as numbers, though we do not read them.
_AMOUNT = r"^[-+−(\p{Sc}\pZ]*[0-9][0-9.,'’\pZ]*([eE][-+]?[0-9]+)?[-)%\p{Sc}\pZ]*$"  # noqa: RUF001
_WITH_UNIT = r"^[-+]?[0-9][0-9.,]*\pZ*(?P<unit>[^0-9]{1,8})$"
_DOTTED_DATE = r"^[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{2}([0-9]{2})?$"
_FEW = 10


def matches(text: pa.Array, pattern: str) -> Any:
    """Which cells match; missing ones do not."""
    found = pc.match_substring_regex(text, pattern).fill_null(False)
    return found.to_numpy(zero_copy_only=False)


def mostly_numbers(text: pa.Array) -> bool:
    """By cells, or by distinct values, which shows through a column that is mostly `-`."""
    distinct = text.unique()
    return _most_are_numbers(text) or (len(distinct) > _FEW and _most_are_numbers(distinct))


def _most_are_numbers(text: pa.Array) -> bool:
    like_numbers = matches(text, f"^{NUMBER}$|{_AMOUNT}") & ~matches(text, _DOTTED_DATE)
    units = pc.extract_regex(text, _WITH_UNIT).field("unit").unique().to_pylist()
    if len(set(units) - {""}) == 1 and len(text.unique()) > _FEW:  # "12 km", but not "1st"
        like_numbers |= matches(text, _WITH_UNIT)
    return bool(2 * like_numbers.sum() > len(text) - text.null_count)


def numbers(chunk: Chunk, name: str) -> Column:
    """The column as a dense or sparse array of float64."""
    column = chunk[name]
    values = column.values
    if column.is_text:
        try:
            values = values.cast(pa.float64()).to_numpy(zero_copy_only=False)[:, None]
        except pa.ArrowInvalid:
            bad = first(~matches(values.fill_null("0"), f"^{NUMBER}$")) or 0
            problem = (
                f"expected a plain number, not {values[bad].as_py()[:40]!r}; mend it or add it to "
                f"reader.missing. For the whole column, set `types: {{{name}: category}}`, "
                f"{LEAVE_OUT} ({ANEW})"
            )
            raise chunk.fault(name, bad, problem) from None
    largest = abs(values).max(axis=1).toarray() if column.is_sparse else np.abs(values)
    if (at := first(largest > _LARGEST)) is not None:
        raise chunk.fault(name, at, f"a value is infinite or beyond the limit of {_LARGEST:.1e}")
    return Column(values.astype(np.float64, copy=False), column.starts)


def labels(chunk: Chunk, name: str) -> Column:
    """The column as text with plain spacing, in which 3.0 is 3 and a missing value is empty."""
    column = chunk[name]
    text = column.values
    if not column.is_text:
        if column.is_sparse or text.shape[1] != 1:
            raise chunk.fault(name, 0, "expected one category, not a vector")
        text = pa.array(text[:, 0], from_pandas=True)
    coded = text.cast(pa.string()).fill_null("").dictionary_encode()
    names = pc.utf8_trim_whitespace(pc.utf8_normalize(coded.dictionary, "NFKC"))
    names = pc.replace_substring_regex(names, r"\s+", " ")
    names = pc.replace_substring_regex(names, r"^(-?[0-9]+)\.0*$", r"\1")
    return Column(names.take(coded.indices), column.starts)


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then words."""
    return sorted(names, key=lambda n: (float(n) if re.fullmatch(NUMBER, n) else np.inf, n))


def parse_numbers(fields: list[str], number: str, fault: Fault) -> tuple[Any, Indices]:
    """All the numbers, and where each field's begin. `number` is the pattern of one."""
    tokens, starts = _tokens(fields, number, "a number", fault)
    return tokens.cast(pa.float64()).to_numpy(), starts


def parse_pairs(fields: list[str], number: str, width: int | None, fault: Fault) -> Any:
    """A CSR array with one row for each field of `index:value` pairs."""
    tokens, starts = _tokens(fields, f"[0-9]{{1,18}}:{number}", "index:value", fault)
    halves = pc.split_pattern(tokens, ":")
    indices = pc.list_element(halves, 0).cast(pa.int64()).to_numpy()
    values = pc.list_element(halves, 1).cast(pa.float64()).to_numpy()
    return sparse_rows(values, indices, starts, width, fault)


def _tokens(fields: list[str], pattern: str, wanted: str, fault: Fault) -> tuple[pa.Array, Indices]:
    lists = pc.utf8_split_whitespace(pa.array([field.strip() or None for field in fields], "str"))
    tokens, starts = lists.flatten(), starts_of(np.asarray(lists.value_lengths().fill_null(0)))
    if (at := first(~matches(tokens, f"^{pattern}$"))) is not None:
        raise fault(row_of(starts, at), f"expected {wanted}, not {tokens[at].as_py()[:40]!r}")
    return tokens, starts
