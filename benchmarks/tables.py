"""The `tabular` task's defaults beside ANNdotNET's published validation figures.

    python benchmarks/tables.py FOLDER [KEY=VALUE ...]

FOLDER holds ANNdotNET's own splits as NAME.train.ctf and NAME.valid.ctf. Each run is one
`distsess train` command with default settings but for the given keys, timed from start to exit. The
validation file both picks the candidate and gives the figure, as it did for ANNdotNET.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from distsess.candidate import open_candidate

SEEDS = range(1, 6)
PUBLISHED = {
    "iris": ("species", "accuracy", 0.85),
    "glass": ("GlassType", "accuracy", 0.714),
    "titanic": ("survived", "accuracy", 0.797),
    "concrete": ("SLUMP_cm_", "mse", 208.9),
}


def run(
    data: Path, folder: Path, name: str, seed: int, keys: list[str]
) -> tuple[float, float, float]:
    """The candidate's figure on the validation file, and the command's wall and CPU seconds."""
    target, metric, _ = PUBLISHED[name]
    files = {"train": f"{data / name}.train.ctf", "validation": f"{data / name}.valid.ctf"}
    config, run_dir = folder / "config.yaml", str(folder / f"{name}-{seed}")
    task = {"name": "tabular", **files, "target": target}
    config.write_text(json.dumps({"run_dir": run_dir, "seed": seed, "task": task}))
    before = os.times()
    command = [sys.executable, "-m", "distsess", "train", str(config), *keys]
    done = subprocess.run(command, capture_output=True)
    _, _, user, system, wall = (now - then for now, then in zip(os.times(), before, strict=True))
    if done.returncode:
        sys.exit(done.stderr.decode())
    return open_candidate(run_dir).evaluate(None).metrics[metric], wall, user + system


def row(data: Path, folder: Path, name: str, keys: list[str]) -> str:
    _, metric, published = PUBLISHED[name]
    figures, wall, cpu = zip(*(run(data, folder, name, seed, keys) for seed in SEEDS), strict=True)
    middle = round(median(figures), 3)  # the published figures have three places
    met = middle >= published if metric == "accuracy" else middle <= published
    return (
        f"| {name} | {metric} | {published} | {middle} ({'met' if met else 'missed'}) "
        f"| {min(figures):.3f} to {max(figures):.3f} | {max(wall):.0f} s | {max(cpu):.0f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    print("| Set | Metric | ANNdotNET | Median | Range | Most wall time | Most CPU time |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in PUBLISHED:
            print(row(options.folder, Path(folder), name, options.keys), flush=True)


if __name__ == "__main__":
    main()
