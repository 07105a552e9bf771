"""Adds gradients in one binary tree, whichever ranks hold its leaves.

Floating-point addition is not associative, so a fixed order is what gives the same bits at any
number of workers.
"""

import torch
from torch import Tensor


class Tree:
    """The sums of the largest whole subtrees over consecutive leaves. It adds in place."""

    def __init__(self, home: Tensor, guest: Tensor | None = None) -> None:
        """A sum is kept in its left part, but in `home` if it includes the node `guest`."""
        self.home, self._guest = home, guest
        self._spans: list[range] = []
        self.nodes: list[Tensor] = []

    def push(self, span: range, node: Tensor) -> None:
        while self._awaits(span):
            span, node = range(self._spans.pop().start, span.stop), self._add_to_last(node)
        self._spans.append(span)
        self.nodes.append(node)

    def push_leaf(self, leaf: int, pieces: list[Tensor]) -> None:
        """As `push` of the pieces joined, which are left as they are. The first goes to `home`."""
        span = range(leaf, leaf + 1)
        # Complex kernels multiply by one as they add, and need not agree on the sign of a zero.
        if not self._awaits(span) or self.home.is_complex():
            node = torch.empty_like(self.home) if self.nodes else self.home
            self.push(span, torch.cat(pieces, out=node))
            return
        self._spans.pop()
        left = self.nodes.pop()
        torch._foreach_add_(left.split([piece.numel() for piece in pieces]), pieces)
        self.push(range(leaf - 1, leaf + 1), left)

    def finish(self) -> None:
        """Leaves the sum of all in `home`."""
        total = self.nodes.pop()
        while self.nodes:
            total = self._add_to_last(total)
        if total.data_ptr() != self.home.data_ptr():
            self.home.copy_(total)

    def _add_to_last(self, right: Tensor) -> Tensor:
        out = left = self.nodes.pop()
        if left is self._guest or right is self._guest:
            out = self._guest = self.home
        return torch.add(left, right, out=out)

    def _awaits(self, span: range) -> bool:
        return bool(self._spans) and _are_siblings(self._spans[-1], span)


def subtrees(leaves: range) -> list[range]:
    """What a `Tree` makes of these leaves."""
    spans: list[range] = []
    for leaf in leaves:
        span = range(leaf, leaf + 1)
        while spans and _are_siblings(spans[-1], span):
            span = range(spans.pop().start, span.stop)
        spans.append(span)
    return spans


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0
