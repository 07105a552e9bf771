"""Columns of Python values, as a served model gets them, encoded as the training data was."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from distsess.errors import InputError
from distsess.formats.columns import Chunk, Column, first, row_of, sparse_rows, starts_of
from distsess.formats.encoders import Categories, Encoder, Input, Numbers, Sparse
from distsess.tasks.protocols import Columns
from distsess.tasks.tabular.rows import as_tensor


class EncodedColumns:
    """A data set whose batch is `as_batch` of a tensor for each input."""

    def __init__(
        self, columns: Columns, inputs: Sequence[Input], as_batch: Callable[[list[Any]], Any]
    ) -> None:
        parsers = {
            encoder.name: partial(
                _column_of, encoder.name, columns[encoder.name], encoder, each.sequence
            )
            for each in inputs
            for encoder in each.encoders
        }
        self._size, self._as_batch = len(next(iter(columns.values()))), as_batch
        chunk = Chunk("the input", "row", 1 + np.arange(self._size), parsers)
        self._encoded = [each.encode(chunk) for each in inputs]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self._as_batch([as_tensor(each.take(np.array(indices))) for each in self._encoded])


def typical_row(inputs: Sequence[Input]) -> Columns:
    return {
        encoder.name: [[_typical(encoder)] if each.sequence else _typical(encoder)]
        for each in inputs
        for encoder in each.encoders
    }


def _typical(encoder: Encoder) -> Any:
    match encoder:
        case Numbers():
            return encoder.mean
        case Categories():
            return encoder.labels[0]
        case Sparse():
            return {0: 1.0}


def _column_of(name: str, cells: list[Any], encoder: Encoder, sequence: bool) -> Column:
    """A cell is a number, label, vector or `{index: value}`, or in a sequence a list of those."""
    starts = None

    def fault(step: int, problem: str) -> InputError:
        row = step if starts is None else row_of(starts, step)
        return InputError(f"the input, row {row + 1}: {name}: {problem}")

    if sequence:
        lengths = np.array(
            [len(cell) if isinstance(cell, list | np.ndarray) else 0 for cell in cells]
        )
        if (row := first(lengths == 0)) is not None:
            raise fault(row, "expected a list of one or more steps")
        starts, cells = starts_of(lengths), [step for cell in cells for step in cell]
    convert = {Numbers: _vector, Categories: _label, Sparse: _pairs}[type(encoder)]
    values = []
    for step, cell in enumerate(cells):
        try:
            values.append(convert(cell, encoder))
        except (TypeError, ValueError, OverflowError) as error:
            raise fault(step, str(error)) from None
    if isinstance(encoder, Sparse):
        indices, entries = np.concatenate(values, axis=1)
        rows = starts_of([pairs.shape[1] for pairs in values])
        return Column(sparse_rows(entries, indices.astype(np.int64), rows, None, fault), starts)
    return Column(np.stack(values) if convert is _vector else pa.array(values, pa.string()), starts)


def _is_missing(cell: Any) -> bool:
    import pandas

    return pandas.isna(cell) is True


def _vector(cell: Any, encoder: Any) -> Any:
    width = len(encoder.mean)
    vector = np.full(width, np.nan) if _is_missing(cell) else np.asarray(cell, np.float64).ravel()
    if len(vector) != width:
        raise ValueError(f"expected {width} values, as in the training data, not {len(vector)}")
    return vector


def _label(cell: Any, encoder: Any) -> str | None:
    if isinstance(cell, bool | np.bool_):  # pandas reads True, TRUE and true alike
        return next(
            (each for each in encoder.labels if each.lower() == str(cell).lower()), str(cell)
        )
    return None if _is_missing(cell) else str(cell).strip()


def _pairs(cell: Any, encoder: Any) -> Any:
    if not isinstance(cell, dict):
        raise TypeError("expected a mapping of indices to values")
    return np.array([[int(index) for index in cell], [*cell.values()]], np.float64)
