"""A Transformer with `cluster.sharding: full`, without it, and in a bare FSDP2 loop."""

import json
import os
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import distsess as ds
from benchmarks import workloads as w
from benchmarks.ours import Timer

LENGTH = 32
LARGE, SMALL = (832, 12), (512, 6)
"""Width and depth for 108 and for 24 million parameters."""


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(w.WORDS, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )

    def forward(self, words: Tensor) -> Tensor:
        """The summed loss."""
        x, mask = (
            self.embedding(words[:, :-1]),
            nn.Transformer.generate_square_subsequent_mask(LENGTH),
        )
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = F.linear(x, self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), words[:, 1:].flatten(), reduction="sum")


def random_words(count: int) -> Tensor:
    return torch.randint(w.WORDS, (count, LENGTH + 1), generator=torch.Generator().manual_seed(0))


class Words(ds.Task):
    def __init__(self, shape: tuple[int, int], validation: int = 0) -> None:
        self.shape, self.sizes = (
            shape,
            {"train": 4096, "validation": validation, "test": validation},
        )
        self.notes = Path.cwd()

    def model(self) -> nn.Module:
        self.before = psutil.Process().memory_info().rss / 2**20
        return Transformer(*self.shape)

    def dataset(self, split: str) -> Any:
        return TensorDataset(random_words(size)) if (size := self.sizes[split]) else None

    def measure(self, model: Any, batch: Any) -> dict[str, ds.Sum]:
        loss = ds.Sum(model(batch[0]), len(batch[0]) * LENGTH)
        if not model.training:  # the test is the last thing that a run does
            peak = w.peak_megabytes()
            (self.notes / f"{os.getpid()}.peak").write_text(json.dumps([peak, peak - self.before]))
        return {"loss": loss}


def memory(workers: int, sharding: str | None) -> None:
    """Adam, with a commit after each update, a roll-back and the test."""
    config = ds.Config(
        run_dir="run",
        batch={"size": 4},
        validation={"every": "2 updates", "readings": 1, "patience": 0, "min_improvement": 9},
        stop={"max_updates": 5},
        checkpoint={"every": "1 updates", "keep": 1},
        cluster={"workers": workers, "sharding": sharding, "threads": 1},
        tracking={"enabled": False},
    )
    ds.TrainingSession(config, Words(LARGE, validation=4)).train()
    peaks, growths = zip(*(json.loads(p.read_text()) for p in Path().glob("*.peak")), strict=True)
    w.report(megabytes=max(peaks), growth=max(growths))


def speed(warm_up: int, updates: int, reproducible: bool = False) -> None:
    config = ds.Config(
        run_dir="run",
        reproducible=reproducible,
        batch={"size": w.BATCH, "micro_size": w.BATCH // 2},
        optimizer={"clip_norm": w.NORM_LIMIT},
        stop={"max_updates": warm_up + updates},
        cluster={"workers": 2, "sharding": "full", "threads": 1},
    )
    ds.TrainingSession(config, Words(SMALL), [Timer(warm_up, updates)]).train()


def bare_speed(warm_up: int, updates: int) -> None:
    arguments = (warm_up, updates, f"file://{Path.cwd()}/meeting")
    torch.multiprocessing.start_processes(_bare_rank, arguments, nprocs=2, start_method="fork")


def _bare_rank(rank: int, warm_up: int, updates: int, meeting: str) -> None:
    """No logging and no checkpoints, and the same fused optimiser as ours."""
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    model, watch = Transformer(*SMALL), w.Stopwatch(warm_up, updates)
    for module in (*model.blocks, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for update, words in enumerate(random_words(4096).split(w.BATCH), start=1):
        optimizer.zero_grad()
        (model(words.chunk(2)[rank]) / (w.BATCH // 2 * LENGTH)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), w.NORM_LIMIT)
        optimizer.step()
        if watch.tick(update, w.BATCH * LENGTH):
            if rank == 0:
                w.report(rate=watch.work / watch.seconds, seconds=watch.seconds)
            return
