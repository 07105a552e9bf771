"""A column of Python values as the stream that an encoder was fitted on."""

from typing import Any

import numpy as np
import pyarrow as pa

from distsess.errors import InputError
from distsess.formats.encoders import Categories, Encoder, Numbers, Sparse
from distsess.formats.streams import Stream, first, row_of, sparse_rows, starts_of


def stream_of(name: str, cells: list[Any], encoder: Encoder, sequence: bool) -> Stream:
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
        return Stream(sparse_rows(entries, indices.astype(np.int64), rows, None, fault), starts)
    return Stream(np.stack(values) if convert is _vector else pa.array(values, pa.string()), starts)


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
