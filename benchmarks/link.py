"""Plain, compressed and reproducible exchanges between two Ray nodes on a rate-limited link.

    python -m benchmarks.link [--corpus data/ptb] [--megabits 200] [--rounds 3]

It builds network namespaces as the tests do, so it needs root and the `dev` extra.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.speed import ROOT, spread
from tests.support.ray_cluster import Cluster, Machine

EXCHANGES = {"plain": (None, False), "fp16": ("fp16", False), "reproducible": (None, True)}


def limit_rate(machine: Machine, megabits: int) -> None:
    machine.shell(f"tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 256kb latency 100ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("data/ptb"))
    parser.add_argument("--megabits", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options, seconds = parser.parse_args(), defaultdict(list)
    work = {"corpus": str((options.corpus / "ptb.train.txt").resolve()), "workers": 2, "threads": 1}
    work |= {"warm_up": 2, "updates": 10, "tracking": {"enabled": False}}
    with Cluster() as cluster:
        cluster.environment["PYTHONPATH"] = str(ROOT)
        head = cluster.start_head("--num-cpus=1", "--include-dashboard=false")
        for machine in (head, cluster.start_worker("--num-cpus=1")):
            limit_rate(machine, options.megabits)
        for _ in range(options.rounds):
            for name, (compression, reproducible) in EXCHANGES.items():
                placed = {"workers": 2, "address": cluster.address, "compression": compression}
                arguments = json.dumps(work | {"cluster": placed, "reproducible": reproducible})
                with tempfile.TemporaryDirectory() as folder:
                    command = (sys.executable, "-m", "benchmarks.contender", "ours:lstm", arguments)
                    done = head.run(*command, cwd=folder)
                assert "RESULT" in done.stdout, done.stderr
                result = json.loads(done.stdout.partition("RESULT")[2])
                seconds[name].append(result["seconds"] / work["updates"])
    for name, each in seconds.items():
        ratios = [plain / own for plain, own in zip(seconds["plain"], each, strict=True)]
        print(f"{name}: seconds an update {spread(each, '.3f')}, speed {spread(ratios, '.2f')}")


if __name__ == "__main__":
    main()
