"""Starts an embedded Ray or joins a cluster, and checks that the workers can ever fit."""

import math
import socket
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private.state import state as cluster_state

from distsess.errors import InputError
from distsess.launch.ray.request import RayRequest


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
