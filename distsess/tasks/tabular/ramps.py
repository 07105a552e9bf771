"""The piecewise-linear encoding of numbers: a ramp from each of their quantiles to the next."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distsess.config.sections import Section
from distsess.formats.encoders import Input, Numbers
from distsess.formats.matrices import Matrices

_BINS = 16
_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 10_000, 256, 10_000_000


class FittedRamps(Section):
    """For one input, with an entry for each ramp."""

    places: list[int]
    """Of its number in the encoded input."""
    starts: list[float]
    lengths: list[float]
    means: list[float]


class Ramps(nn.Module):
    """Each rises by 1 over its bin, is flat outside it, and has mean 0 in the training data."""

    places: Tensor
    starts: Tensor
    lengths: Tensor
    means: Tensor

    def __init__(self, fitted: FittedRamps) -> None:
        super().__init__()
        for name, values in fitted:  # the assets hold them, beside the encoders that they suit
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        numbers = values.index_select(1, self.places).to_dense()
        return ((numbers - self.starts) / self.lengths).clamp(0, 1) - self.means


def fit_ramps(inputs: Sequence[tuple[str, Input]], matrices: Matrices) -> dict[str, FittedRamps]:
    """By input, from a sample of the training rows, whose last matrices are these inputs."""
    width = 1 + sum(len(list(_numbers_in(each))) for _, each in inputs)
    size = min(len(matrices), _MOST_ROWS, max(_FEWEST_ROWS, _MOST_VALUES // width))
    rows = np.sort(np.random.default_rng(0).choice(len(matrices), size, replace=False))
    fitted = {}
    for (name, each), column in zip(inputs, matrices.take(rows)[-len(inputs) :], strict=True):
        values = column.values.tocsc() if column.is_sparse else column.values
        ramps = [
            (place, *ramp)
            for place, flag in _numbers_in(each)
            for ramp in _ramps_over(_present(values, place, flag))
        ]
        if ramps:
            lists = map(list, zip(*ramps, strict=True))
            fitted[name] = FittedRamps(**dict(zip(FittedRamps.model_fields, lists, strict=True)))
    return fitted


def _numbers_in(each: Input) -> Iterator[tuple[int, int | None]]:
    """The place of each number, and of the flag that says that it is missing. Not in a sequence."""
    first = 0
    for encoder in () if each.sequence else each.encoders:
        if isinstance(encoder, Numbers):
            flags = {gap: first + len(encoder.mean) + at for at, gap in enumerate(encoder.gaps)}
            yield from ((first + at, flags.get(at)) for at in range(len(encoder.mean)))
        first += encoder.width


def _present(values: Any, place: int, flag: int | None) -> Any:
    pair = values[:, [place, place if flag is None else flag]]
    numbers, is_missing = (pair if isinstance(pair, np.ndarray) else pair.toarray()).T
    return numbers if flag is None else numbers[is_missing == 0]


def _ramps_over(numbers: Any) -> Iterator[tuple[float, float, float]]:
    if len(np.unique(numbers)) > 2:  # a straight line fits two values
        edges = np.unique(np.quantile(numbers, np.linspace(0, 1, _BINS + 1)).astype(np.float32))
        for start, length in zip(edges, np.diff(edges), strict=False):
            mean = np.clip((numbers - start) / length, 0, 1).mean(dtype=np.float64)
            yield float(start), float(length), float(mean)
