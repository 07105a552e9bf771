"""What the driver and workers in other processes say. It stays light: Ray's actors load it."""

from dataclasses import dataclass
from typing import Literal

from distsess.errors import ExplainedError


@dataclass(frozen=True)
class Printed:
    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(frozen=True)
class Notice:
    level: int
    text: str


@dataclass(frozen=True)
class Stopping:
    """Rank 0 has found a request to stop, so its time to heed it has begun."""

    reason: str


@dataclass(frozen=True)
class Interrupt:
    """To every worker, since any may come to lead: save and exit."""

    reason: str


@dataclass(frozen=True)
class CommitNow:
    """To every worker: some are about to be lost."""


@dataclass(frozen=True)
class Ended:
    """The last message. An error here would recur, so it is not retried."""

    error: ExplainedError | None = None
