"""Mirrors a run to MLflow without ever making training wait.

A thread hands events to a child process, and only that process imports MLflow. So MLflow never
holds the trainer's interpreter lock, its settings and output stay apart from the user's own MLflow
calls, and a hung request can be ended.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from distsess.control.account import Account
from distsess.control.events import Committed, Event, Finished, without_rows
from distsess.redaction import redact
from distsess.tracking.sidecar import Attachment, CallError, Sidecar

log = logging.getLogger("distsess")

LONGEST_WAIT = 9.0
"""Seconds that MLflow may delay an exit, in all."""
BRIEF_WAIT = 3.0
"""For a run that did not finish: an interrupted one must be gone within 10 s of the signal."""
SECONDS_BETWEEN_SENDS = 2.0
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

    `senders` names the starts that have sent from this run folder, with this one last. `history`
    is what the run has already committed. `remember(mlflow_run_id, complete)` is told when the
    MLflow run is known, and again when all is sent. `attach(folder)` writes a finished run's
    further artifacts. The first is called on a background thread, the second in a fork.
    `account()` reads the run's account of time, on that thread too: after a commit, and at the end.
    """

    def __init__(
        self,
        uri: str,
        run_id: str,
        senders: Sequence[str],
        config: Mapping[str, Any],
        history: Sequence[Event],
        remember: Callable[[str, bool], None],
        attach: Callable[[Path], None] | None = None,
        attributes: Mapping[str, Any] | None = None,
        account: Callable[[], Account | None] = lambda: None,
    ) -> None:
        self._uri = uri
        began = time.time() - (history[-1].spent.seconds if history else 0.0)
        self._arguments = (uri, run_id, list(senders), dict(config), began, dict(attributes or {}))
        self._events = list(history)
        self._remember = remember
        self._attach = attach
        self._account, self._has_committed, self._next_account = account, False, 0.0
        self._attachment: Attachment | None = None
        self._sidecar: Sidecar | None = None
        self._handed = 0  # how many of the events the sidecar has
        self._remembered: tuple[str, bool] | None = None
        self._warned: set[str] = set()
        self._ending = threading.Event()
        self._wait = 0.0  # with no last event, another attempt follows and sends the rest
        self._abandoned = False
        self._lacking: str | None = "part of this run; the next `train` sends it"
        self._thread = threading.Thread(target=self._work, name="distsess-mlflow", daemon=True)
        if find_spec("mlflow"):
            self._thread.start()
        else:
            log.warning("MLflow is not installed, so this run is not tracked")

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

    def close(self, timeout: float | None = None, *, patient: bool = False) -> bool:
        """Waits at most `timeout` seconds, and says whether everything was sent.

        By default, how the run ended decides the limit. If `patient`, it is only on MLflow's first
        answer: a slow server or a large model would otherwise be cut off at one place each time.
        """
        self._ending.set()
        if not self._thread.ident:
            return False
        timeout = self._wait if timeout is None else timeout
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
        pause, tries_left = SECONDS_BETWEEN_SENDS, LAST_TRIES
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
                    pause = SECONDS_BETWEEN_SENDS if sent else min(2 * pause, LONGEST_PAUSE)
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
        mlflow_run_id = sidecar.call("open")
        self._note(mlflow_run_id, False)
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
            self._note(mlflow_run_id, True)

    def _start_sidecar(self) -> Sidecar:
        self._sidecar = sidecar = Sidecar(
            "distsess.tracking.mlflow_run:MlflowRun", _DEFAULTS | dict(os.environ) | _SETTINGS
        )
        self._handed = 0
        try:
            sidecar.call("__init__", *self._arguments)
        except CallError as error:
            raise RuntimeError(error) from None  # there is no object to call again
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

    def _note(self, mlflow_run_id: str, complete: bool) -> None:
        if self._remembered != (mlflow_run_id, complete) and not self._abandoned:
            self._remember(mlflow_run_id, complete)
            self._remembered = (mlflow_run_id, complete)

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", redact(f"MLflow at {self._uri} {problem}"))
