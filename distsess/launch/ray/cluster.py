"""Starts an embedded Ray or joins a cluster, checks that the workers fit, and follows its nodes."""

import logging
import math
import socket
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private.state import state as cluster_state
from ray.exceptions import GetTimeoutError

from distsess.errors import InputError, one_line
from distsess.launch.messages import Notice
from distsess.launch.ray.relay import RayRequest

NODE_CHECK_SECONDS = 0.5
"""Ray has no public call that waits for a node to come or go."""
_KEEPER, _REFRESH_SECONDS = "AutoscalingCoordinator", 2.0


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
        _temp_dir=request.scratch,
    )
    return {"CPU": 1, "GPU": 1 / math.ceil(request.most / gpus) if gpus else 0}


def _join(request: RayRequest, address: str) -> dict[str, float]:
    _knock(address)
    try:
        ray.init(address=address, log_to_driver=request.verbose)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"cluster.address: cannot join {address}: {first_line}") from None
    nodes = _possible_nodes()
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


def _possible_nodes() -> list[tuple[dict[str, Any], float]]:
    """Each kind of node's resources, with how many there can be."""
    config = cluster_state.get_cluster_config()  # only an autoscaler reports one
    if config and config.node_group_configs:
        return [
            (dict(group.resources), math.inf if group.max_count < 0 else group.max_count)
            for group in config.node_group_configs
        ]
    return [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


class NodeWatch:
    """Finds the nodes that are given notice, since replica groups turn Ray's own watcher off.

    Ray Train sizes a range from a list of nodes that it refreshes only every 20 s. So that it does
    not keep asking for a dead node, or overlook a new one, this has it refreshed at each change.
    """

    def __init__(self, send: Callable[[Notice], None], elastic: bool) -> None:
        self._send, self._elastic, self._warned = send, elastic, False
        self._nodes, self._looked = _live_nodes(), time.monotonic()
        self._draining: set[str] = set()

    def look(self, has_workers: bool) -> set[str]:
        """Returns the nodes that have been given notice since the last look."""
        if time.monotonic() - self._looked < NODE_CHECK_SECONDS:
            return set()
        self._looked = time.monotonic()
        if self._elastic and self._nodes != (nodes := _live_nodes()):
            self._nodes = nodes
            self._refresh(has_workers)
        known, self._draining = self._draining, set(cluster_state.get_draining_nodes())
        return self._draining - known

    def _refresh(self, has_workers: bool) -> None:
        """Ray has no public call for this, so a failure must be seen, and must not end the run."""
        try:
            keeper: Any = ray.get_actor(_KEEPER, namespace=_KEEPER)
            refreshed = keeper.get_reserved_resources.remote("distsess", recompute=True)
            ray.get(refreshed, timeout=_REFRESH_SECONDS)
        except GetTimeoutError:  # the call goes on
            pass
        except Exception as error:
            is_early = isinstance(error, ValueError) and not has_workers  # no keeper yet
            if not (is_early or self._warned):
                self._warned = True
                text = "Ray's list of nodes cannot be refreshed, so a resize will be slower"
                self._send(Notice(logging.WARNING, f"{text}: {one_line(error)}"))


def _live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
