"""A small language model with all that sharding finds awkward."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import distsess as ds

WORDS = 23


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 3 * width + 1), nn.Linear(3 * width + 1, width)
        self.never_used = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Stack(nn.Module):
    """Its weights are tied, frozen, scalar, seldom used, and of sizes that no workers divide."""

    def __init__(self, width, depth, dropout, checkpointed):
        super().__init__()
        self.embedding, self.checkpointed = nn.Embedding(WORDS, width), checkpointed
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.blocks[0].up.requires_grad_(False)
        self.output = nn.Linear(width, WORDS, bias=False)
        self.output.weight = self.embedding.weight
        self.heat, self.seldom = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.zeros(1))

    def forward(self, words):
        x = self.embedding(words)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        if (marked := words[:, :1, None] == 0).any():
            x = x + marked * self.seldom
        return self.output(x) * self.heat


class Stacked(ds.Task):
    def __init__(self, width=13, depth=3, dropout=0.1, checkpointed=False, poisoned=None):
        self.shape, self.poisoned = (width, depth, dropout, checkpointed), poisoned

    def model(self):
        return Stack(*self.shape)

    def dataset(self, split):
        size = {"train": 43, "validation": 11, "test": 5}[split]
        words = torch.randint(WORDS, (size, 6), generator=torch.Generator().manual_seed(size))
        return list(enumerate(words))

    def measure(self, model, batch):
        index, words = batch
        logits = model(words[:, :-1]).float().transpose(1, 2)
        losses = F.cross_entropy(logits, words[:, 1:], reduction="none").sum(1)
        if model.training and self.poisoned is not None:
            losses = losses / (index != self.poisoned)
        return {"loss": ds.Sum(losses.sum(), words[:, 1:].numel()), "index": ds.Rows(index)}

    def summarize(self, sums):
        in_order = (
            {"order": float(sums["index"].values.diff().eq(1).all())} if "index" in sums else {}
        )
        return super().summarize(sums) | in_order
