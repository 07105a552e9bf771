"""What every table reader yields: chunks of samples, as named columns."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from distsess.errors import InputError, suggestion

MAX_COLUMNS = 100_000
MAX_DENSE_WIDTH = 1_000_000
MAX_SPARSE_WIDTH = 100_000_000
CHUNK_VALUES = 1_000_000
"""About how much a reader holds at once, which bounds the memory that a conversion takes."""
CHUNK_BYTES = 64_000_000
"""The same bound where values are long, such as text. It counts them as they are once expanded."""

LEAVE_OUT = "add it to `ignore` or take it out of `inputs`"
ANEW = "with --fresh if the run has begun"
"""A run keeps the columns and types that it fitted at its start, even under --amend."""

Indices = NDArray[np.int64]
Fault = Callable[[int, str], InputError]
"""The error for a problem with the row at some position."""

_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Column:
    """One named part of each sample in a run: a cell, a vector or a sequence. CNTK's stream."""

    values: Any
    """One row for each step: a 2-D array, a CSR array, or Arrow strings. NaN or null is missing."""
    starts: Indices | None = None
    """Where each sample's steps begin, then the end. None where each sample is one step."""

    @property
    def is_text(self) -> bool:
        return isinstance(self.values, pa.Array)

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self.values))

    def take(self, samples: Indices) -> "Column":
        steps, starts = (samples, None) if self.starts is None else spans(self.starts, samples)
        return Column(self.values.take(steps) if self.is_text else self.values[steps], starts)


@dataclass(frozen=True)
class Chunk:
    """Consecutive samples of a file."""

    path: str
    unit: str
    places: Indices
    """The line or row of each sample, from 1."""
    columns: Mapping[str, Callable[[], Column]]
    """Parsed on demand, so that a column that nobody uses costs nothing and cannot fail."""
    hint: str = ""
    """What the reader assumed that could explain a column's absence."""
    numbered: bool = False
    """Whether the file names no column, so that each is known by its position."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: str) -> Column:
        return self.columns[self.spelling(name)]()

    def spelling(self, name: str) -> str:
        """The file's own name for a column."""
        if found := name if name in self.columns else self._by_folded_name.get(folded(name)):
            return found
        names = list(self.columns)
        advice = suggestion(name, names if len(names) <= 30 else [*names[:15], *names[-15:]])
        message = f"{self.path}: no column or stream {name!r}; {advice}"
        raise InputError(f"{message}\n{self.hint}".strip())

    def take(self, samples: Indices) -> Self:
        def taken(name: str) -> Column:
            return self.columns[name]().take(samples)

        columns = {name: partial(taken, name) for name in self.columns}
        return replace(self, places=self.places[samples], columns=columns)

    def fault(self, name: str, step: int, problem: str) -> InputError:
        starts = self[name].starts
        sample = step if starts is None else row_of(starts, step)
        return InputError(f"{self.path}, {self.unit} {self.places[sample]}: {name}: {problem}")

    @cached_property
    def _by_folded_name(self) -> dict[str, str]:
        return {folded(name): name for name in reversed(list(self.columns))}


def warn_once(path: str, name: str, problem: InputError) -> None:
    """A column that is odd in one chunk tends to be so in all of them, and in every pass."""
    if (path, name) not in _warned:
        _warned.add((path, name))
        logging.getLogger("distsess").warning("%s", problem)


def folded(name: str) -> str:
    """Names match whatever their letter case and spacing."""
    return " ".join(normalize("NFKC", name).casefold().split())


def starts_of(lengths: Any) -> Indices:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def row_of(starts: Indices, position: int) -> int:
    return int(np.searchsorted(starts, position, side="right")) - 1


def first(mask: Any) -> int | None:
    """The first row of `mask` that holds a true value."""
    flags = np.asarray(mask)
    return int(np.unravel_index(flags.argmax(), flags.shape)[0]) if flags.any() else None


def spans(starts: Indices, rows: Indices) -> tuple[Indices, Indices]:
    """The positions that these rows of a ragged array cover, and the rows' starts among them."""
    begins = starts[rows]
    lengths = starts[rows + 1] - begins
    gathered = starts_of(lengths)
    return np.repeat(begins - gathered[:-1], lengths) + np.arange(gathered[-1]), gathered


def sparse_rows(values: Any, indices: Any, starts: Indices, width: int | None, fault: Fault) -> Any:
    """A CSR array whose indices are checked. With no `width` it is just wide enough."""
    if (at := first((indices < 0) | (indices >= (width or MAX_SPARSE_WIDTH)))) is not None:
        bound = f"the dimension {width}" if width else f"the limit of {MAX_SPARSE_WIDTH:,}"
        raise fault(row_of(starts, at), f"the index {indices[at]} is outside {bound}")
    if (at := first(~np.isfinite(values))) is not None:
        raise fault(row_of(starts, at), f"expected a finite value, not {values[at]}")
    shape = len(starts) - 1, width or int(indices.max(initial=0)) + 1
    rows = sparse.csr_array((values, indices, starts), shape, dtype=np.float64, copy=True)
    rows.sum_duplicates()
    return rows
