"""The `tabular` task's defaults beside ANNdotNET's published validation figures.

    python benchmarks/tables.py FOLDER

FOLDER holds ANNdotNET's own splits as NAME.train.ctf and NAME.valid.ctf. Each run is one
`distsess train` command with default settings, timed from start to exit. The validation file both
picks the candidate and gives the figure, as it did for ANNdotNET.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SEEDS = range(1, 6)
PUBLISHED = {
    "iris": ("species", "accuracy", 0.85),
    "glass": ("GlassType", "accuracy", 0.714),
    "titanic": ("survived", "accuracy", 0.797),
    "concrete": ("SLUMP_cm_", "mse", 208.9),
}


def distsess(*arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, "-m", "distsess", *arguments], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done.stdout.decode()


def run(data: Path, name: str, seed: int) -> tuple[float, float]:
    """The candidate's figure on the validation file, and the seconds that training took."""
    target, metric, _ = PUBLISHED[name]
    files = {"train": f"{data / name}.train.ctf", "validation": f"{data / name}.valid.ctf"}
    with tempfile.TemporaryDirectory() as folder:
        config, run_dir = Path(folder, "config.yaml"), f"{folder}/run"
        task = {"name": "tabular", **files, "target": target}
        config.write_text(json.dumps({"run_dir": run_dir, "seed": seed, "task": task}))
        started = time.perf_counter()
        distsess("train", config)
        seconds = time.perf_counter() - started
        return json.loads(distsess("evaluate", run_dir, "--json"))["metrics"][metric], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    data = parser.parse_args().folder
    print("| Set | Metric | ANNdotNET | Median | Range | Slowest run | Verdict |")
    print("|---|---|---|---|---|---|---|")
    for name, (_, metric, published) in PUBLISHED.items():
        figures, seconds = zip(*(run(data, name, seed) for seed in SEEDS), strict=True)
        middle = round(median(figures), 3)  # the published figures have three places
        met = middle >= published if metric == "accuracy" else middle <= published
        spread = f"{min(figures):.3f} to {max(figures):.3f}"
        row = name, metric, published, middle, spread, f"{max(seconds):.0f} s"
        print("", *row, "met" if met else "missed", sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
