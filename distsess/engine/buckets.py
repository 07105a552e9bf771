"""Which gradients travel together, and the memory in which their sums arrive."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import torch
from torch import Tensor, nn

from distsess.engine.memory import Reserve
from distsess.engine.tree import Tree

_BUCKET_BYTES = {"cpu": 2**20, "gpu": 2**25}
"""A gradient this large travels alone, and so without a copy. Smaller ones are joined up to it."""
_WORKERS_SERVED = {"cpu": 2, "gpu": 64}
"""With more, buckets grow, since each worker's slice of one is a message."""
_ALIGNMENT = 64
"""In elements. No kernel tells addresses apart that differ by a multiple of this."""


@dataclass
class Slot:
    """Of consecutive parameters, among all that travel as one type."""

    dtype: torch.dtype
    start: int
    is_table: bool
    """It is an embedding's weight, of which a batch uses few rows."""
    parameters: list[Tensor] = field(default_factory=list)
    size: int = 0


class Layout:
    """In the model's order and with no gaps, since a norm's rounding depends on the alignment."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor],
        travels_as: Callable[[torch.dtype], torch.dtype],
        workers: int,
    ) -> None:
        self.parameters, self._device = parameters, parameters[0].device
        on_host, travels_as = _is_host(self._device), cache(travels_as)
        kind = "cpu" if on_host else "gpu"
        limit = _BUCKET_BYTES[kind] * max(1, workers // _WORKERS_SERVED[kind])
        tables = _tables_of(model) if on_host else set()  # finding rows would wait for a device
        self._slots: list[Slot] = []
        self._sizes = Counter[torch.dtype]()
        joinable: Slot | None = None
        for parameter in parameters:
            dtype = travels_as(parameter.dtype)
            is_large = parameter.numel() * dtype.itemsize >= limit
            if is_large or not joinable or joinable.dtype != dtype:
                joinable = Slot(dtype, self._sizes[dtype], is_large and parameter in tables)
                self._slots.append(joinable)
            joinable.parameters.append(parameter)
            joinable.size += parameter.numel()
            self._sizes[dtype] += parameter.numel()
            joinable = joinable if joinable.size * dtype.itemsize < limit else None
        self._reserves = {dtype: Reserve() for dtype in +self._sizes if on_host}

    def buckets(self) -> list["Bucket"]:
        """Empty ones, last layer first, as a backward pass tends to fill them."""
        flat = {
            dtype: torch.from_numpy(reserve.lend(self._sizes[dtype] * dtype.itemsize)).view(dtype)
            for dtype, reserve in self._reserves.items()
        }

        def memory(slot: Slot) -> Tensor:
            if slot.dtype in flat:
                return flat[slot.dtype].narrow(0, slot.start, slot.size)
            # One by one, so that a device reuses what the gradients before have left.
            gap = slot.start % _ALIGNMENT
            return torch.empty(gap + slot.size, dtype=slot.dtype, device=self._device)[gap:]

        return [Bucket(slot, partial(memory, slot)) for slot in reversed(self._slots)]


def _is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def _tables_of(model: nn.Module) -> set[Tensor]:
    """Not one that is tied to an output layer, which uses every row."""
    looked_up, others = set[Tensor](), set[Tensor]()
    for module in model.modules():
        looks_up = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        (looked_up if looks_up else others).update(module.parameters(recurse=False))
    return {table for table in looked_up - others if table.ndim > 1 and table.is_floating_point()}


class Bucket:
    """One update's gradients of some parameters, from `.grad` and back to it."""

    def __init__(self, slot: Slot, memory: Callable[[], Tensor]) -> None:
        self.parameters, self.is_table, self._memory = slot.parameters, slot.is_table, memory
        self.used = [False] * len(self.parameters)

    @cached_property
    def tree(self) -> Tree:
        return Tree(self._memory())

    @property
    def total(self) -> Tensor:
        return self.tree.home

    def take(self, leaf: int, may_borrow: bool = False) -> None:
        """Moves the gradients into the tree. A borrowed one is sent from where it is.

        None is written to, since it may share its memory with one that backward still needs.
        """
        pieces = []
        for at, parameter in enumerate(self.parameters):
            gradient, parameter.grad = parameter.grad, None
            self.used[at] |= gradient is not None
            gradient = torch.zeros_like(parameter) if gradient is None else gradient.detach()
            pieces.append(gradient.to_dense().resolve_conj().contiguous().view(-1))
        is_whole = len(pieces) == 1 and pieces[0].dtype == self.total.dtype
        if may_borrow and is_whole and not self.tree.nodes:
            self.tree.push(range(leaf, leaf + 1), pieces[0])
        else:
            self.tree.push_leaf(leaf, pieces)

    def give_back(self) -> None:
        """Makes the total the gradients of those that are `used`."""
        pieces = self.total.split([parameter.numel() for parameter in self.parameters])
        for parameter, piece, used in zip(self.parameters, pieces, self.used, strict=True):
            gradient = (piece if parameter.is_complex() else piece.real).view(parameter.shape)
            if gradient.dtype != parameter.dtype or gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if used else None
