"""Writes a finished run's slow artifacts while its metrics are being sent."""

import ctypes
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path


class Attachment(threading.Thread):
    def __init__(self, write: Callable[[Path], None]) -> None:
        super().__init__(name="distsess-attachment", daemon=True)
        self._write = write
        self.folder = Path(tempfile.gettempdir(), f"distsess-{uuid.uuid4().hex}")
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            self.folder.mkdir(mode=0o700)
            self._write(self.folder)
        except Exception as error:
            self.failure = error

    def discard(self, timeout: float) -> None:
        """Also ends the thread: the process would abort if it exited with a thread inside torch."""
        if self.is_alive() and self.ident:
            thread, exception = ctypes.c_ulong(self.ident), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, exception)
            self.join(timeout)
        shutil.rmtree(self.folder, ignore_errors=True)
