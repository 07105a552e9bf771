"""The session's record that the run must stop, after a signal or `distsess stop`.

A launcher passes it on to rank 0, which heeds it between commands. Workers that never get that far
are given up, once they have had fair time.
"""

import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from types import FrameType
from typing import Any

from distsess.children import Line
from distsess.config.keys import ClusterConfig
from distsess.launch.backstop import backstop
from distsess.launch.watchdog import Pulse

GRACE_SECONDS = 20.0
"""With the backstop's, this is within the 30 s that Kubernetes and Slurm give by default."""
ECHO_SECONDS = 1.0
"""A SIGTERM this soon after the first is the same one, sent to the process and to its group."""
_INSISTED_SECONDS = 2.0
_UNWATCHED_SECONDS = 600.0
_PRODS, _BETWEEN_PRODS = 4, 0.5
"""The signal to give up is repeated, since one that comes just before a blocking call is not heard.

The repeats end, since native code may start its own timeout anew at each.
"""


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C: leave without saving."""


class GivenUp(Abandoned):
    """A request to stop went unheeded for too long."""


def patience(pulse: Pulse, timeout: float, sigterms: int, chosen: bool = False) -> float:
    """How long a run that was asked to stop may go without progress.

    A timeout that the user has `chosen` says how long a step may take, even after a SIGTERM.
    """
    step = max(timeout if chosen else min(GRACE_SECONDS, timeout), 3 * pulse.longest)
    if sigterms > 1:
        return min(GRACE_SECONDS, timeout) if pulse.saving else _INSISTED_SECONDS
    # Only SIGTERM has a kill behind it, and even that is best spent on finishing a save.
    return step if sigterms and not pulse.saving else max(step, timeout)


class Interrupts:
    """A process that `follows` a driver in another leaves it to that one when to give up."""

    def __init__(self, follows: bool = False) -> None:
        self._unwatched_seconds = math.inf if follows else _UNWATCHED_SECONDS
        self.reason: str | None = None
        self._pressed = self._raise_now = False
        self._given_up: tuple[float, Pulse] | None = None
        self._asked_at = self._terminated_at = self._prodded_at = 0.0
        self._sigterms = self._prods = 0
        self._watched: tuple[Callable[[], Pulse], ClusterConfig] | None = None
        self._unwatched_since = time.monotonic()
        self._bell: socket.socket | None = None

    def ask(self, reason: str) -> None:
        if not self.reason:
            self._asked_at, self.reason = time.monotonic(), reason
            if bell := self._bell:
                with suppress(OSError):
                    bell.send(b"!")  # takes no lock, so a signal handler may do it

    def wait(self, lines: Sequence[Line], seconds: float | None = None) -> list[Line]:
        """Inside `watching`: those with a message. Returns early, once, when a stop is asked."""
        sources: list[Any] = [*lines, self._ear]
        ready: list[Any] = wait(sources, seconds)
        if self._ear in ready:
            self._ear.recv(16)
        return [line for line in lines if line in ready]

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        """Python delivers signals to the main thread only, so elsewhere this does nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGUSR1) in (signal.SIG_DFL, signal.default_int_handler):
            numbers.append(signal.SIGUSR1)  # a program may have its own use for this one
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            with backstop(self._on_sigterm, self._review):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def watching(self, pulse: Callable[[], Pulse], cluster: ClusterConfig) -> Iterator[None]:
        """Ends the block early if rank 0, whose pulse this is, is too slow to heed a request."""
        self._watched = pulse, cluster
        self._ear, self._bell = socket.socketpair()
        try:
            yield
        except GivenUp:
            assert self._given_up
            logging.getLogger("distsess").warning(
                "%s: gave up on rank 0, which was still %s. The last commit is whole. "
                "To wait longer for a slow step, set cluster.timeout higher.",
                self.reason,
                self._given_up[1].doing,
            )
        finally:
            self._unwatched_since, self._watched = time.monotonic(), None
            self._bell.close()
            self._ear.close()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self._raise_now:
            self._raise_now = False
            raise GivenUp
        if number == signal.SIGINT:
            if self._pressed:
                raise Abandoned
            self._pressed = True
        self.ask(signal.Signals(number).name)

    def _on_sigterm(self) -> None:
        if not self._sigterms:
            self._terminated_at, self._sigterms = time.monotonic(), 1
        elif time.monotonic() - self._terminated_at > ECHO_SECONDS:
            self._sigterms = 2
        self.ask("SIGTERM")

    def _review(self) -> float:
        """The seconds that are left, if a SIGTERM has come or came now. At none, gives up."""
        now = time.monotonic()
        if watched := self._watched:
            pulse, cluster = watched[0](), watched[1]
            timeout, chosen = cluster.timeout.amount, "timeout" in cluster.model_fields_set
        else:  # the session is taking the run folder, or giving it back
            pulse = Pulse(idle=now - self._unwatched_since, saving=True)
            timeout, chosen = self._unwatched_seconds, False
        after_a_sigterm = patience(pulse, timeout, 1, chosen)
        if not self.reason:
            return after_a_sigterm
        waited = min(pulse.idle, now - (self._terminated_at or self._asked_at))
        left = patience(pulse, timeout, self._sigterms, chosen) - waited
        if left > 0:
            return left if self._sigterms else after_a_sigterm
        if not self._given_up:
            self._given_up, self._raise_now = (now, pulse), True
        if self._raise_now and self._prods < _PRODS and now - self._prodded_at > _BETWEEN_PRODS:
            self._prods, self._prodded_at = self._prods + 1, now
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        return max(left, self._given_up[0] - now)
