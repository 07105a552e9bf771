"""Runs independent calls as Ray tasks, in the process that drives Ray."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ray

from distsess.children import Parent
from distsess.errors import one_line
from distsess.launch.messages import Ended
from distsess.launch.ray.relay import Failed, RayRequest


def run_calls(request: RayRequest, parent: Parent) -> None:
    """Sends each call's index and result, until one has `Failed`."""
    from distsess.launch.ray.cluster import connect  # the tasks need no Ray Train

    connect(request)
    parent.send(None)  # ready
    packed, count = parent.receive()
    shared, task = [ray.put(packed)], ray.remote(_run).options(num_cpus=1)
    indices = {task.remote(shared, index): index for index in range(count)}
    while indices:
        [done], _ = ray.wait(list(indices))
        index = indices.pop(done)
        try:
            parent.send((index, ray.get(done)))
        except Exception as error:
            parent.send(Failed(index, one_line(getattr(error, "cause", None) or error)))
            break
    ray.shutdown()
    parent.send(Ended())
    parent.await_end()


def _run(shared: list[Any], index: int) -> Any:
    return _calls(shared[0])[index]()


@lru_cache(1)
def _calls(packed: Any) -> list[Callable[[], Any]]:
    """Once in each of Ray's processes, so that each loads a tokenizer once."""
    from distsess.formats.parallel import keep_to_one_thread
    from distsess.launch.remote import unpack  # the driver needs no torch

    keep_to_one_thread()
    calls: list[Callable[[], Any]] = unpack(ray.get(packed))
    return calls
