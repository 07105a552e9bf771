"""The layers between embedding and output. Each can carry on from the state it returned.

Inputs are (time, row, features), and every tensor of a state has the row as its second dimension.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distsess.tasks.language_model.options import ModelOptions

State = tuple[Tensor, ...]
Body = Callable[[Tensor, State], tuple[Tensor, State]]


class Recurrent(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        kind = nn.LSTM if options.type == "lstm" else nn.GRU
        sizes = [options.embedding] + [options.hidden] * (options.layers - 1)
        # One module a layer: cuDNN's own dropout keeps a generator that no seed or resume reaches.
        self.layers = nn.ModuleList(kind(size, options.hidden) for size in sizes)
        self.dropout = nn.Dropout(options.dropout)

    def thinned(self, share: float) -> Body:
        """Itself with this share of the hidden-to-hidden weights dropped, the same at each call."""
        layers: Any = self.layers
        return partial(self, hidden=[F.dropout(layer.weight_hh_l0, share) for layer in layers])

    def forward(
        self, x: Tensor, state: State, hidden: Sequence[Tensor] = ()
    ) -> tuple[Tensor, State]:
        """`hidden` stands in for each layer's hidden-to-hidden weights."""
        # Many CPUs have no bf16 LSTM, and rounding errors would pile up from step to step.
        with torch.autocast(x.device.type, enabled=False):
            return self._run(x, state, hidden)

    def _run(self, x: Tensor, state: State, hidden: Sequence[Tensor]) -> tuple[Tensor, State]:
        after: list[Tensor] = []
        for depth, layer in enumerate(self.layers):
            x = self.dropout(x) if depth else x
            run = partial(_with_hidden_weights, layer, hidden[depth]) if hidden else layer
            if isinstance(layer, nn.LSTM):
                x, pair = run(x, state[2 * depth : 2 * depth + 2] or None)
                after += pair
            else:
                x, last = run(x, state[depth] if state else None)
                after.append(last)
        return x, tuple(after)


def _with_hidden_weights(layer: Any, hidden: Tensor, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    """As `layer(x, state)`. Swapping the module's weight would have cuDNN move all its others."""
    weights = layer.weight_ih_l0, hidden, layer.bias_ih_l0, layer.bias_hh_l0
    # With biases, one layer, no dropout, in training, one direction, time first.
    settings = True, 1, 0.0, True, False, False
    zeros = x.new_zeros(1, x.shape[1], layer.hidden_size)
    if isinstance(layer, nn.GRU):
        return torch.gru(x, zeros if state is None else state, weights, *settings)
    x, *pair = torch.lstm(x, state or (zeros, zeros), weights, *settings)
    return x, pair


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
