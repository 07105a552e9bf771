"""Starts an embedded Ray or joins a cluster, checks that the workers fit, and follows its nodes."""

import logging
import math
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray

from distsess.errors import InputError, one_line
from distsess.launch.messages import Notice
from distsess.launch.ray import internals
from distsess.launch.ray.relay import RayRequest

NODE_CHECK_SECONDS = 0.5
"""Ray has no public call that waits for a node to come or go."""
_UNREFRESHED = "Ray's list of nodes cannot be refreshed, so a resize will be slower"
_UNWARNED = "Ray cannot say which nodes are about to leave, so there is no commit before they do"


def connect(request: RayRequest) -> dict[str, float]:
    """Returns the resources of one worker."""
    if request.address:
        return _join(request, request.address)
    gpus = request.local_gpus
    ray.init(
        address="local",
        num_cpus=request.most,
        num_gpus=gpus,
        object_store_memory=100_000_000,  # the job is all that passes through it
        include_dashboard=False,
        log_to_driver=request.verbose,
    )
    internals.end_monitors(keep_logs=request.verbose)
    return {"CPU": 1, "GPU": 1 / math.ceil(request.most / gpus) if gpus else 0}


def _join(request: RayRequest, address: str) -> dict[str, float]:
    _knock(address)
    try:
        ray.init(address=address, log_to_driver=request.verbose)
    except Exception as error:
        raise InputError(f"cluster.address: cannot join {address}: {_why(error)}") from None
    nodes = internals.autoscaled_nodes() or [
        (node["Resources"], 1) for node in ray.nodes() if node["Alive"]
    ]
    gpus = request.device == "cuda" or (
        request.device == "auto" and any(node.get("GPU") for node, _ in nodes)
    )
    worker = {"CPU": float(request.threads), "GPU": float(gpus)}
    room = sum(
        count * fit
        for node, count in nodes
        if (fit := min(node.get(kind, 0) // need for kind, need in worker.items() if need))
    )
    if room < request.fewest:
        needs = f"{request.threads} CPU" + " and 1 GPU" * gpus
        raise InputError(
            f"cluster.workers: {request.fewest} workers of {needs} each were asked for, and the "
            f"cluster at {address} can hold at most {room:.0f}"
        )
    return worker


def _why(error: Exception) -> str:
    """Ray's first line gives the cause, unless that is a mismatch of versions."""
    match re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error)):
        case [(its_ray, its_python), (our_ray, our_python)]:
            return (
                f"it runs Ray {its_ray} on Python {its_python}, and this is Ray {our_ray} on "
                f"Python {our_python}. Both must be the same. `distsess submit` needs no match"
            )
    return str(error).strip().partition("\n")[0]


def _knock(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    if "://" in address:
        raise InputError(
            f"cluster.address: expected the head's HOST:PORT or auto (got {address}). "
            "For a dashboard URL, use `distsess submit`."
        )
    if address == "auto":
        return
    try:
        place = urlsplit(f"//{address}")
        socket.create_connection((place.hostname, place.port or 6379), timeout=5).close()
    except (OSError, ValueError) as error:
        raise InputError(f"cluster.address: no Ray cluster answers at {address}: {error}") from None


class NodeWatch:
    """Finds the nodes that are given notice, since replica groups turn Ray's own watcher off.

    Ray Train sizes a range from a list of nodes that it refreshes only every 20 s. So that it does
    not keep asking for a dead node, or overlook a new one, this has it refreshed at each change.
    """

    def __init__(self, send: Callable[[Notice], None], elastic: bool) -> None:
        self._send, self._elastic = send, elastic
        self._nodes, self._looked = internals.live_nodes(), time.monotonic()
        self._draining: set[str] = set()
        self._refreshes: list[Any] = []
        self._warned: set[str] = set()

    def look(self, has_workers: bool) -> set[str]:
        """Returns the nodes that have been given notice since the last look."""
        if time.monotonic() - self._looked < NODE_CHECK_SECONDS:
            return set()
        self._looked, known = time.monotonic(), self._draining
        if self._elastic:
            with self._warning(_UNREFRESHED):
                self._refresh(has_workers)
        with self._warning(_UNWARNED):
            self._draining = internals.draining_nodes()
        return self._draining - known

    def _refresh(self, has_workers: bool) -> None:
        if self._nodes != (nodes := internals.live_nodes()):
            self._nodes = nodes
            try:
                self._refreshes.append(internals.refresh_list_of_nodes())
            except ValueError:
                if has_workers:  # or else there may be no list yet
                    raise
        if self._refreshes:
            done, self._refreshes = ray.wait(self._refreshes, timeout=0)
            ray.get(done)

    @contextmanager
    def _warning(self, text: str) -> Iterator[None]:
        """These calls are not public, so a failure must be seen, and must not end the run."""
        try:
            yield
        except Exception as error:
            if text not in self._warned:
                self._warned.add(text)
                self._send(Notice(logging.WARNING, f"{text}: {one_line(error)}"))
