"""Mirrors a run to a tracker without ever making training wait.

A thread hands events to a child process, and only that process imports the tracker's library. So it
never holds the trainer's interpreter lock, its settings and output stay apart from the user's own
calls, and a hung request can be ended.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from distsess.control.account import Account
from distsess.control.events import Committed, Event, Finished, without_rows
from distsess.redaction import redact
from distsess.tracking.destinations import Destination
from distsess.tracking.sidecar import Attachment, CallError, Sidecar

log = logging.getLogger("distsess")

LONGEST_WAIT = 9.0
"""Seconds that trackers may delay an exit, in all."""
BRIEF_WAIT = 3.0
"""For a run that did not finish: an interrupted one must be gone within 10 s of the signal."""
LONGEST_IMPORT = 120.0
SECONDS_BETWEEN_ACCOUNTS = 60.0
LONGEST_PAUSE = 30.0
LAST_PAUSE = 0.3
LAST_TRIES = 3
SECONDS_TO_LET_GO = 0.5
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a retry must first ask what has arrived
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # the link costs a request
    "OMP_NUM_THREADS": "1",
}


class Mirror:
    """A callback for rank 0.

    `history` is what the run has already committed. `remember(name, complete)` is told when the
    run's name at the destination is known, and again when all is sent. `attach(folder)` writes a
    finished run's further artifacts. The first is called on a background thread, the second in a
    fork. `account()` reads the run's account of time, on that thread too: after a commit, and at
    the end.
    """

    def __init__(
        self,
        destination: Destination,
        history: Sequence[Event],
        remember: Callable[[str, bool], None] = lambda name, complete: None,
        attach: Callable[[Path], None] | None = None,
        account: Callable[[], Account | None] = lambda: None,
    ) -> None:
        self._destination = destination
        self._events = list(history)
        self._remember = remember
        self._attach = attach
        self._account, self._has_committed, self._next_account = account, False, 0.0
        self._attachment: Attachment | None = None
        self._sidecar: Sidecar | None = None
        self._handed = 0  # how many of the events the sidecar has
        self._remembered: tuple[str, bool] | None = None
        self._warned: set[str] = set()
        self._imported, self._ending = threading.Event(), threading.Event()
        self._wait = 0.0  # with no last event, another attempt follows and sends the rest
        self._abandoned = False
        self._lacking: str | None = "part of this run; the next `train` sends it"
        self._thread = threading.Thread(target=self._work, name="distsess-mirror", daemon=True)
        if find_spec(destination.name.lower()):
            self._thread.start()
        else:
            log.warning("%s is not installed, so this run is not tracked in it", destination.name)

    def __call__(self, event: Event) -> None:
        self._has_committed |= isinstance(event, Committed)
        if isinstance(event, Committed) or not self._thread.is_alive():
            return
        self._events.append(without_rows(event))
        if isinstance(event, Finished):
            finished = event.result.state == "finished"
            self._wait = LONGEST_WAIT if finished else BRIEF_WAIT
            if self._attach and finished:
                self._attachment = Attachment(self._attach)
            self._ending.set()

    def await_import(self) -> None:
        """Of the tracker's library, which on a busy machine can take longer than any answer."""
        if self._thread.is_alive():
            self._imported.wait(LONGEST_IMPORT)

    def close(
        self, timeout: float | None = None, *, patient: bool = False, waited: float = 0.0
    ) -> bool:
        """Waits at most `timeout` seconds less those `waited`, and says whether all was sent.

        By default, how the run ended decides the limit. If `patient`, it is only on the first
        answer: a slow server or a large model would otherwise be cut off at one place each time.
        """
        self._ending.set()
        if not self._thread.ident:
            return False
        timeout = max(0.0, (self._wait if timeout is None else timeout) - waited)
        reserve = min(SECONDS_TO_LET_GO, timeout / 2)
        self._thread.join(timeout - reserve)
        if patient and self._remembered:
            self._thread.join()  # each request has its own time limit
        self._abandoned = True
        if sidecar := self._sidecar:
            sidecar.kill()
        if self._attachment:
            self._attachment.discard(reserve / 2)
        if self._lacking:
            self._warn("behind", f"lacks {self._lacking}")
        return not self._lacking

    def _work(self) -> None:
        pause = usual = self._destination.seconds_between_sends
        tries_left = LAST_TRIES
        try:
            while tries_left and not self._abandoned:
                last = self._ending.is_set()
                sent = self._try_to_send(last)
                if last and sent and not self._abandoned:  # or the model may have been cut off
                    self._lacking = None
                    return
                if last:
                    tries_left -= 1
                    time.sleep(LAST_PAUSE)
                else:
                    pause = usual if sent else min(2 * pause, LONGEST_PAUSE)
                    self._ending.wait(pause)
        finally:
            self._drop_sidecar()

    def _try_to_send(self, last: bool) -> bool:
        try:
            self._send(last)
        except Exception as error:
            if not isinstance(error, CallError):
                self._drop_sidecar()
            if not self._abandoned:
                self._warn("failed", f"cannot be written to, which does not stop training: {error}")
            return False
        return True

    def _send(self, last: bool) -> None:
        sidecar = self._sidecar or self._start_sidecar()
        fresh = self._events[self._handed :]
        sidecar.call("add", fresh)
        self._handed += len(fresh)
        if not self._handed:
            return
        name = sidecar.call("open")
        self._note(name, False)
        if last or (self._has_committed and time.monotonic() > self._next_account):
            self._has_committed = False
            self._next_account = time.monotonic() + SECONDS_BETWEEN_ACCOUNTS
            if account := self._account():
                sidecar.call("take_account", account)
        sidecar.call("send")
        end = self._events[self._handed - 1]
        if last and isinstance(end, Finished):
            self._lacking = "only this run's artifacts; the next `train` sends them"
            sidecar.call("upload_report", end.result)
            if self._attachment:
                self._send_attachment(sidecar, self._attachment)
            self._note(name, True)

    def _start_sidecar(self) -> Sidecar:
        environment = _DEFAULTS | dict(os.environ) | _SETTINGS
        self._handed = 0
        try:
            self._sidecar = sidecar = Sidecar(self._destination.tracker, environment)
            sidecar.call("__init__", *self._destination.arguments)
        except CallError as error:
            raise RuntimeError(error) from None  # there is no object to call again
        finally:
            self._imported.set()
        return sidecar

    def _drop_sidecar(self) -> None:
        if self._sidecar:
            self._sidecar.close()
            self._sidecar = None

    def _send_attachment(self, sidecar: Sidecar, attachment: Attachment) -> None:
        if (failure := attachment.wait()) is None:
            sidecar.call("upload", attachment.folder)
        elif not self._abandoned:
            self._warn("attach", f"gets no model: {failure}")

    def _note(self, name: str, complete: bool) -> None:
        if self._remembered != (name, complete) and not self._abandoned:
            self._remember(name, complete)
            self._remembered = (name, complete)

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            where = f"{self._destination.name} at {self._destination.place}"
            log.warning("%s", redact(f"{where} {problem}"))


def close_all(
    mirrors: Sequence[Mirror], timeout: float | None = None, *, patient: bool = False
) -> None:
    """Within one limit. Each goes on sending while an earlier one is waited for."""
    if patient:
        for mirror in mirrors:
            mirror.await_import()
    began = time.monotonic()
    for mirror in mirrors:
        mirror.close(timeout, patient=patient, waited=time.monotonic() - began)
