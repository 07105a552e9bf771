"""How a job gets to a worker in another process."""

import os
import pickle
import socket
import sys
from contextlib import suppress
from pathlib import Path

import cloudpickle

from distsess.engine.process_settings import adopt_process_settings, process_settings
from distsess.errors import InputError
from distsess.worker.job import Job


def pack(job: Job) -> bytes:
    try:
        return pickle.dumps((str(Path.cwd()), sys.path, process_settings(), cloudpickle.dumps(job)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"the task, hooks and callbacks must be picklable to reach other workers: {error}. "
            "Open files and connections inside their methods, not in __init__."
        ) from None


def unpack(packed: bytes) -> Job:
    """Relative paths, the user's modules and torch then mean here what they meant in the driver."""
    folder, paths, settings, pickled = pickle.loads(packed)
    adopt_process_settings(settings)
    with suppress(OSError):
        os.chdir(folder)
    sys.path += [path for path in (folder, *paths) if path not in sys.path]
    try:
        return cloudpickle.loads(pickled)  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        raise InputError(
            f"the worker on {socket.gethostname()} cannot import {error.name!r}. Install it on "
            "every node, or use `distsess submit`, which ships the current folder."
        ) from None
