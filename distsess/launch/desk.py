"""What the driver does with news of workers in other processes, whoever started them."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from distsess.config.keys import ClusterConfig
from distsess.control.account import News
from distsess.control.events import Event, Started
from distsess.control.roster import Lost, OutOfRestarts, Waiting
from distsess.control.stragglers import Effort, Stragglers
from distsess.errors import RunError
from distsess.launch.interrupts import Interrupts
from distsess.launch.messages import Ended, Notice, Printed, Stopping
from distsess.launch.watchdog import Pulse, Pulses
from distsess.tracking.console_lines import describe_straggler

logger = logging.getLogger("distsess")


class WorkerDiedError(RunError):
    pass


class Desk:
    """Unless it `bears_losses`, it raises at the first, and nobody has time to commit.

    One that is `in_rank_0` ends with that worker, so it must explain a hang there beforehand.
    """

    def __init__(
        self,
        cluster: ClusterConfig,
        show: Callable[[News], None],
        interrupts: Interrupts,
        bears_losses: bool = True,
        in_rank_0: bool = False,
    ) -> None:
        self._cluster, self._show, self._interrupts = cluster, show, interrupts
        self._bears_losses, self._pulses = bears_losses, Pulses(cluster.timeout.amount)
        self._stragglers = Stragglers()
        self._explained: dict[str, str] = {}
        self._warns_of_own_end = in_rank_0
        self.has_workers = False
        self.last_loss = ""

    def watching(self) -> AbstractContextManager[None]:
        return self._interrupts.watching(self._pulses.latest, self._cluster)

    def hear(self, message: object) -> bool:
        """Returns whether it was the last."""
        match message:
            case Pulse():
                self._pulses.hear(message)
                if message.effort:
                    self._note_effort(message.rank, message.effort)
                if self._warns_of_own_end and self._pulses.is_culprit(0):
                    self._warns_of_own_end = False
                    logger.warning("Rank 0 is about to be ended (%s).", self._pulses.stall())
            case Stopping(reason):
                self._interrupts.ask(reason)
            case Started():
                self.has_workers = True
                self._pulses.forget(from_rank=message.workers)
                self._show(message)
            case Event():
                self._show(message)
            case Lost():
                self._note_loss(message)
            case Waiting(present, needed):
                self.has_workers = False
                self._pulses.forget()
                if present < needed:
                    logger.info("Waiting for workers: %d of %d are here.", present, needed)
                self._show(message)
            case OutOfRestarts(why):
                raise WorkerDiedError(
                    f"workers were lost more than cluster.max_restarts "
                    f"({self._cluster.max_restarts}) times. The last: "
                    + self._explained.get(why, why)
                )
        return deliver(message)

    def _note_effort(self, rank: int, effort: Effort) -> None:
        if slow := self._stragglers.hear(rank, effort, time.monotonic()):
            logger.warning("%s", describe_straggler(slow))
            self._show(slow)

    def _note_loss(self, reported: Lost) -> None:
        loss = self._pulses.explain(reported)
        if not self._bears_losses:
            is_mutual = loss.cause == "connection lost"
            raise WorkerDiedError("the workers lost each other: " * is_mutual + loss.why)
        self._explained[reported.why] = loss.why
        who = "" if loss.rank is None else f"rank {loss.rank} on {loss.host}: "
        self.last_loss = who + loss.why
        logger.warning("Lost a worker (%s). Regrouping.", self.last_loss)
        self._show(loss)


def deliver(message: object) -> bool:
    """Acts on what any process may say, be it a worker or not. Returns whether it was the last."""
    match message:
        case Printed(stream, text):
            print(text, end="", file=getattr(sys, stream), flush=True)
        case Notice(level, text):
            logger.log(level, "%s", text)
        case Ended(error) if error:
            raise error
    return isinstance(message, Ended)
