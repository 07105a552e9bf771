"""Two ways to add flat tensors over the ranks while the caller goes on."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from distsess.engine.group import Group
from distsess.engine.post import Dispatch, Parcel
from distsess.engine.tree import Tree

Shares = Sequence[Sequence[range]]
"""For each rank, the subtrees that it holds. An idle rank has none."""

_SLICE_BYTES = 2**22
"""Of one message. Smaller ones cost more processor time, and larger ones overlap less."""
_SLICES_UNDER_WAY = 2
"""To each rank, behind the one that is being added."""
_LANES = 64
"""Slices start at multiples of this, so that a kernel's scalar tail is the whole tensor's."""


class Adder(Protocol):
    """One update's. Every rank makes the same calls in the same order, each in its own time."""

    def start(self, total: Tensor, mine: Sequence[Tensor], shares: Shares) -> None:
        """`mine` has a node for each subtree. The first is `total` itself, or is only read."""

    def wait(self) -> None:
        """Until every total is there."""

    def finish(self) -> None:
        """As `wait`, and until the other ranks need no more of this one."""


class AllReduce:
    """In NCCL's order. It knows the links, and adds with no help from the host."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._waits: deque[Callable[[], None]] = deque()

    def start(self, total: Tensor, mine: Sequence[Tensor], shares: Shares) -> None:
        if not shares[self._group.rank]:
            total.zero_()
        elif mine[0] is not total:
            total.copy_(mine[0])
        self._waits.append(self._group.start_adding_up(total))

    def wait(self) -> None:
        while self._waits:
            self._waits.popleft()()

    finish = wait


class _Round(NamedTuple):
    """A stretch of a tensor, on its way to the ranks that add it up."""

    slices: list[Tensor]
    """Of the total, by the rank that adds each."""
    addends: list[tuple[range, Tensor]]
    """This rank's slice of every subtree."""
    guest: Tensor | None
    scatter: Dispatch
    size: int


class Slices:
    """In a `Tree`'s order. Each rank adds one slice of every subtree, and sends the sum to all."""

    def __init__(self, group: Group) -> None:
        self._me, self._ranks, self._post = group.rank, group.size, group.post(by_chute=True)
        self._others = [(self._me + step) % group.size for step in range(1, group.size)]
        self._scattering: deque[_Round] = deque()
        self._gathering: deque[tuple[Dispatch, Dispatch]] = deque()

    def start(self, total: Tensor, mine: Sequence[Tensor], shares: Shares) -> None:
        ahead = _SLICES_UNDER_WAY * _SLICE_BYTES * self._ranks
        for cuts in _cuts(total, self._ranks):
            self._scattering.append(self._scatter(total, mine, shares, cuts))
            while sum(each.size for each in self._scattering) - self._scattering[0].size >= ahead:
                self._add_oldest()

    def wait(self) -> None:
        while self._scattering:
            self._add_oldest()
        while self._gathering:
            self._retire_oldest()

    def finish(self) -> None:
        self.wait()
        self._post.finish()

    def _scatter(
        self, total: Tensor, mine: Sequence[Tensor], shares: Shares, cuts: list[slice]
    ) -> _Round:
        slices, me = [total[cut] for cut in cuts], self._me
        mine = mine[: len(shares[me])]
        own = [node[cuts[me]] for node in mine]
        addends: list[tuple[range, Tensor]] = []
        awaited: list[Parcel] = []
        for rank, spans in enumerate(shares):
            nodes = own if rank == me else [torch.empty_like(slices[me]) for _ in spans]
            awaited += [(rank, node) for node in nodes if rank != me]
            addends += zip(spans, nodes, strict=True)
        sent = [(rank, node[cuts[rank]]) for rank in self._others for node in mine]
        size = sum(each.nbytes for each in slices)
        return _Round(slices, addends, next(iter(own), None), self._post.start(sent, awaited), size)

    def _add_oldest(self) -> None:
        slices, addends, guest, scatter, _ = self._scattering.popleft()
        scatter.wait()
        tree = Tree(slices[self._me], guest)
        for span, addend in addends:
            tree.push(span, addend)
        tree.finish()
        # A sum may land where its addend was sent from, which has arrived if there is a sum.
        sent = [(rank, tree.home) for rank in self._others]
        gather = self._post.start(sent, [(rank, slices[rank]) for rank in self._others])
        self._gathering.append((scatter, gather))
        if len(self._gathering) > 4 * _SLICES_UNDER_WAY:  # or every addend would live to the end
            self._retire_oldest()

    def _retire_oldest(self) -> None:
        scatter, gather = self._gathering.popleft()
        gather.wait()
        scatter.release()


def _cuts(flat: Tensor, ranks: int) -> Iterator[list[slice]]:
    """For each round, each rank's slice. The last few may be empty."""
    rounds = -(-flat.nbytes // (_SLICE_BYTES * ranks))
    for first in range(0, rounds * ranks, ranks):
        width = -(-len(flat) // (rounds * ranks * _LANES)) * _LANES
        yield [slice(at * width, (at + 1) * width) for at in range(first, first + ranks)]
