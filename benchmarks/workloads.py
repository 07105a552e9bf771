"""The models and data that every contender shares, written as a tutorial would write them."""

import json
import resource
import time
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

BATCH, LENGTH, RATE, NORM_LIMIT = 32, 25, 0.1, 5.0
EMBEDDING, HIDDEN, WORDS = 100, 256, 10_001
PADDING = -100
SAVES = 6
FLOPS_PER_TOKEN = 6 * (4 * HIDDEN * (EMBEDDING + HIDDEN) + HIDDEN * WORDS)


def pieces(path: str) -> list[list[int]]:
    """Sentences with their markers, cut as the built-in task cuts them."""
    ids: dict[str, int] = {}
    cut = []
    for line in Path(path).read_text().splitlines():
        words = [ids.setdefault(word, len(ids)) for word in ("<s>", *line.split(), "</s>")]
        cut += [words[at : at + LENGTH] for at in range(0, len(words) - 1, LENGTH)]
    return cut


def padded(batch: list[list[int]]) -> tuple[Tensor, Tensor]:
    inputs = pad_sequence([torch.tensor(piece[:-1]) for piece in batch], True)
    return inputs, pad_sequence([torch.tensor(piece[1:]) for piece in batch], True, PADDING)


class PlainLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, HIDDEN, batch_first=True)
        self.output = nn.Linear(HIDDEN, WORDS)

    def forward(self, inputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
        logits = self.output(self.lstm(self.embedding(inputs))[0])
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)


def tiny_mlp(dropout: float = 0.0) -> nn.Module:
    middle = [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), *middle, nn.Linear(32, 1))


def tiny_rows(count: int, seed: int = 0) -> TensorDataset:
    x = torch.randn(count, 17, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x[:, :16], x.sum(1, keepdim=True).sin())


def many_small_tensors() -> nn.Module:
    return nn.ModuleList(nn.Linear(16, 16) for _ in range(2500))


def deep_mlp(width: int) -> nn.Module:
    """It has 200 MB at a width of 2048."""
    middle = (layer for _ in range(12) for layer in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(nn.Linear(16, width), *middle, nn.Linear(width, 1))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def report_growth(before: float) -> None:
    """Of peak memory since `before`, over the bytes of the wide `deep_mlp`."""
    with torch.device("meta"):
        size = sum(parameter.nbytes for parameter in deep_mlp(2048).parameters())
    report(multiple=(peak_megabytes() - before) * 2**20 / size)


def report(**figures: float) -> None:
    """How a contender's process hands its result to the harness."""
    print("RESULT", json.dumps(figures), flush=True)


def report_saves(held: list[float], paused: list[float]) -> None:
    """`held` is the pause and whatever the updates beside the write lose."""
    report(first=held[0], later=mean(held[1:]), pause=mean(paused[1:]))


class Stopwatch:
    """Times the `updates` that follow `warm_up` updates."""

    def __init__(self, warm_up: int, updates: int) -> None:
        self.warm_up, self.last = warm_up, warm_up + updates
        self.began = self.seconds = 0.0
        self.work: float | Tensor = 0.0

    def tick(self, update: int, work: float | Tensor) -> bool:
        """Call after an update, with the work since the last call. True when the time is taken."""
        if update in (self.warm_up, self.last):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.began, self.seconds = time.perf_counter(), time.perf_counter() - self.began
        if self.warm_up < update <= self.last:
            self.work = self.work + work
        return update == self.last
