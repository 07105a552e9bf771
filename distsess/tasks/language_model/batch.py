"""Sequences laid out so that little padding reaches the layers and none reaches the output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distsess.formats.text_mixture import Sample

SEGMENT_STEPS = 32


class Segment(NamedTuple):
    """Some steps of the sequences that have not yet ended, which are the first rows."""

    inputs: Tensor
    """Word ids, (time, row)."""
    positions: Tensor
    """Where the scored targets are in the flattened inputs."""
    targets: Tensor


class SegmentedSentences(NamedTuple):
    segments: list[Segment]
    weights: Tensor
    """Of each scored target, in the segments' order."""
    places: np.ndarray
    """Where each scored target is among all targets, in the samples' order."""
    lengths: np.ndarray
    """Each sample's number of targets."""


def lay_out(samples: Sequence[Sample], scored: np.ndarray) -> SegmentedSentences:
    """`scored` says, by word id, which targets to score."""
    lengths = np.array([len(sample.tokens) - 1 for sample in samples])
    inputs = np.concatenate([sample.tokens[:-1] for sample in samples], dtype=np.int64)
    targets = np.concatenate([sample.tokens[1:] for sample in samples], dtype=np.int64)
    longest_first = np.argsort(-lengths, kind="stable")
    starts, row_lengths = (lengths.cumsum() - lengths)[longest_first], lengths[longest_first]

    segments, places = [], []
    for first in range(0, row_lengths[0], SEGMENT_STEPS):
        rows = np.count_nonzero(row_lengths > first)
        steps = np.arange(first, min(first + SEGMENT_STEPS, row_lengths[0]))[:, None]
        real = steps < row_lengths[:rows]
        at = np.where(real, starts[:rows] + steps, 0)
        positions = np.flatnonzero(real & scored[targets[at]])
        places.append(at.ravel()[positions])
        segments.append(
            Segment(*map(torch.from_numpy, (inputs[at], positions, targets[places[-1]])))
        )

    order = np.concatenate(places)
    weights = np.repeat([sample.weight for sample in samples], lengths)[order]
    return SegmentedSentences(segments, torch.from_numpy(weights), order, lengths)
