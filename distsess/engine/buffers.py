"""A copy of a model's buffers, which a forward pass changes before anyone can judge it."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from distsess.engine.memory import as_bytes

_LARGE_BYTES = 2**20


class KeptBuffers:
    """One flat tensor for each type, so that a GPU needs a few kernels however many there are.

    With `spare_constants`, a large buffer is copied only once, until torch sees it written to.
    """

    def __init__(
        self, buffers: Callable[[], Mapping[str, Tensor]], spare_constants: bool = False
    ) -> None:
        self._buffers, self._spare_constants = buffers, spare_constants
        self._layout: dict[str, tuple[torch.dtype, torch.Size]] = {}
        self._flat: dict[torch.dtype, Tensor] = {}
        self._constants: dict[str, tuple[tuple[int, int], Tensor]] = {}
        self._changing: set[str] = set()

    def keep(self, unless: Tensor | None = None) -> None:
        """`unless` is a flag on the device. While it is set, the last copy stays."""
        buffers = self._buffers()
        changing = {n: b for n, b in buffers.items() if not self._is_constant(n, b)}
        layout = {name: (buffer.dtype, buffer.shape) for name, buffer in changing.items()}
        if unless is not None and layout != self._layout:
            if unless:
                return
            unless = None
        by_type = defaultdict(list)
        for buffer in changing.values():
            by_type[buffer.dtype].append(buffer.detach().reshape(-1))
        flat = {dtype: torch.cat(each) for dtype, each in by_type.items()}
        if unless is not None:
            flat = {dtype: old.where(unless, flat[dtype]) for dtype, old in self._flat.items()}
        self._layout, self._flat = layout, flat
        self._changing |= changing.keys() & self._constants.keys()
        self._constants = {n: kept for n, kept in self._constants.items() if n not in changing}

    def put_back(self) -> None:
        buffers, left = self._buffers(), dict(self._flat)
        copies = {n: copy for n, (_, copy) in self._constants.items() if n in buffers}
        copies = {n: copy for n, copy in copies.items() if not self._is_constant(n, buffers[n])}
        for name, (dtype, shape) in self._layout.items():
            piece, left[dtype] = left[dtype].tensor_split([shape.numel()])
            copies[name] = piece.view(shape)
        for name in copies.keys() & buffers.keys():
            buffer, kept = buffers[name], copies[name]
            is_alike = (buffer.dtype, buffer.shape) == (kept.dtype, kept.shape)
            if is_alike and 0 not in buffer.stride():
                buffer.detach().copy_(kept)
            else:  # some are sized by the first batch that they see
                buffer.data = kept.clone()

    def are_as_kept(self) -> bool:
        """After `put_back`, which misses a new buffer, and a write to a large one by `.data`."""
        buffers = self._buffers()
        return buffers.keys() == {*self._layout, *self._constants} and all(
            torch.equal(as_bytes(buffers[name]), as_bytes(copy))
            for name, (_, copy) in self._constants.items()
        )

    def _is_constant(self, name: str, buffer: Tensor) -> bool:
        if not self._spare_constants or buffer.nbytes < _LARGE_BYTES or name in self._changing:
            return False
        stamp = (buffer.data_ptr(), buffer._version)
        if name not in self._constants:
            self._constants[name] = stamp, buffer.detach().clone()
        return self._constants[name][0] == stamp
