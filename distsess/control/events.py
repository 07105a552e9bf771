"""What callbacks are told, and what they may ask for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from distsess.config.durations import Duration
from distsess.control.result import Result, SkipCause, Spent

Cause = Literal["plateau", "divergence", "callback"]
LogKind = Literal["number", "text", "table", "image"]
LIVE = Duration(0.25, "seconds")
"""The cadence of the summaries that feed the console's bar and the account of time."""


@dataclass(frozen=True)
class Event:
    """Where the run stands. Epochs count from 1, and updates from 1 in each epoch."""

    epoch: int
    update: int
    spent: Spent
    learning_rate: float


@dataclass(frozen=True)
class Started(Event):
    """Workers are ready: at the first start, and again after each resume or resize."""

    position: int
    """Samples of this epoch that are already done."""
    workers: int
    device: str
    parameters: int
    restarts: int
    """Starts before this one."""
    frozen: int = 0
    """How many of the parameters are not trained at first."""


@dataclass(frozen=True)
class Trained(Event):
    """A summary of the updates since the last one at the same cadence."""

    index: int
    metrics: dict[str, float]
    gradient_norm: float
    """The mean over these updates, before clipping."""
    updates: int
    samples: int
    count: float
    """The count of the loss: tokens, for a language model."""
    seconds: dict[str, float]
    """Time in `data`, `step`, `validation` and `saving`."""
    epoch_updates: int | None
    """Updates in this whole epoch. For a stream, None until its last."""
    updates_left: int | None
    """Until the budget ends, if no rule stops the run sooner and nothing is rolled back."""
    every: str = ""
    """The cadence that this summary is for."""
    tokens: float = 0.0
    """The total of the sum named `tokens`, if the task measures one: those that the model read."""


@dataclass(frozen=True)
class Validated(Event):
    """A window's verdict. Its last reading was at this update, and each other one update before."""

    index: int
    metric: str
    readings: list[float]
    value: float
    improved: bool
    best: float
    """The candidate's value after this verdict."""
    misses: int
    """Windows without improvement since the last candidate or roll-back."""
    centre_epoch: int
    centre_update: int
    centre_spent_updates: int
    metrics: dict[str, dict[str, float]]
    """Every metric at the centre, for the validation split and each monitored one."""
    samples: int
    batches: int
    rows: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The task's `ds.Rows` at the centre, for the validation split. No history holds them."""


def without_rows(event: Event) -> Event:
    """For whatever keeps an event, or sends it to another process."""
    return replace(event, rows={}) if isinstance(event, Validated) else event


@dataclass(frozen=True)
class RolledBack(Event):
    """The run is back at the candidate, whose epoch and update these are, with a lower rate."""

    cause: Cause
    to_spent_updates: int
    """When the candidate's weights were first reached; all training since is abandoned."""


@dataclass(frozen=True)
class Skipped(Event):
    """This update counts as spent, but changed nothing and enters no metric."""

    cause: SkipCause
    samples: list[int]
    """Those at fault, by their index in the training set. Empty if none could be singled out."""
    known: bool
    """They were named before, so the update was not run."""


@dataclass(frozen=True)
class Amended(Event):
    """The recipe changed here. This is in the history only: it happens before workers start."""

    changes: dict[str, list[Any]]
    """The old and the new value of each key."""


@dataclass(frozen=True)
class Logged(Event):
    """A callback's `Log`, at the event that it answered. Only the history and trackers get it."""

    name: str
    kind: LogKind
    value: Any = field(repr=False)
    """A float, a string, a list for each column, or a PNG file in base 64."""


@dataclass(frozen=True)
class EpochEnded(Event):
    metrics: dict[str, float]
    """Over the epoch's training batches; since the roll-back, if there was one."""


@dataclass(frozen=True)
class Committed(Event):
    """A commit is safely stored. Its position is the commit's, though training has moved on."""

    path: str


@dataclass(frozen=True)
class Finished(Event):
    """The last event, however the run ended: see `result.state`."""

    result: Result


@dataclass(frozen=True)
class Stop:
    """Finish the run here, with a last verdict and the test pass."""

    reason: str = "callback"


@dataclass(frozen=True)
class Save:
    """Commit now."""


@dataclass(frozen=True)
class Anneal:
    """Multiply the rate by `factor` (default `validation.anneal_factor`)."""

    factor: float | None = None
    roll_back: bool = False
    """Also return to the candidate, if there is one."""


@dataclass(frozen=True)
class Log:
    """Record a number, text, table or image at this event's step, for the trackers."""

    name: str
    value: Any


Request = Stop | Save | Anneal
"""What steers the run, and so goes to the coordinator."""
Callback = Callable[[Event], object]
