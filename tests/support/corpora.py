"""Corpora of shards, and a task that tells who tokenised them."""

import os
import socket
import time
from pathlib import Path

import distsess as ds
from distsess.formats.text import read_rows
from distsess.tasks.language_model import LanguageModel
from tests.support.text import sentences, write


def write_shards(folder, count=3, lines=20):
    folder.mkdir(parents=True, exist_ok=True)
    return [write(folder / f"part-{n}.txt", sentences(lines, n)) for n in range(count)]


def samples(dataset):
    return [(s.tokens.tolist(), s.weight) for s in dataset.__getitems__(range(len(dataset)))]


def settings(run_dir, train, updates=2, **arguments):
    model = {"embedding": 4, "hidden": 4}
    return {
        "run_dir": str(run_dir),
        "task": {"name": "language_model", "train": train, "model": model, **arguments},
        "batch": {"size": 8},
        "stop": {"max_updates": updates},
        "tracking": {"enabled": False},
    }


def train(*arguments, **options):
    return ds.TrainingSession(ds.Config(**settings(*arguments, **options))).train()


class Numbers(LanguageModel):
    """A sample is a line of numbers. It notes each shard that it reads, and waits at `wait`."""

    def __init__(self, log, **arguments):
        super().__init__(**arguments)
        self.log = str(log)

    def cache_key(self, path):
        return "numbers"

    def sequences(self, path, use, counts):
        with Path(self.log).open("a") as log:
            print(Path(path).name, os.getpid(), socket.gethostname(), file=log)
        for _, text in read_rows(path, "utf-8", ["text"]):
            while text == "wait" and not Path(f"{self.log}.go").exists():
                time.sleep(0.02)
            if text not in ("", "wait"):
                counts["lines"] += 1
                yield list(map(int, (text if isinstance(text, str) else text["text"]).split()))


def readings(log):
    """The shard, process and host of each."""
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def write_numbers(folder, count=4):
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        write(folder / f"{n:04}.txt", [f"{n} {line} 1" for line in range(3)])
    return [([n, line, 1], 1.0) for n in range(count) for line in range(3)]
