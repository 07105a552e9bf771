"""Which device a replica uses, and the process-wide torch settings of a run."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from distsess.config.keys import Config
from distsess.errors import InputError


def local_gpus(device: str) -> int:
    """How many of this machine's GPUs `cluster.device` allows."""
    count = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "cuda" and not count:
        raise InputError("cluster.device: cuda was asked for, and torch finds no GPU here")
    return count


def local_device(device: str, rank: int = 0) -> torch.device:
    gpus = local_gpus(device)
    return torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")


@contextmanager
def torch_settings(device: torch.device, threads: int | None, config: Config) -> Iterator[None]:
    """torch's are put back afterwards, since one worker runs inside the caller's own process."""
    threads_before = torch.get_num_threads()
    forced = config.reproducible and device.type == "cuda"
    forced = forced and not torch.are_deterministic_algorithms_enabled()
    if threads:
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        _tune_malloc(keep_freed=not config.cluster.sharding)
    if forced:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        if threads:
            torch.set_num_threads(threads_before)
        if forced:
            torch.use_deterministic_algorithms(False)


def _tune_malloc(keep_freed: bool) -> None:
    """glibc would return each step's large tensors to the system, and fault them in again.

    A sharded model frees whole blocks between its shards, and kept, they would undo its saving.
    """
    if platform.libc_ver()[0] == "glibc":
        # Ray trains on a thread, whose heaps ignore the trim threshold and heed only the pad.
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        megabytes = (512, 64, 32) if keep_freed else (32, 8, 2)
        for option, size in zip((trim_threshold, top_pad, mmap_threshold), megabytes, strict=True):
            ctypes.CDLL(None).mallopt(option, size * 2**20)
