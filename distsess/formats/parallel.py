"""Runs one call for each shard: here, on this machine's cores, or on a cluster."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import wait
from typing import Any, TypeVar, cast

from distsess.children import Child, GoneError, Parent, local_cores
from distsess.errors import ExplainedError, RunError, users_traceback
from distsess.formats.memory import free_to_share
from distsess.formats.progress import ShardProgress, hearing_shares
from distsess.formats.shards import Shard

T = TypeVar("T")
Spread = Generator[tuple[int, Any] | None, None, list[int]]
"""Yields each call's index and result, and None while it waits. A failure stops it, and the
index of that call is returned."""
Cluster = Callable[[Sequence[Callable[[], Any]]], Spread]

BYTES_WORTH_PROCESSES, BYTES_WORTH_A_CLUSTER = 2_000_000, 20_000_000
_BYTES_FOR_OPENING = 10_000
"""Starting on a shard takes about as long as tokenising this much."""
_MEMORY_OF_A_PROCESS = 500_000_000

_cluster: ContextVar[Cluster | None] = ContextVar("cluster", default=None)


@contextmanager
def spreading_over(cluster: Cluster | None) -> Iterator[None]:
    token = _cluster.set(cluster)
    try:
        yield
    finally:
        _cluster.reset(token)


def run_each(
    calls: Sequence[Callable[[], T]], shards: Sequence[Shard], doing: str
) -> Generator[tuple[int, T], None, None]:
    """Each call's index and result, as they come. The first error ends them all."""
    progress = ShardProgress(doing, [shard.size for shard in shards])
    left = dict(enumerate(shards))

    def is_worth(size: int) -> bool:
        return len(left) > 1 and sum(s.size + _BYTES_FOR_OPENING for s in left.values()) >= size

    def here(indices: list[int]) -> Iterator[tuple[int, T]]:
        for index in indices:
            with hearing_shares(partial(progress.advance, index)):
                result = calls[index]()
            yield index, result

    def results() -> Generator[tuple[int, T] | None, None, None]:
        if (cluster := _cluster.get()) and is_worth(BYTES_WORTH_A_CLUSTER):
            failed = yield from cluster(calls)
            yield from here(failed)  # first, in case the fault is the shard's and not the node's
        if is_worth(BYTES_WORTH_PROCESSES):
            count = min(len(left), local_cores(), free_to_share() // _MEMORY_OF_A_PROCESS)
            if count > 1:
                yield from _in_processes(calls, dict(left), count, progress)
        yield from here(list(left))

    with closing(results()) as coming:
        for done in coming:
            if done is None:
                progress.tell()
                continue
            del left[done[0]]
            progress.finish(done[0])
            yield done


def keep_to_one_thread() -> None:
    """For a process that has one core. A tokenizer's threads would also hang in a fork."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _in_processes(
    calls: Sequence[Callable[[], T]], shards: dict[int, Shard], count: int, progress: ShardProgress
) -> Generator[tuple[int, T] | None, None, None]:
    """Forks, which share the imports and the task, and so start at once."""
    waiting = sorted(shards, key=lambda index: (shards[index].size, -index))
    busy: dict[Child, int] = {}

    def employ(child: Child) -> None:
        if waiting:
            busy[child] = waiting.pop()  # the largest, so that all end at about the same time
            child.send(busy[child])

    with ExitStack() as stack:
        for _ in range(count):
            employ(stack.enter_context(closing(Child.fork(partial(_serve, calls)))))
        while busy:
            yield None
            for child in cast(list[Child], wait(cast(Any, list(busy)), timeout=1)):
                try:
                    message = child.receive()
                except GoneError as gone:
                    raise RunError(f"{shards[busy[child]].uri}: while reading, {gone}") from None
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, float):
                    progress.advance(busy[child], message)
                    continue
                del busy[child]
                employ(child)
                yield message


def _serve(calls: Sequence[Callable[[], Any]], parent: Parent) -> None:
    keep_to_one_thread()
    with hearing_shares(parent.send):
        while True:
            index = parent.receive()
            try:
                parent.send((index, calls[index]()))
            except Exception as error:
                explained = isinstance(error, ExplainedError)
                parent.send(error if explained else RunError(users_traceback(error)))
