"""What a sharded model's blocks send: their weights before a pass, and their gradients after it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distsess.engine.group import Group
from distsess.engine.memory import empty
from distsess.errors import InputError

_BYTES_AT_ONCE = 2**24


class BlockExchange:
    """In a round, every rank runs one micro-batch, and each gets its rows of their gradients."""

    def __init__(self, group: Group, blocks: Sequence[str], in_order: bool) -> None:
        self._group, self._blocks, self._in_order = group, blocks, in_order
        self._sums: dict[int, Tensor] = {}
        self.senders = group.size
        """How many ranks, from rank 0 on, have a micro-batch of their own in this round."""

    def forget_sums(self) -> None:
        self._sums.clear()

    def gather(self, block: int, whole: Tensor, mine: Tensor) -> None:
        self.meet(block, 0)
        self._group.gather_rows(whole.view(self._group.size, -1), mine)

    def scatter(self, block: int, mine: Tensor, gradient: Tensor) -> None:
        """FSDP adds `mine` to the gradient so far, or makes it the gradient if there is none."""
        self.meet(block, len(gradient))
        rows = gradient.view(self._group.size, -1)
        if gradient.is_cuda and not self._in_order:
            self._group.scatter_sum(mine, rows)
        elif block not in self._sums:
            self._sums[block] = self.add(mine.zero_(), rows)
        elif self._sums[block].shape == mine.shape:
            # Adding this round's sum to the earlier ones would depend on the number of ranks.
            self.add(self._sums[block], rows)
            mine.zero_()
        else:
            raise InputError(
                f"cluster.sharding: {self._blocks[block]} froze or thawed between two "
                "micro-batches. Do that in a ds.Hook."
            )

    def add(self, total: Tensor, rows: Tensor) -> Tensor:
        """Adds each sender's row for this rank, in their order. gloo's own way sends twice this."""
        width = max(1, _BYTES_AT_ONCE // (len(rows) * rows.element_size()))
        for sums, columns in zip(total.split(width), rows.split(width, dim=1), strict=True):
            for row in self._group.swap_rows(columns)[: self.senders]:
                sums.add_(row)
        return total

    def meet(self, block: int = -1, size: int = 0) -> None:
        """Two blocks of one size would otherwise be mixed without a word."""
        places = self._group.each_ranks(size * (len(self._blocks) + 1) + block + 1)
        if (other := next((r for r, at in enumerate(places) if at != places[0]), None)) is None:
            return
        names = ["the end of its pass", *self._blocks]
        first, second = (names[places[rank] % len(names)] for rank in (0, other))
        if first == second:
            raise InputError(
                f"cluster.sharding: rank 0 and rank {other} have frozen different weights of block "
                f"{first}. Freeze and thaw in a ds.Hook."
            )
        raise InputError(
            f"cluster.sharding: rank 0 is at {first} while rank {other} is at {second}, and every "
            "worker must run and train the same blocks in the same order. Give the task a "
            "sharded_blocks(model) method that returns only modules that each micro-batch runs. "
            "One with no targets must run them too, and return its output's sum times zero."
        )


class Route:
    """One block's way into the exchange, in the form that FSDP takes for a collective."""

    def __init__(self, send: Any, block: int) -> None:
        self._send, self._block = send, block

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return empty(size, dtype, device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._send(self._block, output_tensor, input_tensor)
