"""Samples as padded rows of tokens.

A sample is an array of token ids, in whose high bits the two marks below may be set.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distsess.formats.text_mixture import Sample

GIVEN = 1 << 30
"""The model reads this token and is not asked to predict it."""
OPENS = 1 << 29
"""A document begins here, in a packed sample."""
ID = OPENS - 1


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
    row_lengths: list[int]
    position_ids: Tensor | None
    """Given if rows are packed. They restart with each document, and with the padding."""


def documents_of(tokens: np.ndarray) -> list[np.ndarray]:
    return np.split(tokens, np.flatnonzero(tokens & OPENS)[1:])


def lay_out(
    samples: Sequence[Sample], cut: Callable[[Any], Sequence[Any]], reads_last: bool = False
) -> PaddedTexts:
    """A piece's last token predicts nothing, so it is an input only if the model `reads_last`."""
    rows: list[list[np.ndarray]] = []
    lengths, is_packed = [], False
    for sample in samples:
        tokens, first = np.asarray(sample.tokens), len(rows)
        if tokens[0] & OPENS:
            rows.append(documents_of(tokens))
            is_packed = True
        else:
            rows += [[piece] for piece in cut(tokens)]
        lengths.append(sum(_count_targets(piece) for row in rows[first:] for piece in row))
    rows = rows or [[np.zeros(2, np.int64) | GIVEN]]  # a model needs something to read
    pieces = [piece for row in rows for piece in row]
    read = [piece if reads_last else piece[:-1] for piece in pieces]
    ends = np.full(int(reads_last), GIVEN, np.int64)  # nothing follows a piece's last token
    following = np.concatenate([np.concatenate([piece[1:], ends]) for piece in pieces])
    row_lengths = np.array([sum(len(piece) - 1 + len(ends) for piece in row) for row in rows])
    real = np.arange(row_lengths.max()) < row_lengths[:, None]
    inputs = np.zeros(real.shape, np.int64)
    inputs[real] = np.concatenate(read) & ID
    trained = following & GIVEN == 0
    positions = np.flatnonzero(real)[trained]
    position_ids = np.arange(real.shape[1]) - row_lengths[:, None]
    position_ids[real] = np.concatenate([np.arange(len(piece)) for piece in read])
    return PaddedTexts(
        torch.from_numpy(inputs),
        torch.from_numpy(positions),
        torch.from_numpy(following[trained] & ID),
        torch.from_numpy(np.repeat([sample.weight for sample in samples], lengths)),
        np.searchsorted(positions, np.arange(len(rows) + 1) * real.shape[1]),
        lengths,
        row_lengths.tolist(),
        torch.from_numpy(position_ids) if is_packed else None,
    )


def _count_targets(piece: np.ndarray) -> int:
    return int(np.count_nonzero(piece[1:] & GIVEN == 0))
