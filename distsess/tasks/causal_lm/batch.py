"""Texts as padded rows, and their losses with no logits for the padding."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distsess.formats.text_mixture import Sample

_POSITIONS_AT_ONCE = 1024  # without gradients; their logits are most of the memory


class PaddedTexts(NamedTuple):
    inputs: Tensor
    """Token ids, (row, time). Padding is on the right, where causal attention never looks."""
    positions: Tensor
    """Where the targets are in the flattened inputs."""
    targets: Tensor
    weights: Tensor
    row_bounds: np.ndarray
    """Where each row's targets start, and where the last row's end."""
    lengths: list[int]
    """Each sample's number of targets."""


def lay_out(samples: Sequence[Sample], cut: Callable[[Any], Sequence[Any]]) -> PaddedTexts:
    rows = [piece for sample in samples for piece in cut(sample.tokens)]
    row_lengths = np.array([len(row) - 1 for row in rows])
    real = np.arange(row_lengths.max()) < row_lengths[:, None]
    inputs = np.zeros(real.shape, np.int64)
    inputs[real] = np.concatenate([row[:-1] for row in rows])
    targets = np.concatenate([row[1:] for row in rows], dtype=np.int64)
    lengths = [len(sample.tokens) - 1 for sample in samples]
    weights = np.repeat([sample.weight for sample in samples], lengths)
    return PaddedTexts(
        torch.from_numpy(inputs),
        torch.from_numpy(np.flatnonzero(real)),
        torch.from_numpy(targets),
        torch.from_numpy(weights),
        np.cumsum([0, *row_lengths]),
        lengths,
    )


def token_losses(model: Any, batch: PaddedTexts) -> Tensor:
    """Minus the log-probability of each target, in order."""
    rows, width = batch.inputs.shape
    step = rows if torch.is_grad_enabled() else max(1, _POSITIONS_AT_ONCE // width)
    losses = []
    for first in range(0, rows, step):
        last = min(first + step, rows)
        own = slice(batch.row_bounds[first], batch.row_bounds[last])
        logits = _logits(model, batch.inputs[first:last], batch.positions[own] - first * width)
        losses.append(F.cross_entropy(logits, batch.targets[own], reduction="none"))
    return torch.cat(losses)


def _logits(model: Any, inputs: Tensor, positions: Tensor) -> Tensor:
    # A hook, not our own call of the last layer: some models scale or cap what that layer returns.
    def drop_padding(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0].flatten(0, 1).index_select(0, positions)[None]

    with model.get_output_embeddings().register_forward_pre_hook(drop_padding):
        logits: Tensor = model(input_ids=inputs, use_cache=False).logits.flatten(0, 1)
    # A model that only borrows that layer's weight has run no hook.
    return logits if len(logits) == len(positions) else logits.index_select(0, positions)
