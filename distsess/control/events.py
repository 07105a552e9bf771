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
    """What a callback is given. Every kind of event has these fields."""

    epoch: int
    """Counts from 1. A roll-back rewinds it."""
    update: int
    """Counts from 1 in each epoch. A roll-back rewinds it."""
    spent: Spent
    """What the run has used so far. `spent.updates` is the step in MLflow."""
    learning_rate: float
    """The rate for the next update."""


@dataclass(frozen=True)
class Started(Event):
    """Workers are ready: at each start, resume or resize, and after one is lost or joins."""

    position: int
    """Samples of this epoch that are already done."""
    workers: int
    """How many there are now."""
    device: str
    """`cpu` or `cuda`."""
    parameters: int
    """The model's number of parameters."""
    restarts: int
    """Starts before this one."""
    frozen: int = 0
    """How many of the parameters are not trained at first."""


@dataclass(frozen=True)
class Trained(Event):
    """A summary of the updates since the last one.

    It comes as often as the callback's attribute `every` says, or else `tracking.every`.
    """

    index: int
    """Whole periods of this cadence before these updates."""
    metrics: dict[str, float]
    """The task's metrics over these updates."""
    gradient_norm: float
    """The mean over these updates, before clipping."""
    updates: int
    """How many updates it covers."""
    samples: int
    """How many samples they held."""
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
    """A window's verdict."""

    index: int
    """Counts from 0: the verdicts before this one, or the periods of `validation.every`."""
    metric: str
    """The name of the metric that was read."""
    readings: list[float]
    """The last was taken at this update, and each other one update before the next."""
    value: float
    """The readings' median, or whatever `validation.statistic` makes of them."""
    improved: bool
    """Whether the window's centre became the candidate."""
    best: float
    """The candidate's value after this verdict."""
    misses: int
    """Windows without improvement since the last candidate or roll-back."""
    centre_epoch: int
    """The epoch of the middle reading."""
    centre_update: int
    """Its update in that epoch."""
    centre_spent_updates: int
    """The updates spent by then."""
    metrics: dict[str, dict[str, float]]
    """Every metric at the centre, for the validation split and each monitored one."""
    samples: int
    """How many samples a reading covered."""
    batches: int
    """In how many batches."""
    rows: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The task's `ds.Rows` at the centre, for the validation split. No history holds them."""


def without_rows(event: Event) -> Event:
    """For whatever keeps an event, or sends it to another process."""
    return replace(event, rows={}) if isinstance(event, Validated) else event


@dataclass(frozen=True)
class RolledBack(Event):
    """The run is back at the candidate, whose epoch and update these are, with a lower rate."""

    cause: Cause
    """`plateau`, `divergence` or `callback`."""
    to_spent_updates: int
    """When the candidate's weights were first reached; all training since is abandoned."""


@dataclass(frozen=True)
class Skipped(Event):
    """This update counts as spent, but changed nothing and enters no metric."""

    cause: SkipCause
    """`non-finite` or `spike`."""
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
    """An epoch's last update is done."""

    metrics: dict[str, float]
    """Over the epoch's training batches; since the roll-back, if there was one."""


@dataclass(frozen=True)
class Committed(Event):
    """A commit is safely stored. Its position is the commit's, though training has moved on."""

    path: str
    """Of the commit's manifest."""


@dataclass(frozen=True)
class Finished(Event):
    """The last event, however the run ended: see `result.state`."""

    result: Result
    """What `train` returns."""


@dataclass(frozen=True)
class Stop:
    """Finish the run here, with a last verdict and the test pass."""

    reason: str = "callback"
    """Becomes the result's `reason`."""


@dataclass(frozen=True)
class Save:
    """Commit now."""


@dataclass(frozen=True)
class Anneal:
    """Multiply the learning rate by a factor, for the rest of the run."""

    factor: float | None = None
    """Above 0. None takes `validation.anneal_factor`."""
    roll_back: bool = False
    """Also return to the candidate, if there is one."""


@dataclass(frozen=True)
class Log:
    """Record a number, text, table or image at this event's step, for the trackers.

    A bad name or value fails the run, which resumes once the callback is mended.
    """

    name: str
    """Up to 100 ASCII letters, digits, spaces and `_.-`, with `/` between sections. The first may
    not be one that distsess logs to, such as `train`, `validation` or `system`."""
    value: Any
    """At most 4 MB, an image as PNG and with at most 25 million pixels.

    - A number is Python's, NumPy's or a 0-d tensor.
    - A text is a `str`.
    - A table is a list of dicts, a dict of columns or a pandas `DataFrame`. A cell is a number,
      text, date, list or None.
    - An image is a PIL image, a matplotlib figure, or an array or tensor with a height, a width and
      perhaps 1, 3 or 4 channels, first or last. Whole numbers run from 0 to 255, and floats are
      clipped to 0 to 1.
    """


Request = Stop | Save | Anneal
"""What steers the run, and so goes to the coordinator."""
Callback = Callable[[Event], object]
