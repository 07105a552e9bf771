"""Waiting for other processes."""

import time
from contextlib import suppress

import psutil


def wait_until(condition, what="a condition", seconds=240):
    """The limit only ends a test that has failed, so it is far above what a busy machine needs."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return found


def is_gone(pid):
    try:
        return not alive([psutil.Process(pid)])
    except psutil.NoSuchProcess:
        return True


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living
