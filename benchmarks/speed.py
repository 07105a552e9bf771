"""Alternates contenders, and prints each median ratio with its range.

    python -m benchmarks.speed [--corpus data/ptb] [--rounds 3] [GROUP ...]

Run nothing else meanwhile. The `gpu` group runs only when it is named.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).parents[1]
Contender = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Group:
    contenders: dict[str, Contender]
    ratios: list[tuple[str, str, str]]
    """Numerator, denominator and the figure to compare."""


def groups(corpus: Path, scratch: Path) -> dict[str, Group]:
    train = str(corpus / "ptb.train.txt")
    (tenfold := scratch / "tenfold.txt").write_text(Path(train).read_text() * 10)
    lines = (corpus / "ptb.valid.txt").read_text().splitlines(keepends=True)
    (validation := scratch / "validation.txt").write_text("".join(lines[:400]))
    # Ours warms up for longer, because Ray's and MLflow's processes are still starting.
    ours, peer = ({"corpus": train, "warm_up": n, "updates": 100} for n in (100, 10))
    two, one = {"workers": 2, "threads": 1}, {"workers": 1, "threads": 2}
    halves = {"size": 32, "micro_size": 16}  # as two workers cut it without `reproducible`
    gpu = {"corpus": train, "warm_up": 200, "updates": 1000, **one}
    gpt = {"corpus": train, "warm_up": 2, "updates": 10}
    chats = {"corpus": train, "chats": 48}
    packing = chats | {"packing": True}
    tuning = {"corpus": train, "updates": 20, "size": 4}
    sharded = {"warm_up": 10, "updates": 10}
    window = {"corpus": train, "validation": str(validation)}
    return {
        "two-workers": Group(
            {
                "built-in": ("ours:lstm", ours | two),
                "lightning": ("peers:lightning_lstm", peer | two),
                "reproducible": ("ours:lstm", ours | two | {"reproducible": True}),
                "in halves": ("ours:lstm", ours | two | {"reproducible": True, "batch": halves}),
                "own task": ("ours:lstm", ours | two | {"own": True}),
                "bare DDP": ("peers:bare_lstm", peer),
                "one thread": ("ours:lstm", ours | one | {"threads": 1, "warm_up": 20}),
                "matrix product": ("peers:matrix_product", {"threads": 2}),
                "its one thread": ("peers:matrix_product", {"threads": 1}),
            },
            [
                ("built-in", "lightning", "rate"),
                ("reproducible", "built-in", "rate"),
                ("in halves", "built-in", "rate"),
                ("own task", "lightning", "rate"),
                ("own task", "bare DDP", "rate"),
                ("built-in", "one thread", "rate"),
                ("built-in", "matrix product", "rate"),
                ("matrix product", "its one thread", "rate"),
            ],
        ),
        "one-worker": Group(
            {
                "built-in": ("ours:lstm", ours | one),
                "lightning": ("peers:lightning_lstm", peer | one),
                "own task": ("ours:lstm", ours | one | {"own": True}),
                "matrix product": ("peers:matrix_product", {"threads": 2}),
            },
            [
                ("built-in", "lightning", "rate"),
                ("own task", "lightning", "rate"),
                ("built-in", "matrix product", "rate"),
            ],
        ),
        "mlp": Group(
            {
                "ours": ("ours:mlp", {"warm_up": 2000, "updates": 6000}),
                "lightning": ("peers:lightning_mlp", {"warm_up": 500, "updates": 3000}),
            },
            [("ours", "lightning", "rate")],
        ),
        "window": Group(
            {
                "built-in": ("ours:window", window),
                "own task": ("ours:window", window | {"own": True}),
                "naive": ("peers:naive_window", {"validation": str(validation)}),
            },
            [("built-in", "naive", "seconds"), ("own task", "naive", "seconds")],
        ),
        "save": Group(
            {
                "a core free": ("ours:save", {"threads": 1}),
                "no core free": ("ours:save", {"threads": 2}),
                "torch.save": ("peers:blocking_save", {}),
            },
            [
                (cores, "torch.save", which)
                for cores in ("a core free", "no core free")
                for which in ("first", "later", "pause")
            ],
        ),
        "small-tensors": Group(
            {"ours": ("ours:save_small", {}), "torch.save": ("peers:save_small", {})},
            [("ours", "torch.save", "seconds")],
        ),
        "memory": Group({"ours": ("ours:memory", {}), "plain loop": ("peers:memory", {})}, []),
        "sharded": Group(
            {
                "ours": ("sharding:speed", sharded),
                "reproducible": ("sharding:speed", sharded | {"reproducible": True}),
                "bare FSDP2": ("sharding:bare_speed", sharded | {"warm_up": 2}),
            },
            [("ours", "bare FSDP2", "rate"), ("reproducible", "bare FSDP2", "rate")],
        ),
        "sharded-memory": Group(
            {
                "four": ("sharding:memory", {"workers": 4, "sharding": "full"}),
                "one": ("sharding:memory", {"workers": 1, "sharding": None}),
            },
            [("four", "one", "growth"), ("four", "one", "megabytes")],
        ),
        "corpus": Group(
            {
                "tenfold": ("ours:resume", {"corpus": str(tenfold), "updates": 500}),
                "single": ("ours:resume", {"corpus": train, "updates": 50}),
            },
            [("tenfold", "single", "seconds"), ("tenfold", "single", "megabytes")],
        ),
        "start": Group({"first update": ("ours:first_update", {})}, []),
        "causal-lm": Group(
            {"ours": ("ours:causal_lm", gpt), "Trainer": ("peers:hugging_face", gpt)},
            [("ours", "Trainer", "rate")],
        ),
        "chat": Group(
            {
                "ours, 2": ("chat:speed", chats | {"rows": 2}),
                "TRL, 2": ("chat:trl_speed", packing | {"per_device_train_batch_size": 2}),
                "ours, 1": ("chat:speed", chats | {"rows": 1}),
                "TRL, 1": ("chat:trl_speed", packing | {"per_device_train_batch_size": 1}),
            },
            [(f"ours, {n}", f"TRL, {n}", key) for n in (2, 1) for key in ("rate", "megabytes")],
        ),
        "chat-loss": Group(
            {"ours": ("chat:quality", tuning), "TRL": ("chat:trl_quality", tuning)},
            [("ours", "TRL", "millinats")],
        ),
        "gpu": Group(
            {
                "built-in": ("ours:lstm", gpu),
                "lightning": ("peers:lightning_lstm", gpu),
                "bf16": ("ours:lstm", gpu | {"precision": "bf16"}),
            },
            [("built-in", "lightning", "rate"), ("bf16", "built-in", "rate")],
        ),
    }


def measure(name: str, arguments: dict[str, Any], scratch: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        if name == "ours:resume":  # the first run stops nine tenths into the epoch
            run_contender(name, arguments, folder)
            arguments = arguments | {"updates": arguments["updates"] + 5}
        return run_contender(name, arguments, folder)


def run_contender(name: str, arguments: dict[str, Any], folder: str) -> dict[str, float]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.contender", name, json.dumps(arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    _, found, rest = done.stdout.partition("RESULT")
    if not found:
        raise SystemExit(f"{name} gave no result:\n{done.stderr}")
    return json.loads(rest.splitlines()[0])


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*")
    parser.add_argument("--corpus", type=Path, default=Path("data/ptb"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        known = groups(options.corpus.resolve(), Path(scratch))
        for title in options.groups or [name for name in known if name != "gpu"]:
            group, results = known[title], defaultdict(list)
            for _ in range(options.rounds):
                for label, (name, arguments) in group.contenders.items():
                    results[label].append(measure(name, arguments, Path(scratch)))
            print(title)
            for label, rounds in results.items():
                figures = (f"{key} {spread([r[key] for r in rounds], ',.2f')}" for key in rounds[0])
                print(f"  {label}: {'; '.join(figures)}")
            for top, bottom, key in group.ratios:
                ratios = [
                    a[key] / b[key] for a, b in zip(results[top], results[bottom], strict=True)
                ]
                print(f"  {top} / {bottom}, {key}: {spread(ratios, '.2f')}", flush=True)


if __name__ == "__main__":
    main()
