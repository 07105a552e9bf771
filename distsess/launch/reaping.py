"""Ends the processes that one of ours started."""

from contextlib import suppress

import psutil


def kill_descendants(pid: int) -> None:
    """Stops them all before killing any, so that none can start another or lose its parent."""
    stopped: set[psutil.Process] = set()
    with suppress(psutil.Error):
        while running := set(psutil.Process(pid).children(recursive=True)) - stopped:
            for process in running:
                with suppress(psutil.Error):
                    process.suspend()
            stopped |= running
    for process in stopped:
        with suppress(psutil.Error):
            process.kill()
