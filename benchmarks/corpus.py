"""Time and peak memory to tokenise a generated corpus of shards, and one ten times its size.

python benchmarks/corpus.py --megabytes 1000
"""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

WORDS_A_DOCUMENT, SAMPLES_READ = 400, 2000


def vocabulary() -> tuple[np.ndarray, np.ndarray]:
    """The words of Python's manual, and their frequencies."""
    manual = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py").read_text()
    counts = Counter(re.findall(r"[A-Za-z]+[,.]?", manual))
    return np.array(list(counts), object), np.array(list(counts.values())) / counts.total()


def write_shard(path: Path, size: int, seed: int) -> None:
    (words, shares), draw, texts = vocabulary(), np.random.default_rng(seed), []
    while size > 0:
        for document in draw.choice(words, (64, WORDS_A_DOCUMENT), p=shares):
            texts.append(" ".join(document))
            size -= len(texts[-1])
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path)
    else:
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def open_corpus(folder: str, model: str) -> None:
    """What `distsess train` does before its first update, and then what a worker does."""
    from distsess.tasks.causal_lm import CausalLM
    from distsess.tracking.console import Console

    task = CausalLM(model=model, train=folder)
    task.prepare()
    with Console():
        began = time.monotonic()
        task.take_inventory()
        dataset = task.dataset("train")
        opened = time.monotonic()
    assert dataset is not None
    indices = np.random.default_rng(0).integers(len(dataset), size=SAMPLES_READ).tolist()
    tokens = sum(len(dataset[index].tokens) for index in indices) * len(dataset) / SAMPLES_READ
    print(json.dumps([opened - began, (time.monotonic() - opened) / SAMPLES_READ, tokens]))


def measured(folder: Path, model: str, cache: Path) -> list[float]:
    """With the peak of all its processes' memory, in which a shared page counts once."""
    command = [sys.executable, __file__, "--model", model, "--open", str(folder)]
    environment, peak = os.environ | {"DISTSESS_CACHE": str(cache)}, 0
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.25)
        return [*json.loads(process.stdout.read()), peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000, help="of the larger corpus")
    parser.add_argument("--shards", type=int, default=4, help="of the smaller corpus")
    parser.add_argument("--larger-shards", action="store_true", help="not ten times as many")
    parser.add_argument("--format", choices=["parquet", "jsonl"], default="parquet")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--open", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.open:
        open_corpus(options.open, options.model)
        return
    print("| Text | Shards | Tokens | Tokenising | Peak memory | Opening again | A sample |")
    print("|---|---|---|---|---|---|---|")
    for times in (1, 10):
        megabytes = options.megabytes * times / 10
        shards = options.shards * (1 if options.larger_shards else times)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "corpus")).mkdir()
            for n in range(shards):
                write_shard(folder / f"{n:05}.{options.format}", int(megabytes * 1e6 / shards), n)
            cold, _, tokens, peak = measured(folder, options.model, Path(scratch, "cache"))
            warm, sample, _, _ = measured(folder, options.model, Path(scratch, "cache"))
        print(
            f"| {megabytes:,.0f} MB | {shards:,} | {tokens / 1e6:,.1f} million | {cold:.1f} s "
            f"| {peak / 1e6:,.0f} MB | {warm:.2f} s | {sample * 1e6:.0f} µs |",
            flush=True,
        )


if __name__ == "__main__":
    main()
