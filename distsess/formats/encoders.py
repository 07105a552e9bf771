"""Fitted, JSON-like recipes that turn columns into the matrices that a network takes."""

from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field
from scipy import sparse

from distsess.config.sections import Section
from distsess.formats.cells import labels, numbers
from distsess.formats.columns import Chunk, Column, first, starts_of, warn_once

_WIDEST_DENSE_ONE_HOT = 256


class Numbers(Section):
    """Standardised. A missing value then becomes 0, and sets a flag if training had any."""

    kind: Literal["numbers"] = "numbers"
    name: str
    mean: list[float]
    scale: list[float]
    gaps: list[int]

    @property
    def width(self) -> int:
        return len(self.mean) + len(self.gaps)

    def encode(self, chunk: Chunk) -> Column:
        column = dense(chunk, self.name, len(self.mean))
        missing = np.isnan(column.values)
        standard = np.where(missing, 0, (column.values - self.mean) / self.scale)
        return Column(np.hstack([standard, missing[:, self.gaps]]), column.starts)


class Categories(Section):
    """One-hot, with missing as a category of its own. An unknown label is all zeros."""

    kind: Literal["categories"] = "categories"
    name: str
    labels: list[str]
    complete: bool
    """Whether every label in the training data is listed."""

    @property
    def width(self) -> int:
        return len(self.labels)

    def encode(self, chunk: Chunk) -> Column:
        column = labels(chunk, self.name)
        codes = codes_of(column, self._known)
        known = codes >= 0
        if self.complete and (at := first(~known)) is not None:
            problem = f"{column.values[at].as_py()[:40]!r} is not in the training data"
            warn_once(
                chunk.path, self.name, chunk.fault(self.name, at, f"{problem}, so it is left out")
            )
        rows = np.ones(known.sum()), codes[known], starts_of(known)
        return Column(sparse.csr_array(rows, (len(codes), self.width)), column.starts)

    @cached_property
    def _known(self) -> pa.Array:
        return pa.array(self.labels, pa.string())


class Sparse(Section):
    """Scaled into [-1, 1], which keeps zeros. Indices beyond the training data's are left out."""

    kind: Literal["sparse"] = "sparse"
    name: str
    width: int
    scaled: list[int]
    scale: list[float]

    def encode(self, chunk: Chunk) -> Column:
        column = numbers(chunk, self.name)
        if not column.is_sparse:
            raise chunk.fault(self.name, 0, "expected index:value pairs, as in the training data")
        rows = column.values.copy()
        rows.resize(rows.shape[0], self.width)
        scaled, scale = self._scaling
        at = np.searchsorted(scaled, rows.indices)
        rows.data /= np.where(scaled[at] == rows.indices, scale[at], 1)
        return Column(rows, column.starts)

    @cached_property
    def _scaling(self) -> tuple[Any, Any]:
        """It ends past every index, so that each search finds a place."""
        return np.array([*self.scaled, self.width]), np.array([*self.scale, 1], np.float32)


Encoder = Annotated[Numbers | Categories | Sparse, Field(discriminator="kind")]


class Input(Section):
    """One input of a model: the encodings of some columns, side by side."""

    encoders: list[Encoder]
    sequence: bool

    @property
    def width(self) -> int:
        return sum(encoder.width for encoder in self.encoders)

    @property
    def is_sparse(self) -> bool:
        one_hot = sum(e.width for e in self.encoders if isinstance(e, Categories))
        return one_hot > _WIDEST_DENSE_ONE_HOT or any(isinstance(e, Sparse) for e in self.encoders)

    def encode(self, chunk: Chunk) -> Column:
        parts = [encoder.encode(chunk) for encoder in self.encoders]
        single = np.arange(len(chunk) + 1)
        starts = [single if part.starts is None else part.starts for part in parts]
        expected = starts[0] if self.sequence else single
        for encoder, own in zip(self.encoders, starts, strict=True):
            if (sample := first(own[1:] != expected[1:])) is not None:
                found, wanted = np.diff(own)[sample], np.diff(expected)[sample]
                problem = f"{found} steps, where its input has {wanted}"
                raise chunk.fault(encoder.name, own[sample], problem)
        if self.is_sparse:
            values = sparse.hstack([sparse.csr_array(part.values) for part in parts], "csr")
        else:
            values = np.hstack([p.values.toarray() if p.is_sparse else p.values for p in parts])
        return Column(values.astype(np.float32), expected if self.sequence else None)


def dense(chunk: Chunk, name: str, width: int) -> Column:
    column = numbers(chunk, name)
    if column.is_sparse or column.values.shape[1] != width:
        found = "a sparse vector" if column.is_sparse else column.values.shape[1]
        raise chunk.fault(name, 0, f"expected {width} values, as in the training data, not {found}")
    return column


def codes_of(column: Column, known: pa.Array) -> Any:
    """The position of each label among the known ones, failing that in another case, or -1."""
    codes = pc.index_in(column.values, known)
    if codes.null_count:
        codes = codes.fill_null(pc.index_in(pc.utf8_lower(column.values), pc.utf8_lower(known)))
    return codes.fill_null(-1).to_numpy().astype(np.int64)
