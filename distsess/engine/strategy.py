"""How a batch's gradient is added over micro-batches and ranks: the fast way and the fixed."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from distsess.config.keys import Config
from distsess.control.sums import Sums
from distsess.engine.buffers import KeptBuffers
from distsess.engine.group import Group
from distsess.engine.measurer import Measurer
from distsess.engine.state import TrainState
from distsess.feed.cut import share
from distsess.feed.loader import Batch

_HOOKS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


def _compress(kind: str, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP refuses its bf16 hook by name on gloo, though gloo can add that type."""
    return _HOOKS[kind](dist.group.WORLD, bucket)  # type: ignore[arg-type]


class Strategy(ABC):
    def __init__(self, measurer: Measurer, state: TrainState, group: Group) -> None:
        self._measurer, self._state, self._group = measurer, state, group
        group.broadcast_tensors([p for p in measurer.parameters() if p.layout == torch.strided])

    @abstractmethod
    def backward(self, batch: Batch) -> list[Sums]:
        """Leaves the whole batch's gradient on every rank, and returns this rank's sums."""

    def multiplier(self, batch: Batch) -> int:
        """What `.grad` must be multiplied by to be the sum."""
        return 1

    def unshared(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """This rank's gradients of `loss`, by `backward`, which reentrant checkpoints need."""
        self._measurer.zero_grad()
        torch.autograd.backward(loss)
        return [p.grad for p in self._measurer.parameters() if p.grad is not None]


def strategy_for(config: Config, measurer: Measurer, state: TrainState, group: Group) -> Strategy:
    if config.reproducible:
        return FixedTree(measurer, state, group)
    if group.size == 1:
        return Alone(measurer, state, group)
    return AllReduce(measurer, state, group, config.cluster.compression)


class Alone(Strategy):
    def backward(self, batch: Batch) -> list[Sums]:
        rows: list[Sums] = [{} for _ in batch.mine]
        for part, sums in zip(batch.mine, rows, strict=True):
            torch.autograd.backward(self._measurer(batch, part, sums))
        self._state.adopt_thawed()
        return rows


class AllReduce(Strategy):
    """DistributedDataParallel, which overlaps the exchange with the backward pass."""

    def __init__(
        self, measurer: Measurer, state: TrainState, group: Group, compression: str | None
    ) -> None:
        super().__init__(measurer, state, group)
        self._compression, self._narrow = compression, compression == "fp16"
        self._module: Any = None
        self._wrap()

    def _wrap(self) -> None:
        """DDP exchanges what is trainable as it is made, so thawing calls for a new one."""
        if self._module:
            self._module._remove_autograd_hooks()
        measurer, self._wrapped = self._measurer, self._state.trained
        flags = [parameter.requires_grad for parameter in self._wrapped]
        for parameter in self._wrapped:
            parameter.requires_grad_(True)
        ignore = DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
        ignore(measurer, measurer.unshared_buffers)  # type: ignore[no-untyped-call]
        # Looking for unused parameters also stops DDP from regrouping its buckets after the
        # first update, which would change the order of additions after every resume.
        self._module = DistributedDataParallel(
            measurer, find_unused_parameters=True, gradient_as_bucket_view=True, init_sync=False
        )
        for parameter, flag in zip(self._wrapped, flags, strict=True):
            parameter.requires_grad_(flag)
        if self._compression:
            self._module.register_comm_hook(self._compression, _compress)

    def backward(self, batch: Batch) -> list[Sums]:
        self._state.adopt_thawed()
        if list(map(id, self._state.trained)) != list(map(id, self._wrapped)):
            self._wrap()
        rows: list[Sums] = []
        for part in batch.mine:
            rows.append({})
            with self._module.no_sync() if len(rows) < len(batch.mine) else nullcontext():
                loss = self._module(batch, part, rows[-1])
                if self._narrow:  # a sum over a large batch would overflow float16
                    loss = loss / batch.size
                _backward(loss * 0 if batch.idle else loss)
        for parameter in self._state.adopt_thawed():  # by the forward pass, so DDP knew nothing
            self._average(parameter)
        return [] if batch.idle else rows

    def _average(self, parameter: torch.Tensor) -> None:
        uses = torch.tensor(int(parameter.grad is not None))
        dist.all_reduce(uses)
        if uses:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(total := gradient.contiguous())
            parameter.grad = gradient.copy_(total).div_(self._group.size)

    def multiplier(self, batch: Batch) -> int:
        """DDP averages over the ranks."""
        return self._group.size * (batch.size if self._narrow else 1)

    def unshared(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """After `backward`, DDP would count them as used."""
        parameters = [p for p in self._measurer.parameters() if p.requires_grad]
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
        return [gradient for gradient in found if gradient is not None]


def _backward(loss: torch.Tensor) -> None:
    try:
        torch.autograd.backward(loss)
    except RuntimeError as error:
        if "ready only once" in str(error):
            error.add_note("On several workers, gradient checkpointing needs use_reentrant=False.")
        raise


class FixedTree(Strategy):
    """Adds micro-batch gradients in one binary tree, whichever ranks hold its leaves.

    Floating-point addition is not associative, so a fixed order is what gives the same bits at
    any number of workers. Each rank adds the whole subtrees that it holds and broadcasts those.
    """

    def backward(self, batch: Batch) -> list[Sums]:
        # An idle rank measures too, so that it sees what a forward pass thaws or resizes.
        rows, mine = self._add_my_leaves(batch)
        self._group.broadcast_tensors(self._measurer.stored_buffers().values())
        tree: list[tuple[range, torch.Tensor]] = []
        for rank in range(self._group.size):
            for span in _subtrees(share(batch.parts, rank, self._group.size)):
                node = mine.pop(0)[1] if rank == self._group.rank else self._empty()
                if self._group.size > 1:
                    dist.broadcast(node, src=rank)
                _push(tree, span, node)
        total = tree.pop()[1]
        while tree:
            total = tree.pop()[1].add_(total)
        self._set_gradients(total)
        return [] if batch.idle else rows

    def _add_my_leaves(self, batch: Batch) -> tuple[list[Sums], list[tuple[range, torch.Tensor]]]:
        rows: list[Sums] = []
        tree: list[tuple[range, torch.Tensor]] = []
        # Every micro-batch sees the buffers as the update found them, and only the first one's
        # changes (BatchNorm's statistics, say) are kept: no other rule ignores the deal.
        before, kept = (KeptBuffers(self._measurer.stored_buffers) for _ in range(2))
        before.keep()
        for part in batch.mine:
            rows.append({})
            self._measurer.zero_grad()
            self._measurer(batch, part, rows[-1]).backward()
            if len(rows) == 1:
                kept.keep()
                self._lay_out()
            _push(tree, range(part, part + 1), self._flat_gradient())
            (before if len(rows) < len(batch.mine) else kept).put_back()
        return rows, tree

    def _lay_out(self) -> None:
        self._state.adopt_thawed()
        self._parameters = self._state.trained
        self._sizes = [parameter.numel() for parameter in self._parameters]
        kinds = {parameter.dtype for parameter in self._parameters}
        self._dtype = reduce(torch.promote_types, kinds, torch.float32)

    def _empty(self) -> torch.Tensor:
        size = sum(self._sizes) + len(self._sizes)
        return torch.empty(size, dtype=self._dtype, device=self._measurer.device)

    def _flat_gradient(self) -> torch.Tensor:
        """All gradients, then for each parameter whether it was used."""
        gradients = [p.new_zeros(p.numel()) if p.grad is None else p.grad for p in self._parameters]
        used = torch.tensor([p.grad is not None for p in self._parameters], dtype=self._dtype)
        return torch.cat([*(g.reshape(-1) for g in gradients), used.to(self._measurer.device)])

    def _set_gradients(self, total: torch.Tensor) -> None:
        *pieces, uses = total.split([*self._sizes, len(self._sizes)])
        for parameter, piece, used in zip(self._parameters, pieces, uses.tolist(), strict=True):
            gradient = (piece if parameter.is_complex() else piece.real).view(parameter.shape)
            if gradient.dtype != parameter.dtype or gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if used else None


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0


def _push(tree: list[tuple[range, torch.Tensor]], span: range, node: torch.Tensor) -> None:
    while tree and _are_siblings(tree[-1][0], span):
        left_span, left = tree.pop()
        span, node = range(left_span.start, span.stop), left.add_(node)
    tree.append((span, node))


def _subtrees(leaves: range) -> list[range]:
    """The largest whole subtrees that cover `leaves`: what `_push` leaves of them."""
    spans: list[range] = []
    for leaf in leaves:
        span = range(leaf, leaf + 1)
        while spans and _are_siblings(spans[-1], span):
            span = range(spans.pop().start, span.stop)
        spans.append(span)
    return spans
