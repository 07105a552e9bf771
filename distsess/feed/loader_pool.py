"""Processes that read ahead, any of which may be killed at any instant.

torch's DataLoader cannot outlive that. It raises from a SIGCHLD handler, in the middle of whatever
the trainer is doing, and its processes share one pipe, where half a message blocks the reader for
ever. Here each has a pipe of its own, and a death is only the end of that pipe.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.pin_memory import pin_memory

from distsess.children import STOP_SIGNALS, die_with

_AHEAD = 2
"""Items asked of each process before they are needed."""
_PARTING_SECONDS = 1.0


class LoaderDiedError(Exception):
    pass


class LoaderPool:
    """Must be made by the thread that trains: on Linux its processes die with that thread."""

    def __init__(self, source: Any, size: int, pin: bool) -> None:
        self._gpu = torch.cuda.current_device() if pin else None
        self._receiver = ThreadPoolExecutor(1, "distsess-loader")
        self._loaders: dict[Connection, BaseProcess] = {}
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
        for number in range(size):
            ours, theirs = context.Pipe()
            arguments = (source, number, size, os.getpid(), theirs, [*self._loaders, ours])
            process = context.Process(target=_serve, args=arguments, daemon=True)
            with theirs:
                process.start()
            self._loaders[ours] = process

    def read(self, keys: Iterable[Any]) -> Iterator[Any]:
        """`source[key]` for each key, in order. Raises what that raised, or `LoaderDiedError`."""
        asked: deque[tuple[Connection, Future[Any]]] = deque()
        for key, link in zip(keys, cycle(self._loaders)):
            with suppress(OSError):  # a death is reported in its turn
                link.send(key)
            asked.append((link, self._receiver.submit(self._receive, link)))
            if len(asked) > _AHEAD * len(self._loaders):
                yield self._unwrap(*asked.popleft())
        while asked:
            yield self._unwrap(*asked.popleft())

    def close(self) -> None:
        self._receiver.shutdown(wait=False, cancel_futures=True)
        for link in self._loaders:
            with suppress(OSError):
                link.send(None)
        # One that leaves by itself clears away its temporary files.
        deadline = time.monotonic() + _PARTING_SECONDS
        for process in self._loaders.values():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join(_PARTING_SECONDS)
        self._receiver.shutdown()
        while self._loaders:
            self._loaders.popitem()[0].close()

    def _receive(self, link: Connection) -> Any:
        item = link.recv()
        if self._gpu is None:
            return item
        torch.cuda.set_device(self._gpu)
        return pin_memory(item)

    def _unwrap(self, link: Connection, received: Future[Any]) -> Any:
        try:
            item = received.result()
        except Exception:  # tensors are fetched from the loader, so its death takes many forms
            process = self._loaders[link]
            process.join(_PARTING_SECONDS)
            if (code := process.exitcode) is None:
                raise
            how = f"got signal {-code}" if code < 0 else f"exited with status {code}"
            raise LoaderDiedError(f"a loader process {how}") from None
        if isinstance(item, ExceptionWrapper):
            item.reraise()
        return item


def _serve(
    source: Any, number: int, size: int, trainer: int, link: Connection, others: list[Connection]
) -> None:
    # A signal to every process must not kill the loaders before the trainer has saved.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    die_with(trainer)
    for other in others:
        other.close()
    torch.set_num_threads(1)
    # Data sets and torch's own collation ask `get_worker_info` where they are.
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=size, seed=torch.initial_seed() + number, dataset=source
    )
    with suppress(EOFError, OSError):
        while (key := link.recv()) is not None:
            try:
                link.send(source[key])
            except Exception:
                link.send(ExceptionWrapper(where=f"in loader process {number}"))
