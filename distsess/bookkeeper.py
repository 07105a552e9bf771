"""Keeps one `train`'s log and account of time in the run folder, and never holds the run up."""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Self

from distsess.control.account import Account, Ending, News
from distsess.control.events import Committed, Event, Started
from distsess.errors import ExplainedError, users_traceback
from distsess.store.folder import Folder, StorageError
from distsess.store.lease import Lease
from distsess.store.manifest import Manifest
from distsess.store.trains import account_name, encode_account, log_name, prune, read_account
from distsess.tracking.console import Console

DISK_SECONDS, S3_SECONDS = 2.0, 30.0
"""Between writes, unless there is news. On S3, the lease has most of the requests."""
_PAUSE = 0.1
"""The part of that time that follows even a write for news."""
LONGEST_WAIT = 3.0
"""Seconds that the store may delay a start or an exit."""


class Bookkeeper(logging.Handler):
    """A thread does the writing. It listens to the logger, since a warning is news too."""

    def __init__(self, folder: Folder, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._folder, self._opened, self._transcript = folder, console.opened, console.transcript
        self._account: Account | None = None
        self._origin, self._process = 0.0, os.getpid()
        self._has_ended = self._is_closed = self._is_slow = self._has_news = False
        self._asked = self._done = 0
        self._state = threading.Condition()
        self._stored: dict[str, bytes] = {}
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        logging.getLogger("distsess").addHandler(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        logging.getLogger("distsess").removeHandler(self)
        self._transcript.finish_lines()
        if isinstance(error, ExplainedError):
            self._transcript.add(f"error: {error}")
        elif isinstance(error, KeyboardInterrupt):
            self._transcript.add("Left without saving.")
        elif error:
            self._transcript.add(users_traceback(error))
        self._flush()
        with self._state:
            self._is_closed = True
            self._state.notify_all()

    def open(self, lease: Lease, manifest: Manifest, damaged: bool) -> None:
        """`manifest` is the commit that the run goes on from, and `damaged` a newer one was."""
        began, account = time.time() - (time.monotonic() - self._opened), None
        with suppress(StorageError):  # the next `train` then takes this one for idle time
            account = read_account(self._folder, manifest.run_id)
        if account:
            if damaged and account.ending == "stopped":
                account.ending = "commit damaged"
            account.close(manifest.state, manifest.status)
            account.resume(lease.session, began)
            self._origin = account.wall
        elif not manifest.snapshots:  # otherwise nobody knows what the run has taken so far
            account = Account(manifest.run_id, lease.session, began)
        self._account = account
        self._thread = threading.Thread(
            target=self._work, args=(lease,), name="distsess-books", daemon=True
        )
        self._thread.start()
        self._flush()
        self._is_slow = False  # the end deserves its own wait

    def hear(self, news: News | None) -> None:
        with self._state:
            if self._account and not self._has_ended:
                self._account.hear(news, self._origin + time.monotonic() - self._opened)
            if news and (isinstance(news, Started | Committed) or not isinstance(news, Event)):
                self._hurry()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._process:  # in a fork, the lock may be held for ever
            self._hurry()

    def end(self, ending: Ending) -> None:
        """Before the lease is released, or a reader could take the `train` for killed."""
        with self._state:
            self.hear(None)
            self._has_ended = True
            if self._account:
                self._account.ending = ending
        self._flush()

    def _hurry(self) -> None:
        with self._state:
            self._has_news = True
            self._state.notify_all()

    def _flush(self) -> None:
        with self._state:
            self._asked += 1
            self._state.notify_all()
            if self._thread and not self._is_slow:
                self._is_slow = not self._state.wait_for(self._is_flushed, LONGEST_WAIT)

    def _is_flushed(self) -> bool:
        return self._done == self._asked

    def _work(self, lease: Lease) -> None:
        folder = self._folder.hasty
        seconds, is_pruned = S3_SECONDS if folder.remote else DISK_SECONDS, False

        def is_called() -> bool:
            return self._is_closed or not self._is_flushed()

        while not self._is_closed:
            with self._state:
                self.hear(None)
                asked, self._has_news = self._asked, False
                account = self._account and encode_account(self._account)
            with suppress(StorageError):  # commits report a full disk or an outage
                if lease.is_held():
                    if account:
                        self._write(account_name(lease.attempt.number), account)
                    self._write(log_name(lease.attempt.number), self._transcript.read())
                    if not is_pruned:
                        prune(folder)
                        is_pruned = True
            with self._state:
                self._done = asked
                self._state.notify_all()
                self._state.wait_for(is_called, _PAUSE * seconds)
                self._state.wait_for(lambda: is_called() or self._has_news, (1 - _PAUSE) * seconds)

    def _write(self, name: str, data: bytes) -> None:
        if self._stored.get(name) != data:
            self._folder.hasty.write(name, data)
            self._stored[name] = data
