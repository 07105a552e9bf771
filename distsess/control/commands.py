"""What rank 0 tells every rank to do, and what comes back.

A set of weights is known by its key: the updates spent when it was reached.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from distsess.control.result import RunState, SkipCause
from distsess.control.spikes import Levels, Peaks
from distsess.control.sums import Sums, added
from distsess.control.timeline import Progress
from distsess.errors import InputError


@dataclass(frozen=True)
class Train:
    start: Progress
    updates: int
    scale: float
    sample_budget: int | None
    peaks: Peaks | None = None
    """Given if a spike is to halt the leg."""


@dataclass(frozen=True)
class Diagnose:
    """Find the samples at fault in the update that halted a leg."""

    start: Progress
    size: int
    cause: SkipCause
    controls: list[int]
    """Samples from outside the batch, which tell bad data from bad weights."""
    limits: Levels
    """The mean loss and the gradient norm that make this batch a spike."""
    ends_stream: bool = False


@dataclass(frozen=True)
class Omit:
    """Pass over an update that holds a named sample."""

    start: Progress
    size: int


@dataclass(frozen=True)
class Evaluate:
    split: str
    start: Progress
    batches: int


@dataclass(frozen=True)
class Capture:
    """Copy the replica's state to host memory. The outcome says whether it is finite."""

    key: int


@dataclass(frozen=True)
class Restore:
    key: int
    amended: bool = False
    """The recipe has changed since, so the stored optimiser may not be the present one."""


@dataclass(frozen=True)
class Commit:
    state: RunState
    reason: str | None = None


@dataclass(frozen=True)
class Regroup:
    """Go back to the roster, which has a worker to add or means to end them all."""

    to_rest: bool = False
    """The last commit has landed, and holds all the work."""


@dataclass(frozen=True)
class Finish:
    pass


Command = Train | Diagnose | Omit | Evaluate | Capture | Restore | Commit | Regroup | Finish


@dataclass(frozen=True)
class Step:
    """One batch, added over all ranks."""

    samples: int
    sums: Sums
    gradient_norm: float = 0.0
    levels: Levels = (0.0, 0.0)
    rows: dict[str, Any] = field(default_factory=dict)
    """The task's `Rows`, in evaluation."""


def whole_pass(batches: Sequence[Step]) -> dict[str, Any]:
    """What `summarize` gets: the sums added, and the rows end to end."""
    return {**added(batch.sums for batch in batches), **joined_rows(batches)}


def joined_rows(batches: Sequence[Step]) -> dict[str, Any]:
    if any(batch.rows.keys() != batches[0].rows.keys() for batch in batches):
        raise InputError("measure() must give the same ds.Rows for every batch")
    first = batches[0].rows
    return {
        name: rows.joined([each.rows[name] for each in batches]) for name, rows in first.items()
    }


@dataclass(frozen=True)
class Leg:
    """The outcome of `Train` or `Evaluate`."""

    steps: list[Step]
    data_seconds: float = 0.0
    halted: SkipCause | None = None
    """Why the update after `steps` was not taken. It has changed nothing."""
    halted_size: int | None = None
    """That update's samples, which for a stream no timeline knows."""
    ends_stream: bool = False
    """A stream's epoch ends with the halted update, or else with `steps`."""


@dataclass(frozen=True)
class Diagnosis:
    samples: list[int]
    ruined: bool = False
    """No sample, in the batch or outside it, gives a finite result with these weights."""
