"""Tells how far the reading of a corpus has come, in lines that suit a terminal and a log alike."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from distsess.formats.memory import megabytes

SECONDS_TO_FIRST_LINE, SECONDS_BETWEEN_LINES = 2.0, 10.0

_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


def note_share_read(share: float) -> None:
    """A reader calls this now and then, with the share of its file that it has been through."""
    if listener := _listener.get():
        listener(share)


@contextmanager
def hearing_shares(listener: Callable[[float], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class ShardProgress:
    """Of work on files of these sizes. Brief work passes in silence."""

    def __init__(self, doing: str, sizes: Sequence[int]) -> None:
        self._doing, self._sizes, self._total = doing, sizes, sum(sizes)
        self._files = self._bytes = 0
        self._under_way: dict[int, float] = {}
        self._began, self._has_spoken = time.monotonic(), False
        self._due = self._began + SECONDS_TO_FIRST_LINE

    def advance(self, index: int, share: float) -> None:
        self._under_way[index] = share * self._sizes[index]
        self.tell()

    def finish(self, index: int) -> None:
        self._under_way.pop(index, None)
        self._files += 1
        self._bytes += self._sizes[index]
        self.tell()

    def tell(self) -> None:
        now, is_done = time.monotonic(), self._files == len(self._sizes)
        if now < self._due and not (is_done and self._has_spoken):
            return
        self._due, self._has_spoken = now + SECONDS_BETWEEN_LINES, True
        share = (self._bytes + sum(self._under_way.values())) / max(1, self._total)
        line = f"{self._doing}: {self._files:,} of {len(self._sizes):,} shards"
        line += f", {share:.0%} of {megabytes(self._total)}"
        if is_done:
            line += f", in {timedelta(seconds=round(now - self._began))}"
        elif share:
            line += f", {timedelta(seconds=round((now - self._began) * (1 - share) / share))} left"
        logging.getLogger("distsess").info("%s", line)
