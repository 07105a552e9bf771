"""A RayJob's entrypoint: runs `distsess train`, and decides whether KubeRay should try again.

KubeRay builds a new cluster for a job that has FAILED, whatever its exit status, and none for one
that is STOPPED. So where a new cluster would not help, the job has Ray stop it.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from distsess.config.keys import Config
from distsess.config.text import parse_yaml
from distsess.errors import ExplainedError, InputError
from distsess.launch.ray.own_job import cpus_by_node, stop_job
from distsess.launch.ray.relay import threads_of
from distsess.s3 import Bucket
from distsess.store.folder import Folder
from distsess.store.lease import Holder, read_holder

_BAD_INPUT = 2
_LOOK_SECONDS = 2.0
_SECONDS_TO_BE_STOPPED = 60.0


def main(job_id: str, text: str) -> int:
    why: str | None
    try:
        config = Config(**parse_yaml(text, "the job's configuration"))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        status, why = _BAD_INPUT, "Its configuration needs mending"
    else:
        status, why = supervise(config, text)
    if why:
        print(f"Stopping the job, so that it gets no new cluster. {why}.", file=sys.stderr)
        stop_job(job_id)
        time.sleep(_SECONDS_TO_BE_STOPPED)  # to exit before Ray's SIGTERM would count as failing
    return status


def supervise(config: Config, text: str) -> tuple[int, str | None]:
    """The exit status of `train`, and the reason if the job should not be tried again."""
    stores, is_second_try = _stores_of(config), False
    while True:
        nodes = _wait_for_room(config.cluster.fewest * threads_of(config.cluster))
        before, was_held = _holder(config.run_dir)
        status, terminated = _train(text)
        after, _ = _holder(config.run_dir)
        if status and after and after != before and after.asked_to_stop:
            return status, "`distsess stop` asked for it"
        # A passing fault can look like bad input: the last cluster has the folder as it drains,
        if status != _BAD_INPUT or was_held or terminated:
            return status, None
        # the workers do not fit because a pod has just gone,
        if not nodes <= cpus_by_node().keys():
            continue
        # or S3 is down, or was so a moment ago.
        if any(store.is_down() for store in stores):
            return status, None
        if is_second_try or not stores:
            return status, "The error above needs mending"
        print("Trying once more, in case S3 was down.", file=sys.stderr)
        is_second_try = True


def _stores_of(config: Config) -> list[Bucket]:
    """One for each bucket that the run names. A tracker's cannot fail a run."""
    stores = {}
    for uri in _s3_uris(config.given() | {"tracking": None}):
        with suppress(InputError):  # `train` says what is wrong with the URI
            store = Bucket(uri, patient=True)
            stores[store.name, uri.partition("?")[2]] = store
    return list(stores.values())


def _s3_uris(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.startswith("s3://"):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _s3_uris(item)


def _wait_for_room(cpus: int) -> set[str]:
    """The nodes, once there are enough. A head that replaces a lost one starts without any."""
    told = False
    while sum((nodes := cpus_by_node()).values()) < cpus:
        if not told:
            print("Waiting for worker pods.", file=sys.stderr)
            told = True
        time.sleep(_LOOK_SECONDS)
    return set(nodes)


def _holder(run_dir: str) -> tuple[Holder | None, bool]:
    """Who had the run folder last, and whether they seem to have it still."""
    with suppress(ExplainedError):  # `train` says what is wrong with the folder
        folder = Folder(run_dir)
        holder = read_holder(folder)
        return holder, bool(holder and holder.seems_alive(folder))
    return None, False


def _train(text: str) -> tuple[int, bool]:
    """Ray signals each process of a job that it stops, and this one must outlast the save."""
    heard: list[int] = []
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        command = [sys.executable, "-P", "-m", "distsess", "train", "/dev/stdin"]
        status = subprocess.run(command, input=text, text=True).returncode
    finally:
        signal.signal(signal.SIGTERM, before)
    return status if status >= 0 else 128 - status, bool(heard)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.stdin.read()))
