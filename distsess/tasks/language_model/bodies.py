"""The layers between embedding and output. Each can carry on from the state it returned.

Inputs are (time, row, features), and every tensor of a state has the row as its second dimension.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distsess.tasks.language_model.options import ModelOptions

State = tuple[Tensor, ...]


class Recurrent(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        kind = nn.LSTM if options.type == "lstm" else nn.GRU
        sizes = [options.embedding] + [options.hidden] * (options.layers - 1)
        # One module a layer: cuDNN's own dropout keeps a generator that no seed or resume reaches.
        self.layers = nn.ModuleList(kind(size, options.hidden) for size in sizes)
        self.dropout = nn.Dropout(options.dropout)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        # Many CPUs have no bf16 LSTM, and rounding errors would pile up from step to step.
        with torch.autocast(x.device.type, enabled=False):
            return self._run(x, state)

    def _run(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        after: list[Tensor] = []
        for depth, layer in enumerate(self.layers):
            x = self.dropout(x) if depth else x
            if isinstance(layer, nn.LSTM):
                x, pair = layer(x, state[2 * depth : 2 * depth + 2] or None)
                after += pair
            else:
                x, last = layer(x, state[depth] if state else None)
                after.append(last)
        return x, tuple(after)


class Transformer(nn.Module):
    """Attention over a sliding window, with a penalty that grows with distance (ALiBi).

    With no table of positions, a sentence may be longer than any seen in training.
    """

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.heads, self.context = options.heads, options.context
        same = options.embedding == options.hidden
        self.widen = nn.Identity() if same else nn.Linear(options.embedding, options.hidden)
        self.layers = nn.ModuleList(_Block(options) for _ in range(options.layers))
        self.norm = nn.LayerNorm(options.hidden)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        x = self.widen(x)
        penalties = self._penalties(x, len(state[0]) if state else 0)
        after = []
        for depth, layer in enumerate(self.layers):
            x, memory = layer(x, state[depth] if state else None, penalties)
            after.append(memory[-self.context :])
        return self.norm(x), tuple(after)

    def _penalties(self, x: Tensor, remembered: int) -> Tensor:
        keys = torch.arange(remembered + len(x), device=x.device)
        distance = keys[remembered:, None] - keys
        ranks = torch.arange(1, self.heads + 1, device=x.device, dtype=x.dtype)
        slopes = torch.exp2(-8 * ranks / self.heads)[:, None, None]
        hidden = (distance < 0) | (distance >= self.context)
        return (-slopes * distance).masked_fill(hidden, -torch.inf)[None]


class _Block(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, self.heads = options.hidden, options.heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(options.dropout)

    def forward(self, x: Tensor, past: Tensor | None, penalties: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(x)
        memory = self.key_value(normed)
        if past is not None:
            memory = torch.cat([past, memory])
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).permute(1, 2, 0, 3)
            for part in (self.query(normed), *memory.chunk(2, dim=2))
        )
        attended = F.scaled_dot_product_attention(query, key, value, penalties)
        x = x + self.dropout(self.mix(attended.permute(2, 0, 1, 3).flatten(2)))
        return x + self.dropout(self.feed_forward(x)), memory
