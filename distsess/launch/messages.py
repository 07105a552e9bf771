"""What the driver and workers in other processes say. It stays light: Ray's actors load it."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from distsess.control.roster import Lost, Waiting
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


def deliver(message: Any, show: Callable[[Any], None]) -> bool:
    """Acts on one message, or event, in the driver. Returns whether it was the last."""
    logger = logging.getLogger("distsess")
    match message:
        case Printed(stream, text):
            print(text, end="", file=getattr(sys, stream), flush=True)
        case Notice(level, text):
            logger.log(level, "%s", text)
        case Lost(why, _, rank, host):
            who = "" if rank is None else f"rank {rank} on {host}: "
            logger.warning("Lost a worker (%s%s). Regrouping.", who, why)
            show(message)
        case Waiting(present, needed):
            if present < needed:
                logger.info("Waiting for workers: %d of %d are here.", present, needed)
            show(message)
        case Ended(error):
            if error:
                raise error
            return True
        case _:
            show(message)
    return False
