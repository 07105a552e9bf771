"""Runs of numbers and of `index:value` pairs, which CNTK text and LibSVM text share."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distsess.formats.cells import matches
from distsess.formats.streams import Fault, Indices, first, row_of, sparse_rows, starts_of


def parse_numbers(fields: list[str], number: str, fault: Fault) -> tuple[Any, Indices]:
    """All the numbers, and where each field's begin. `number` is the pattern of one."""
    tokens, starts = _tokens(fields, number, "a number", fault)
    return tokens.cast(pa.float64()).to_numpy(), starts


def parse_pairs(fields: list[str], number: str, width: int | None, fault: Fault) -> Any:
    """A CSR array with one row for each field."""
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
