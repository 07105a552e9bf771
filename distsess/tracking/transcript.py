"""All that one `train` showed, for its log: bounded, and with no secret."""

import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distsess.redaction import redact

HEAD_BYTES, TAIL_BYTES = 64 * 1024, 192 * 1024
_LONGEST_ENTRY = 16_000
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)
_CONTROL = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Ends:
    """The first and the last lines of any number."""

    def __init__(self) -> None:
        self.head: list[str] = []
        self.tail: deque[str] = deque()
        self.dropped = self._head_bytes = self._tail_bytes = 0

    def add(self, text: str) -> None:
        if self._head_bytes < HEAD_BYTES:
            self.head.append(text)
            self._head_bytes += len(_encoded(text))
            return
        self.tail.append(text)
        self._tail_bytes += len(_encoded(text))
        while self._tail_bytes > TAIL_BYTES:
            self._drop()

    def skip(self, lines: int) -> None:
        """So that there is only ever one gap."""
        while self.tail:
            self._drop()
        self.dropped, self._head_bytes = self.dropped + lines, HEAD_BYTES

    def _drop(self) -> None:
        text = self.tail.popleft()
        self._tail_bytes -= len(_encoded(text))
        self.dropped += text.count("\n")


class Transcript:
    """Any thread may add to it, which is cheap. Redacting is left to the one that reads it."""

    def __init__(self) -> None:
        self._new, self._kept = _Ends(), _Ends()
        self._lock, self._process = threading.RLock(), os.getpid()
        self._muted = threading.local()
        self._taps: dict[int, tuple[Any, Callable[[str], Any], Any]] = {}
        self._unfinished: dict[int, str] = {}
        self._endless: set[int] = set()
        """The streams whose present line is too long to keep any more of."""

    def add(self, text: str) -> None:
        if os.getpid() != self._process:  # a fork, in which the lock may be held for ever
            return
        if len(text) > _LONGEST_ENTRY:
            text = _shortened(text)
        with self._lock:
            self._new.add(f"{time.strftime('%b %d %H:%M:%S', time.gmtime())} {text}\n")

    def read(self) -> bytes:
        with self._lock:
            new, self._new = self._new, _Ends()
        kept = self._kept
        self._keep("".join(new.head))
        if new.dropped:
            kept.skip(new.dropped)
        self._keep("".join(new.tail))
        gap = [f"[{kept.dropped:,} lines are left out]\n"] if kept.dropped else []
        return _encoded("".join([*kept.head, *gap, *kept.tail]))

    def tap(self) -> None:
        """Copies what is printed, by the task or on behalf of a worker.

        The streams stay the same objects: a callback that holds one can be pickled only so.
        """
        for stream in (sys.stdout, sys.stderr):
            if id(stream) not in self._taps:
                with suppress(AttributeError, TypeError):
                    self._tap(stream)

    def untap(self) -> None:
        taps, self._taps = self._taps, {}
        for stream, ours, earlier in taps.values():
            if vars(stream).get("write") is ours:
                del stream.write
                if earlier:
                    stream.write = earlier

    def finish_lines(self) -> None:
        for stream in list(self._unfinished):
            self._hear(stream, "\n" if self._unfinished[stream] else "")

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For this thread."""
        before, self._muted.now = getattr(self._muted, "now", False), True
        try:
            yield
        finally:
            self._muted.now = before

    def _tap(self, stream: Any) -> None:
        write, earlier, key = stream.write, vars(stream).get("write"), id(stream)

        def tapped(text: str) -> Any:
            if os.getpid() != self._process or key not in self._taps:
                return write(text)
            if isinstance(text, str) and not getattr(self._muted, "now", False):
                self._hear(key, text)
            with self.muted():  # one stream may lead into another
                return write(text)

        stream.write = tapped
        self._taps[key] = stream, tapped, earlier

    def _hear(self, stream: int, text: str) -> None:
        with self._lock:
            text = self._unfinished.get(stream, "") + text
            if not text.endswith("\n") and "\r" not in text and len(text) <= _LONGEST_ENTRY:
                self._unfinished[stream] = text  # or a time could split a secret of several lines
                return
            lines, ended, rest = text.rpartition("\n")
            rest = rest[rest.rfind("\r", 0, -1) + 1 :]  # all that a progress bar leaves to see
            if ended and stream not in self._endless:
                self.add(_OVERWRITTEN.sub("", lines) if "\r" in lines else lines)
            elif ended:
                self._endless.remove(stream)
                if "\n" in lines:
                    self.add(lines.partition("\n")[2])
            if len(rest) > _LONGEST_ENTRY and stream not in self._endless:
                self._endless.add(stream)
                self.add(f"{_whole_words(rest)} [...]")
            self._unfinished[stream] = "" if stream in self._endless else rest

    def _keep(self, text: str) -> None:
        for line in redact(_CONTROL.sub("", text)).splitlines(keepends=True):
            self._kept.add(line)


def _shortened(text: str) -> str:
    """Half a secret would not be recognised, so it cuts between words and redacts a margin too."""
    head = redact(_whole_words(text[:_LONGEST_ENTRY]))
    tail = redact(_whole_words(text[-_LONGEST_ENTRY:][::-1])[::-1])
    return f"{head[: _LONGEST_ENTRY // 2]} [...] {tail[-_LONGEST_ENTRY // 2 :]}"


def _whole_words(text: str) -> str:
    return text[: max(text.rfind(" "), text.rfind("\n"), 0)]


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
