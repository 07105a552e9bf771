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
    epoch: int
    update: int
    spent_updates: int
    readings: list[float]
    value: float
    improved: bool


@dataclass(frozen=True)
class Rollback:
    spent_updates: int
    to_epoch: int
    to_update: int
    learning_rate: float


@dataclass(frozen=True)
class Skip:
    spent_updates: int
    cause: SkipCause
    samples: list[int]
    """Those at fault, by their index in the training set."""


@dataclass(frozen=True)
class Candidate:
    path: str
    epoch: int
    update: int
    value: float | None


@dataclass(frozen=True)
class Tracking:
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
    at: str
    cause: str
    rank: int | None = None
    host: str | None = None
    seconds_lost: float = 0.0
    updates_lost: int = 0


@dataclass(frozen=True)
class Result:
    state: RunState
    reason: str | None
    spent: Spent
    learning_rate: float
    validations: list[Validation]
    rollbacks: list[Rollback]
    candidate: Candidate | None
    test: dict[str, float] | None
    weights_sha256: str | None
    tracking: Tracking | None
    skipped: list[Skip] = field(default_factory=list)
    # The clock runs on after `Finished`, whose result still equals the one that `train` returns.
    time: Time | None = field(default=None, compare=False)
    goodput: float | None = field(default=None, compare=False)
    incidents: list[Incident] | None = field(default=None, compare=False)
    job: str | None = field(default=None, compare=False)
    """The latest `train`'s: a Ray job's ID, a RayJob's name or a Slurm job's ID."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def listed_samples(samples: Collection[int], most: int = 16) -> str:
    more = f" and {len(samples) - most:,} more" if len(samples) > most else ""
    noun = "sample" if len(samples) == 1 else "samples"
    return f"{noun} {', '.join(map(str, sorted(samples)[:most]))}{more}"
