"""What rank 0 tells every rank to do, and what comes back.

A set of weights is known by its key: the updates spent when it was reached.
"""

from dataclasses import dataclass

from distsess.control.result import RunState
from distsess.control.sums import Sums
from distsess.control.timeline import Progress


@dataclass(frozen=True)
class Train:
    start: Progress
    updates: int
    scale: float
    sample_budget: int | None


@dataclass(frozen=True)
class Evaluate:
    split: str
    start: Progress
    batches: int


@dataclass(frozen=True)
class Snapshot:
    """Copy the replica's state to host memory. The outcome says whether it is finite."""

    key: int


@dataclass(frozen=True)
class Restore:
    key: int


@dataclass(frozen=True)
class Commit:
    state: RunState
    reason: str | None = None


@dataclass(frozen=True)
class Finish:
    pass


Command = Train | Evaluate | Snapshot | Restore | Commit | Finish


@dataclass(frozen=True)
class Step:
    """One batch, added over all ranks."""

    samples: int
    sums: Sums
    gradient_norm: float = 0.0


@dataclass(frozen=True)
class Leg:
    """The outcome of `Train` or `Evaluate`."""

    steps: list[Step]
    data_seconds: float = 0.0
    diverged_on: list[int] | None = None
    """The samples of the update after `steps`, if its loss or gradient was not finite."""
