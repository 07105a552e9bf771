"""A copy of a model's buffers, which a forward pass changes before anyone can judge it."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor


class KeptBuffers:
    """One flat tensor for each type, so that a GPU needs a few kernels however many there are."""

    def __init__(self, buffers: Callable[[], list[Tensor]]) -> None:
        self._buffers = buffers
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._flat: dict[torch.dtype, Tensor] = {}

    def keep(self, unless: Tensor | None = None) -> None:
        """`unless` is a flag on the device. While it is set, the last copy stays."""
        layout, by_type = [], defaultdict(list)
        for buffer in self._buffers():
            layout.append((buffer.dtype, buffer.shape))
            by_type[buffer.dtype].append(buffer.detach().reshape(-1))
        flat = {dtype: torch.cat(buffers) for dtype, buffers in by_type.items()}
        if unless is not None and layout == self._layout:
            self._flat = {
                dtype: old.where(unless, flat[dtype]) for dtype, old in self._flat.items()
            }
        elif unless is None or not unless:
            self._layout, self._flat = layout, flat

    def put_back(self) -> None:
        left = dict(self._flat)
        for buffer, (dtype, shape) in zip(self._buffers(), self._layout, strict=True):
            kept, left[dtype] = left[dtype].tensor_split([shape.numel()])
            if (buffer.dtype, buffer.shape) == (dtype, shape):
                buffer.detach().copy_(kept.view(shape))
            else:  # some are sized by the first batch that they see
                buffer.data = kept.view(shape).clone()
