"""What a person sees while training: a live bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from typing import Self

import rich.console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from distsess.config.durations import Duration
from distsess.control.events import LIVE, EpochEnded, Event, RolledBack, Trained
from distsess.control.result import Result
from distsess.redaction import redact
from distsess.tracking import console_lines as lines
from distsess.tracking.transcript import Transcript

_SECONDS_BETWEEN_LINES = 10


class Console(logging.Handler):
    """Writes to standard error. While open, it also shows the `distsess` logger's messages."""

    def __init__(self, every: Duration | None = None, quiet: bool = False) -> None:
        """With `every`, a progress line is printed at that cadence, even on a terminal."""
        super().__init__()
        self.opened, self.transcript = time.monotonic(), Transcript()
        self._every = every and str(every)
        self._out = rich.console.Console(
            file=sys.stderr, quiet=quiet, markup=False, highlight=False, emoji=False
        )
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[rest]}", markup=False, table_column=Column(no_wrap=True)),
            console=self._out,
            transient=True,
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._row = self._bar.add_task("", rest="")
        self._pace = lines.Pace()
        self._reentered_epoch: int | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        logger = logging.getLogger("distsess")
        self._logger_before = (logger.level, logger.propagate)
        logger.addHandler(self)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
        self.transcript.tap()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bar()
        self.transcript.untap()
        logger = logging.getLogger("distsess")
        logger.removeHandler(self)
        logger.setLevel(self._logger_before[0])
        logger.propagate = self._logger_before[1]

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        self._say(("warning: " if warning else "") + record.getMessage(), "yellow" * warning)

    def show(self, event: Event) -> None:
        if isinstance(event, RolledBack):
            self._reentered_epoch = event.epoch
        if isinstance(event, EpochEnded) and event.epoch == self._reentered_epoch:
            return  # its metrics would be of the few updates since the roll-back
        if not isinstance(event, Trained):
            if line := lines.describe(event):
                self._say(line, lines.style(event))
            return
        if event.every == str(LIVE):
            self._show_live(event)
        if event.every == self._every:
            self._say(f"{lines.position(event)}  {self._pace.describe(event)}")

    def conclude(self, result: Result) -> None:
        self._stop_bar()
        for line in lines.conclusion(result):
            self._say(line)

    def _show_live(self, event: Trained) -> None:
        self._pace.add(event)
        position, rest = lines.position(event), self._pace.describe(event)
        is_due = not self._every and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if self._out.is_interactive:
            self._bar.update(
                self._row,
                description=position,
                completed=event.update,
                total=event.epoch_updates,
                rest=rest,
            )
            with self.transcript.muted():
                self._bar.start()
                self._bar.refresh()
            self.transcript.tap()  # a live bar has streams of its own
            if is_due:
                self._note(f"{position}  {rest}")
        elif is_due:
            self._say(f"{position}  {rest}")

    def _stop_bar(self) -> None:
        if self._bar.live.is_started:
            with self.transcript.muted():
                self._bar.stop()

    def _say(self, line: str, style: str = "") -> None:
        self._note(line)
        with self.transcript.muted():
            self._out.print(redact(line), style=style or None, soft_wrap=True)

    def _note(self, line: str) -> None:
        self._last_line = time.monotonic()
        self.transcript.add(line)
