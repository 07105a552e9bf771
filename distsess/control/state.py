"""All that the coordinator remembers, as plain data. A manifest holds exactly this.

Each base class of `State` has one owner, which alone changes its fields. Anyone may read them.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distsess.config.durations import Clock
from distsess.config.keys import Config
from distsess.control.result import Rollback, Skip, SkipCause, Spent
from distsess.control.spikes import Peaks
from distsess.control.sums import Sums
from distsess.control.timeline import Progress


@dataclass
class Centre:
    """The state at the middle reading of a window. The best one is the candidate."""

    key: int
    progress: Progress
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    batch_values: list[float] = field(default_factory=list)
    """The metric on each validation batch, kept only for the paired test."""
    value: float | None = None
    point: Progress | None = None
    """Where its window ended."""
    peaks: Peaks = field(default_factory=Peaks)
    has_rows: bool = False


@dataclass
class Window:
    first: int
    last: int
    """Both in updates of progress."""
    closing: bool = False
    """It ends the run between validation points, so it may promote but never roll back."""
    readings: list[float] = field(default_factory=list)
    centre: Centre | None = None

    @property
    def middle(self) -> int:
        return (self.first + self.last) // 2


@dataclass
class Tally:
    """Training since the last summary at one cadence."""

    since: Clock
    sums: Sums = field(default_factory=dict)
    """Since the roll-back, if there was one, so that no summary mixes two lines of training."""
    count: float = 0.0
    gradient_norms: float = 0.0
    updates: int = 0
    samples: int = 0
    tokens: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class Faults:
    """What skipping has found out and used up."""

    named: dict[int, SkipCause] = field(default_factory=dict)
    """The training samples at fault. No update that holds one is run."""
    non_finite: int = 0
    spikes: int = 0
    """Both count updates that were run and then skipped."""
    spikes_in_a_row: int = 0
    ruined: bool = False
    """The current weights give no finite result for any sample."""


@dataclass
class CoordinatorFields:
    """Where the run stands."""

    progress: Progress = field(default_factory=Progress)
    spent: Spent = field(default_factory=Spent)
    epochs_ended: int = 0
    current: int = 0
    """The key of the weights that training goes on from. Key 0 is the initial weights."""
    stop_request: str | None = None


@dataclass
class JudgeFields:
    """What readings have shown, and the rate that follows from it."""

    scale: float = 1.0
    learning_rate: float = 0.0
    judged: int = 0
    """The key of the last weights that a window ended on."""
    settled: Progress = field(default_factory=Progress)
    """The last validation point on this line of training."""
    window: Window | None = None
    candidate: Centre | None = None
    verdicts: int = 0
    """How many windows have been judged by their readings. The history lists them."""
    misses: int = 0
    plateaus: list[int] = field(default_factory=list)
    """The candidate's key at each roll-back for a plateau."""
    divergences: list[int] = field(default_factory=list)
    """The update of progress at each divergence."""
    rollbacks: list[Rollback] = field(default_factory=list)
    test: dict[str, float] | None = None


@dataclass
class SkipperFields:
    faults: Faults = field(default_factory=Faults)
    peaks: Peaks = field(default_factory=Peaks)
    skipped: list[Skip] = field(default_factory=list)


@dataclass
class ReporterFields:
    tallies: dict[str, Tally] = field(default_factory=dict)
    epoch_sums: Sums = field(default_factory=dict)


@dataclass
class State(ReporterFields, SkipperFields, JudgeFields, CoordinatorFields):
    """Its own two fields are set before the first command, by whoever starts the run."""

    starts: int = 0
    amended_at: int = 0
    """Weights with this key or a lower one were reached under an earlier recipe."""

    @property
    def clock(self) -> Clock:
        spent = self.spent
        return Clock(spent.updates, spent.samples, self.epochs_ended, spent.seconds)

    @property
    def snapshots(self) -> dict[str, int]:
        """The keys that a commit must hold, by role."""
        centre = self.window.centre if self.window else None
        keys = {
            "current": self.current,
            "candidate": self.candidate.key if self.candidate else 0,
            "centre": centre.key if centre else 0,
        }
        return {role: key for role, key in keys.items() if key}

    def continued(self, config: Config, recorded: Mapping[str, Any]) -> "State":
        """A copy to go on from. Changing `stop` overrules a callback that had stopped the run."""
        state = copy.deepcopy(self)
        if config.recorded()["stop"] != recorded["stop"]:
            state.stop_request = None
        if config.test.max_samples != recorded["test"]["max_samples"]:
            state.test = None
        return state

    def forget_faults(self) -> None:
        """For an amended recipe, under which they may be mended. `skipped` stays as the record."""
        self.faults, self.divergences = Faults(), []
        self.peaks = Peaks()  # other data or another batch size has other levels
        for centre in (self.candidate, self.window and self.window.centre):
            if centre:
                centre.peaks = Peaks()

    def in_progress(self, amount: float, unit: str) -> float:
        """The progress at which `amount` updates or samples will have been spent."""
        return float(amount - getattr(self.spent, unit) + getattr(self.progress, unit))
