"""What `train` returns and `status` prints."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

RunState = Literal["running", "finished", "interrupted", "failed"]
SkipCause = Literal["non-finite", "spike"]


@dataclass(frozen=True)
class Spent:
    """What the run has used. A roll-back does not rewind it."""

    updates: int = 0
    samples: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Validation:
    """One verdict: where its window ended, its readings, their value, and whether that was best."""

    epoch: int
    update: int
    spent_updates: int
    readings: list[float]
    value: float
    improved: bool


@dataclass(frozen=True)
class Rollback:
    """One roll-back: when it happened, the candidate that it went back to, and the new rate."""

    spent_updates: int
    to_epoch: int
    to_update: int
    learning_rate: float


@dataclass(frozen=True)
class Skip:
    """One skipped update."""

    spent_updates: int
    cause: SkipCause
    """`non-finite` or `spike`."""
    samples: list[int]
    """Those at fault, by their index in the training set."""


@dataclass(frozen=True)
class Candidate:
    """The best state so far."""

    path: str
    """Its snapshot's HDF5 file, which may need the others beside it."""
    epoch: int
    update: int
    value: float | None
    """Of `validation.metric`. None in a run without validation."""


@dataclass(frozen=True)
class Tracking:
    """MLflow's tracking URI, and the ID of the run there once it has one."""

    uri: str
    run_id: str | None


@dataclass(frozen=True)
class Time:
    """Seconds since the first `train` began. The other fields add up to `wall`."""

    wall: float
    training: float
    validating: float
    saving: float
    starting: float
    recovering: float
    repeated: float
    idle: float

    @property
    def goodput(self) -> float:
        used = self.wall - self.idle
        return round(min(1.0, (self.training + self.validating) / used), 4) if used > 0 else 0.0


@dataclass(frozen=True)
class Incident:
    """A lost worker, a kill or a failure, with what it cost. `at` is ISO 8601 in UTC."""

    at: str
    cause: str
    rank: int | None = None
    host: str | None = None
    seconds_lost: float = 0.0
    updates_lost: int = 0


@dataclass(frozen=True)
class Result:
    """Where a run stands. `distsess train --json` and `distsess status --json` print the same.

    Two results that differ only in `time`, `goodput`, `incidents` and `job` are equal.
    """

    state: RunState
    """`running`, `finished`, `interrupted` or `failed`."""
    reason: str | None
    """Why it is in that state, such as `max_epochs` or `SIGTERM`."""
    spent: Spent
    """The updates, samples and seconds used."""
    learning_rate: float
    """The rate for the next update."""
    validations: list[Validation]
    """Every verdict, also those that a roll-back abandoned."""
    rollbacks: list[Rollback]
    """Every roll-back."""
    candidate: Candidate | None
    """The best state, once there is one."""
    test: dict[str, float] | None
    """The candidate's metrics on the test split, once the run has finished."""
    weights_sha256: str | None
    """A hash of the current weights' bytes, in name order. A sharded run has it once finished."""
    tracking: Tracking | None
    """Where the run is in MLflow."""
    skipped: list[Skip] = field(default_factory=list)
    """Every skipped update."""
    # The clock runs on after `Finished`, whose result still equals the one that `train` returns.
    time: Time | None = field(default=None, compare=False)
    """Where the time went. This and the next two are None for a run begun in format 1."""
    goodput: float | None = field(default=None, compare=False)
    """The time in training and validating, over `time.wall` less `time.idle`."""
    incidents: list[Incident] | None = field(default=None, compare=False)
    """The last 1,000."""
    job: str | None = field(default=None, compare=False)
    """The latest `train`'s: a Ray job's ID, a RayJob's name or a Slurm job's ID."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the same as JSON data."""
        return asdict(self)


def listed_samples(samples: Collection[int], most: int = 16) -> str:
    more = f" and {len(samples) - most:,} more" if len(samples) > most else ""
    noun = "sample" if len(samples) == 1 else "samples"
    return f"{noun} {', '.join(map(str, sorted(samples)[:most]))}{more}"
