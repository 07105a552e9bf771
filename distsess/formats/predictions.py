"""Predictions as CSV: one row for each sample, and every output as columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np
import torch

from distsess.errors import InputError
from distsess.formats.cells import NUMBER

Outputs = Mapping[str, Any]
"""For one batch: by name, a tensor, array or list with an entry for each sample."""

_FORMULA = re.compile(rf"(?!{NUMBER}\Z)(\s*[=+\-@]|[\t\r])")


def on_host(values: Any) -> Any:
    """A tensor as an array, which has no bfloat16. Anything else stays as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    values = values.detach().cpu().to_dense()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def write_csv(batches: Iterable[Outputs], file: TextIO) -> None:
    header: list[str] | None = None
    for outputs in batches:
        columns = [column for name, values in outputs.items() for column in _columns(name, values)]
        names = [name for name, _ in columns]
        if header is None:
            header = names
            _write_row(file, [_inert(name) for name in names])
        if names != header or len({len(cells) for _, cells in columns}) > 1:
            raise InputError(
                "the task's predict must give the same outputs for each batch, with one entry for "
                "each sample; return a list for an output whose width varies"
            )
        for row in zip(*(cells for _, cells in columns), strict=True):
            _write_row(file, row)


def _write_row(file: TextIO, cells: Sequence[str]) -> None:
    # Spreadsheets in many countries split at semicolons, which would start a new cell mid-text.
    risky = any(mark in cell for cell in cells for mark in ";\t\r")
    quoting = csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL
    csv.writer(file, lineterminator="\n", quoting=quoting).writerow(cells)  # type: ignore[arg-type]


def _columns(name: str, values: Any) -> Iterator[tuple[str, list[str]]]:
    values = on_host(values)
    if isinstance(values, np.ndarray) and values.size > len(values):
        for i, column in enumerate(values.reshape(len(values), -1).T):
            yield f"{name}_{i}", [_cell(value) for value in column]
    elif isinstance(values[0], Mapping):
        for key in values[0]:
            yield f"{name}_{key}", [_cell(sample[key]) for sample in values]
    else:
        yield name, [_cell(value) for value in values]


def _cell(value: Any) -> str:
    items = list(_flattened(value))
    text = " ".join(map(str, items))
    return (
        text if all(isinstance(item, int | float | np.number) for item in items) else _inert(text)
    )


def _flattened(value: Any) -> Iterator[Any]:
    value = on_host(value)
    if isinstance(value, np.ndarray):
        yield from value.ravel()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _flattened(item)
    elif value is not None:
        yield value


def _inert(text: str) -> str:
    """A leading apostrophe makes a spreadsheet show text that it would otherwise evaluate."""
    return f"'{text}" if _FORMULA.match(text) else text
