"""Fuzzes a parser that the project wrote: `python -m tests.fuzz libsvm`, or `make fuzz` for all.

The corpus, the findings and libFuzzer's log stay in build/fuzz/NAME. Each input starts with one
byte that picks options. A finding stays until `--replay` shows that it is mended.
"""

import argparse
import re
import resource
import subprocess
import sys
import time

from tests.fuzz.trial import TARGETS, Trial, folder_of


def fuzz(name, seconds):
    """A crash in native code ends libFuzzer, which is then started again for the time left."""
    folder, began = folder_of(name), time.monotonic()
    with (folder / "log").open("w") as log:
        while (left := round(began + seconds - time.monotonic())) > 0:
            known = findings(name)
            command = [sys.executable, "-m", "tests.fuzz.campaign", name, str(left)]
            if subprocess.run(command, stdout=log, stderr=log).returncode == 0:
                break
            if findings(name) == known:
                raise SystemExit(f"{name}: the fuzzer failed; see {log.name}")
    counts = re.findall(rb"number_of_executed_units: (\d+)", (folder / "log").read_bytes())
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{name}: {sum(map(int, counts)):,} inputs in {time.monotonic() - began:.0f} s, "
        f"{used.ru_utime + used.ru_stime:.0f} s of CPU, {used.ru_maxrss // 1024:,} MB at most"
    )


def replay(name):
    trial, old = Trial(name), findings(name)
    inputs = [path.read_bytes() for path in [*old, *(folder_of(name) / "corpus").iterdir()]]
    broken = {trial.run(data) for data in inputs}
    for path in set(old) - broken:
        path.unlink()
        path.with_suffix(".txt").unlink(missing_ok=True)
    print(f"{name}: {len(inputs):,} inputs replayed")


def findings(name):
    return sorted(path for path in (folder_of(name) / "findings").iterdir() if not path.suffix)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--replay", action="store_true", help="only rerun the findings and corpus")
    options = parser.parse_args()
    if options.replay:
        replay(options.name)
    else:
        fuzz(options.name, options.seconds)
    for path in findings(options.name):
        print(f"  found: {path}")
    return bool(findings(options.name))


if __name__ == "__main__":
    raise SystemExit(main())
