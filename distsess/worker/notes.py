"""What every rank keeps of rank 0's work, so that any of them can take it over."""

from dataclasses import dataclass, field
from typing import Any

from distsess.control.commands import Command, Diagnose, Leg, Omit, Restore, Train
from distsess.store.manifest import StoredSnapshot


@dataclass(frozen=True)
class Handover:
    """Rank 0's own state as it gave a command, which carries it."""

    coordinator: bytes
    """Its `State`, pickled, since hardly any is ever opened."""
    loaded: int | None
    callbacks: dict[str, Any]
    snapshots: dict[int, StoredSnapshot]
    """By key: those that have been written, whether or not a commit names them yet."""
    committed: int
    """Bytes of the history that are safely stored."""
    news: bytes
    """The history since the last handover. In a new group's first, all that is not committed."""
    end: int
    """Bytes in the whole history."""


@dataclass
class Notes:
    commands: int = 0
    """How many this rank, or the one that it has copied, has received."""
    command: Command | None = None
    handover: Handover | None = None
    history: bytearray = field(default_factory=bytearray)
    """From the handover's `committed` to its `end`."""
    outcome: object = None
    seconds: float = 0.0
    is_done: bool = False
    is_current: bool = False
    """The command is of the present group, so the replica has caught up with that."""

    def begin(self, command: Command, handover: Handover | None) -> None:
        if handover:
            self.history += handover.news
            del self.history[: len(self.history) - (handover.end - handover.committed)]
        self.commands += 1
        self.command, self.handover, self.outcome = command, handover, None
        self.is_done, self.is_current = False, True

    def end(self, outcome: object, seconds: float) -> None:
        """Only a leg of training is needed again, and others may hold a whole split's rows."""
        self.outcome = outcome if isinstance(self.command, Train) else None
        self.seconds, self.is_done = seconds, True

    @property
    def changes(self) -> int:
        """What the command has done to the replica, which the coordinator must be told of."""
        if isinstance(self.outcome, Leg):
            return len(self.outcome.steps)
        return int(self.is_done and isinstance(self.command, Omit | Restore))

    @property
    def is_halted(self) -> bool:
        """Then the replica holds half of what hooks do for an update, and no record says so."""
        if isinstance(self.outcome, Leg):
            return self.outcome.halted is not None
        return isinstance(self.command, Diagnose)
