"""Runs independent calls as Ray tasks, in the process that drives Ray."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ray

from distsess.children import Parent
from distsess.errors import one_line
from distsess.launch.messages import Ended
from distsess.launch.ray.cluster import connect
from distsess.launch.ray.relay import RayRequest


def run_calls(request: RayRequest, parent: Parent) -> None:
    """Sends each call's index and result. A text in their place says why the rest are not run."""
    connect(request)
    parent.send(None)  # ready
    packed, count = parent.receive()
    shared, task = [ray.put(packed)], ray.remote(_run).options(num_cpus=1)
    pending = [task.remote(shared, index) for index in range(count)]
    try:
        while pending:
            done, pending = ray.wait(pending)
            parent.send(ray.get(done[0]))
    except Exception as error:
        parent.send(one_line(getattr(error, "cause", None) or error))
    ray.shutdown()
    parent.send(Ended())


def _run(shared: list[Any], index: int) -> tuple[int, Any]:
    return index, _calls(shared[0])[index]()


@lru_cache(1)
def _calls(packed: Any) -> list[Callable[[], Any]]:
    """Once in each of Ray's processes, so that each loads a tokenizer once."""
    from distsess.formats.parallel import keep_to_one_thread
    from distsess.launch.remote import unpack  # the driver needs no torch

    keep_to_one_thread()
    calls: list[Callable[[], Any]] = unpack(ray.get(packed))
    return calls
