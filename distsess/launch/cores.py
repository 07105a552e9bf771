"""Shares out this machine's cores."""

import os

import psutil

from distsess.config.keys import ClusterConfig


def local_threads(cluster: ClusterConfig) -> int:
    """For each of several workers on this machine."""
    return max(1, local_cores() // cluster.most) if cluster.threads == "auto" else cluster.threads


def local_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)
