"""Ctrl-C, SIGTERM and `distsess stop` all become one flag, which rank 0 reads between commands."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C: leave without saving."""


class Interrupts:
    def __init__(self) -> None:
        self.reason: str | None = None
        self._pressed = False

    def ask(self, reason: str) -> None:
        self.reason = self.reason or reason

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        """Python delivers signals to the main thread only, so elsewhere this does nothing."""
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._pressed:
                raise Abandoned
            self._pressed = True
        self.ask(signal.Signals(number).name)
