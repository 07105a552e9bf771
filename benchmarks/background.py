"""What every process of an embedded run costs while two workers train a task that sleeps.

    python -m benchmarks.background [--seconds 30] [--threads]

It reads the kernel's account of each thread, so it needs Linux, and no idle machine.
"""

import argparse
import re
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.recovery import Run
from tests.support.waiting import wait_until

_KINDS = r"^ray::\w+|gcs_server|raylet(?= )|\w+\.py|[\w.]+:\w+$|distsess train"
_SECONDS_TO_SETTLE = 10  # MLflow is imported and sets its database up meanwhile


def kind_of(process: psutil.Process) -> str:
    found = re.search(_KINDS, " ".join(process.cmdline()[:4]))
    return found[0] if found else process.name()


def tally(root: psutil.Process, by_thread: bool) -> tuple[Counter[str], Counter[str]]:
    """Nanoseconds on a CPU, and wake-ups."""
    nanoseconds, wakes = Counter[str](), Counter[str]()
    for process in (root, *root.children(recursive=True)):
        with suppress(OSError, psutil.Error):
            kind = f"{kind_of(process)} ({process.pid})"
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                name = f"{kind} {(thread / 'comm').read_text().strip()} {thread.name}"
                name = name if by_thread else kind
                nanoseconds[name] += int((thread / "schedstat").read_text().split()[0])
                status = (thread / "status").read_text()
                wakes[name] += int(re.findall(r"\nvoluntary_ctxt_switches:\s+(\d+)", status)[0])
    return nanoseconds, wakes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--threads", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(Path(scratch), 10**6, plain=True, workers=2)
        tracking = ["tracking.enabled=true", f"tracking.uri=sqlite:///{scratch}/mlflow.db"]
        with subprocess.Popen([*run.command, *tracking], stderr=subprocess.DEVNULL) as driver:
            try:
                began = time.monotonic()
                wait_until(run.steps, "the first update")
                print(f"The first update took {time.monotonic() - began:.1f} s", flush=True)
                time.sleep(_SECONDS_TO_SETTLE)
                before = tally(psutil.Process(driver.pid), options.threads)
                time.sleep(options.seconds)
                after = tally(psutil.Process(driver.pid), options.threads)
            finally:
                driver.terminate()
    nanoseconds, wakes = (late - early for late, early in zip(after, before, strict=True))
    for each in (nanoseconds, wakes):
        outside = sum(count for name, count in each.items() if "RayTrainWorker" not in name)
        each.update({"All": each.total(), "All but the workers": outside})
    print("% of a core  Wake-ups a second")
    for name, spent in nanoseconds.most_common():
        share, rate = spent / 1e7 / options.seconds, wakes[name] / options.seconds
        print(f"{share:11.2f}  {rate:17.1f}  {name}")


if __name__ == "__main__":
    main()
