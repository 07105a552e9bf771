"""Adds the micro-batches' gradients in one binary tree, whichever ranks hold its leaves.

Floating-point addition is not associative, so a fixed order is what gives the same bits at any
number of workers. It works element by element, so each rank can add a slice for all.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distsess.engine.group import Group, Parcel
from distsess.feed.cut import share

_SLICE_BYTES = 2**22
"""Of one message. Smaller ones cost more processor time, and larger ones overlap less."""
_LANES = 64
"""Slices start at multiples of this, so that a kernel's scalar tail is the whole gradient's."""


class Tree:
    """The sums of the largest whole subtrees over consecutive leaves. It adds in place."""

    def __init__(self, home: Tensor | None = None) -> None:
        """A sum that includes the node `home` is kept there, and any other in its left part."""
        self._home = home
        self._spans: list[range] = []
        self.nodes: list[Tensor] = []

    def push(self, span: range, node: Tensor) -> None:
        while self._awaits(span):
            span, node = range(self._spans.pop().start, span.stop), self._add_to_last(node)
        self._spans.append(span)
        self.nodes.append(node)

    def push_leaf(self, leaf: int, pieces: list[Tensor]) -> None:
        """As `push` of the pieces joined. A right leaf goes into its sibling without a copy."""
        span = range(leaf, leaf + 1)
        # Complex kernels multiply by one as they add, and need not agree on the sign of a zero.
        if not self._awaits(span) or self.nodes[-1].is_complex():
            self.push(span, torch.cat(pieces))
            return
        self._spans.pop()
        left = self.nodes.pop()
        torch._foreach_add_(left.split([piece.numel() for piece in pieces]), pieces)
        self.push(range(leaf - 1, leaf + 1), left)

    def total(self) -> Tensor:
        total = self.nodes.pop()
        while self.nodes:
            total = self._add_to_last(total)
        return total

    def _add_to_last(self, right: Tensor) -> Tensor:
        left = self.nodes.pop()
        return torch.add(left, right, out=right if right is self._home else left)

    def _awaits(self, span: range) -> bool:
        return bool(self._spans) and _are_siblings(self._spans[-1], span)


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0


def _subtrees(leaves: range) -> list[range]:
    """What a `Tree` makes of these leaves."""
    spans: list[range] = []
    for leaf in leaves:
        span = range(leaf, leaf + 1)
        while spans and _are_siblings(spans[-1], span):
            span = range(spans.pop().start, span.stop)
        spans.append(span)
    return spans


class _Round(NamedTuple):
    """A stretch of the gradient, on its way to the ranks that add it up."""

    slices: list[Tensor]
    """Of the total, by the rank that adds each."""
    addends: list[tuple[range, Tensor]]
    """This rank's slice of every subtree."""
    wait: Callable[[], None]


def add_over_ranks(group: Group, mine: Tree, leaves: int, table: Tensor) -> Tensor:
    """The whole tree's sum, on every rank, in the memory of `mine`.

    A rank with no share gives any tree of one leaf. `table` has a row for each leaf, and the
    other ranks' rows are filled in on the way.
    """
    if group.size == 1:
        return mine.total()
    total, me, post = mine.nodes[0], group.rank, group.post()
    shares = [share(leaves, rank, group.size) for rank in range(group.size)]
    spans = list(map(_subtrees, shares))
    rows = [table[each.start : each.stop] for each in shares]
    others = [(me + step) % group.size for step in range(1, group.size)]

    def to_and_from_all(slices: Sequence[Tensor]) -> tuple[list[Parcel], list[Parcel]]:
        return [(r, slices[me]) for r in others], [(r, slices[r]) for r in others]

    def scatter(cuts: list[slice], sent: list[Parcel], awaited: list[Parcel]) -> _Round:
        slices = [total[cut] for cut in cuts]
        addends: list[tuple[range, Tensor]] = []
        for rank, held in enumerate(spans):
            if rank == me:
                nodes = [slices[me], *(node[cuts[me]] for node in mine.nodes[1:])]
            else:
                nodes = [torch.empty_like(slices[me]) for _ in held]
                awaited += [(rank, node) for node in nodes]
                sent += [(rank, node[cuts[rank]]) for node in mine.nodes if spans[me]]
            addends += zip(held, nodes, strict=False)  # an idle rank's node has no span
        return _Round(slices, addends, post.start(sent, awaited))

    first, *later = _cuts(total, group.size)
    current, gathers = scatter(first, *to_and_from_all(rows)), []
    for cuts in (*later, None):
        following = scatter(cuts, [], []) if cuts else current  # it travels while this is added
        current.wait()
        tree = Tree(home=current.slices[me])
        for span, addend in current.addends:
            tree.push(span, addend)
        current.slices[me].copy_(tree.total())  # they differ only on an idle rank
        # A sum lands where its addend was sent from, which has arrived if there is a sum.
        gathers.append(post.start(*to_and_from_all(current.slices)))
        current = following
    for wait in gathers:
        wait()
    post.finish()
    return total


def _cuts(flat: Tensor, ranks: int) -> list[list[slice]]:
    """For each round, each rank's slice. The last few may be empty."""
    rounds = -(-flat.nbytes // (_SLICE_BYTES * ranks))
    width = -(-len(flat) // (rounds * ranks * _LANES)) * _LANES
    slices = [slice(at * width, (at + 1) * width) for at in range(rounds * ranks)]
    return [slices[at : at + ranks] for at in range(0, len(slices), ranks)]
