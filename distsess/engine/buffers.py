"""A copy of a model's buffers, which a forward pass changes before anyone can judge it."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor


class KeptBuffers:
    """One flat tensor for each type, so that a GPU needs a few kernels however many there are."""

    def __init__(self, buffers: Callable[[], list[Tensor]]) -> None:
        self._buffers = buffers
        self._shapes: list[torch.Size] = []
        self._flat: list[Tensor] = []

    @torch.no_grad()
    def keep(self, unless: Tensor | None = None) -> None:
        """`unless` is a flag on the device. While it is set, the last copy stays."""
        groups = self._by_type()
        shapes = [buffer.shape for group in groups for buffer in group]
        flat = [torch.cat([buffer.reshape(-1) for buffer in group]) for group in groups]
        if unless is not None and shapes == self._shapes:
            self._flat = [old.where(unless, new) for old, new in zip(self._flat, flat, strict=True)]
        elif unless is None or not unless:
            self._shapes, self._flat = shapes, flat

    @torch.no_grad()
    def put_back(self) -> None:
        shapes = iter(self._shapes)
        for group, flat in zip(self._by_type(), self._flat, strict=True):
            at = 0
            for buffer, shape in zip(group, shapes, strict=False):
                if buffer.shape != shape:  # some are sized by the first batch that they see
                    buffer.resize_(shape)
                buffer.copy_(flat[at : (at := at + shape.numel())].view(shape))

    def _by_type(self) -> list[list[Tensor]]:
        groups = defaultdict(list)
        for buffer in self._buffers():
            groups[buffer.dtype].append(buffer)
        return list(groups.values())
