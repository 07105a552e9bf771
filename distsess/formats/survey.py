"""Fits encoders in one pass over the training data, in bounded memory."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from distsess.errors import InputError
from distsess.formats.cells import in_order, labels, mostly_numbers, numbers
from distsess.formats.columns import ANEW, LEAVE_OUT, Chunk, Column
from distsess.formats.encoders import Categories, Encoder, Input, Numbers, Sparse, dense

ColumnType = Literal["number", "category"]
MAX_CATEGORIES = 1_000_000
_MANY_CATEGORIES = 100
log = logging.getLogger("distsess")


class Moments:
    """Of each element of a dense column, leaving out missing values."""

    def __init__(self, name: str, width: int) -> None:
        self.name, self.width, self.rows = name, width, 0
        self.count, self.mean, self.squares = np.zeros((3, width))
        self.binary = np.ones(width, bool)

    def add(self, chunk: Chunk) -> Column:
        column = dense(chunk, self.name, self.width)
        values = column.values
        present = ~np.isnan(values)
        count = present.sum(0)
        mean = np.nansum(values, 0) / np.maximum(count, 1)
        # Chan's update: a sum of raw squares would lose the spread of values such as timestamps.
        shift, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self.squares += np.nansum((values - mean) ** 2, 0) + shift**2 * self.count * share
        self.mean += shift * share
        self.count += count
        self.rows += len(values)
        self.binary &= ((values == 0) | (values == 1) | ~present).all(0)
        return column

    @property
    def deviation(self) -> Any:
        deviation = np.sqrt(self.squares / np.maximum(self.count, 1))
        return np.where(deviation > 1e-12 * np.abs(self.mean), deviation, 1.0)

    def encoder(self, standardize: bool) -> Numbers:
        as_they_are = self.binary | (not standardize)  # a rare flag would become a huge value
        return Numbers(
            name=self.name,
            mean=np.where(as_they_are, 0.0, self.mean).tolist(),
            scale=np.where(as_they_are, 1.0, self.deviation).tolist(),
            gaps=np.flatnonzero(self.count < self.rows).tolist(),
        )


class Counts:
    """Of each label."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: Counter[str] = Counter()

    def add(self, chunk: Chunk) -> Column:
        column = labels(chunk, self.name)
        found, counts = column.values.value_counts().flatten()
        self.counts.update(dict(zip(found.to_pylist(), counts.to_pylist(), strict=True)))
        if len(self.counts) > MAX_CATEGORIES:
            problem = f"more than the limit of {MAX_CATEGORIES:,} categories; {LEAVE_OUT}"
            raise InputError(f"{chunk.path}: {self.name}: {problem}")
        return column

    def labels(self, least: int = 1) -> list[str]:
        """Those seen `least` times or more, in order."""
        kept = in_order(label for label, count in self.counts.items() if count >= least)
        seen: dict[str, str] = {}
        for label in kept:
            twin = seen.setdefault(label.lower().rstrip("."), label)
            if twin != label and len(label) > 2:
                log.warning("%s: %r and %r are read as different values", self.name, twin, label)
                break
        return kept

    def encoder(self, standardize: bool) -> Categories:
        least = 2 if len(self.counts) > _MANY_CATEGORIES else 1
        if 2 * len(self.counts) > max(self.counts.total(), 40):
            log.warning(
                "%s: most of its values differ, like ids, dates or free text, and they are read as "
                f"categories; {LEAVE_OUT}, or turn it into numbers ({ANEW})",
                self.name,
            )
        return Categories(name=self.name, labels=self.labels(least), complete=least == 1)


class Extents:
    """The width of a sparse column, and the largest magnitude of each element that passes 1.

    It holds nothing of that width, which a single index can set to 100,000,000.
    """

    def __init__(self, name: str) -> None:
        self.name, self.width = name, 0
        self._largest: dict[int, float] = {}

    def add(self, chunk: Chunk) -> Column:
        column = numbers(chunk, self.name)
        if not column.is_sparse:  # a CNTK stream with no value in its first chunk counts as sparse
            problem = "its first dense values come too late to tell its kind; give some on line 1"
            raise chunk.fault(self.name, 0, problem)
        rows, largest = column.values, self._largest
        self.width = max(self.width, rows.shape[1])
        sizes = np.abs(rows.data).astype(np.float32)
        large = sizes > 1
        for index, size in zip(rows.indices[large].tolist(), sizes[large].tolist(), strict=True):
            if size > largest.get(index, 1):
                largest[index] = size
        return column

    def encoder(self, standardize: bool) -> Sparse:
        scaled = sorted(self._largest) if standardize else []
        scale = [self._largest[index] for index in scaled]
        return Sparse(name=self.name, width=self.width, scaled=scaled, scale=scale)


class Survey:
    """What one column holds. Text is numbers if most of its first chunk with any value is."""

    def __init__(self, name: str, declared: ColumnType | None = None) -> None:
        self.name, self.declared = name, declared
        self.found: Moments | Counts | Extents | None = None
        self.sequence = False
        self._empty_rows = 0

    def add(self, chunk: Chunk) -> None:
        if self.found is None:
            column = chunk[self.name]
            if column.is_text and column.values.null_count == len(column.values):
                self._empty_rows += len(column.values)
                return
            self.found = self._begin(column)
        self.sequence |= self.found.add(chunk).starts is not None

    def _begin(self, column: Column) -> Moments | Counts | Extents:
        words = column.is_text and self.declared is None and not mostly_numbers(column.values)
        if words or self.declared == "category":
            counts = Counts(self.name)
            counts.counts.update([""] if self._empty_rows else [])
            return counts
        if column.is_sparse:
            return Extents(self.name)
        moments = Moments(self.name, 1 if column.is_text else column.values.shape[1])
        moments.rows = self._empty_rows
        return moments


def fitted_input(name: str, surveys: Iterable[Survey], standardize: bool) -> Input:
    surveys = list(surveys)
    encoders: list[Encoder] = [s.found.encoder(standardize) for s in surveys if s.found]
    fitted = Input(encoders=encoders, sequence=any(survey.sequence for survey in surveys))
    if not fitted.width:
        raise InputError(f"the input {name!r} has no column or stream with values to learn from")
    return fitted
