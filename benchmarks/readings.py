"""Whether the median of 7 readings earns its cost against a single reading.

    python -m benchmarks.readings [--corpus data/ptb] [--jobs 1]

TheanoLM's recipe, with a smaller model, on the first 3,000 training sentences of the Penn Treebank.
It validates three times an epoch on 400 sentences, and is scored on the rest of that file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.speed import ROOT, spread

SEEDS = range(1, 6)


def train(scratch: Path, readings: int, seed: int) -> dict[str, float]:
    overrides = {
        "run_dir": scratch / f"{readings}-{seed}",
        "seed": seed,
        **{f"task.{split}": scratch / split for split in ("train", "validation", "test")},
        "task.vocabulary.max_size": 2000,
        "task.model": "{embedding: 48, hidden: 64, init_std: 0.01}",
        "validation": f"{{per_epoch: 3, patience: 0, readings: {readings}}}",
        "cluster": "{workers: 1, threads: 1}",
        "tracking.enabled": False,
    }
    command = [
        sys.executable,
        "-m",
        "distsess",
        "train",
        ROOT / "configs/ptb-theanolm.yaml",
        "--json",
    ]
    command += [f"{key}={value}" for key, value in overrides.items()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    result = json.loads(done.stdout)
    return {
        "perplexity": result["test"]["perplexity"],
        "roll-backs": len(result["rollbacks"]),
        "updates": result["spent"]["updates"],
        "seconds": result["spent"]["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("data/ptb"))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    text, held_out = (
        (options.corpus / name).read_text().splitlines(keepends=True)
        for name in ("ptb.train.txt", "ptb.valid.txt")
    )
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        parts = {"train": text[:3000], "validation": held_out[:400], "test": held_out[400:]}
        for split, lines in parts.items():
            Path(scratch, split).write_text("".join(lines))
        pending = {n: pool.map(partial(train, Path(scratch), n), SEEDS) for n in (1, 7)}
        for readings, results in pending.items():
            runs = list(results)
            figures = (f"{key} {spread([run[key] for run in runs], ',.1f')}" for key in runs[0])
            print(f"{readings} readings: {'; '.join(figures)}")
            print("  by seed:", *(f"{run['perplexity']:.2f}" for run in runs), flush=True)


if __name__ == "__main__":
    main()
