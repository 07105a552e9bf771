"""Two ways to add a batch's gradient over micro-batches and ranks: the fast and the fixed."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from distsess.control.sums import Sums
from distsess.engine.cut import share
from distsess.engine.group import Group
from distsess.engine.loader import Batch
from distsess.engine.measurer import Measurer

_HOOKS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


def _compress(kind: str, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP refuses its bf16 hook by name on gloo, though gloo can add that type."""
    return _HOOKS[kind](dist.group.WORLD, bucket)  # type: ignore[arg-type]


class AllReduce:
    """DistributedDataParallel, which overlaps the exchange with the backward pass."""

    def __init__(self, measurer: Measurer, group: Group, compression: str | None) -> None:
        self._module: Any = measurer
        self._group = group
        self._narrow = group.size > 1 and compression == "fp16"
        if group.size > 1:
            ignore = DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
            ignore(measurer, measurer.caches)  # type: ignore[no-untyped-call]
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first update, which would change the order of additions after every resume.
            self._module = DistributedDataParallel(
                measurer, find_unused_parameters=True, gradient_as_bucket_view=True
            )
            if compression:
                self._module.register_comm_hook(compression, _compress)

    def backward(self, batch: Batch) -> list[Sums]:
        rows: list[Sums] = []
        for part in batch.mine:
            rows.append({})
            more = self._group.size > 1 and len(rows) < len(batch.mine)
            with self._module.no_sync() if more else nullcontext():
                loss = self._module(batch, part, rows[-1])
                if self._narrow:  # a sum over a large batch would overflow float16
                    loss = loss / batch.size
                _backward(loss * 0 if batch.idle else loss)
        return [] if batch.idle else rows

    def multiplier(self, batch: Batch) -> int:
        """What `.grad` must be multiplied by to be the sum. DDP averages over the ranks."""
        return self._group.size * (batch.size if self._narrow else 1)

    def unshared(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """The gradients of `loss` on this rank. After `backward`, DDP would count them as used."""
        if self._group.size == 1:
            return _plain_gradients(self._module, loss)
        parameters = [p for p in self._module.parameters() if p.requires_grad]
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
        return [gradient for gradient in found if gradient is not None]


def _plain_gradients(measurer: Measurer, loss: torch.Tensor) -> list[torch.Tensor]:
    """By `backward`, since reentrant checkpointing refuses `autograd.grad`."""
    measurer.zero_grad()
    torch.autograd.backward(loss)
    return [p.grad for p in measurer.parameters() if p.grad is not None]


def _backward(loss: torch.Tensor) -> None:
    try:
        torch.autograd.backward(loss)
    except RuntimeError as error:
        if "ready only once" in str(error):
            error.add_note("On several workers, gradient checkpointing needs use_reentrant=False.")
        raise


class FixedTree:
    """Adds micro-batch gradients in one binary tree, whichever ranks hold its leaves.

    Floating-point addition is not associative, so a fixed order is what gives the same bits at
    any number of workers. Each rank adds the whole subtrees that it holds and broadcasts those.
    """

    def __init__(self, measurer: Measurer, group: Group) -> None:
        self._measurer, self._group = measurer, group
        self._parameters = [p for p in measurer.parameters() if p.requires_grad]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._dtype = torch.float32
        for parameter in self._parameters:
            self._dtype = torch.promote_types(self._dtype, parameter.dtype)
        group.broadcast_tensors(list(measurer.parameters()))

    def backward(self, batch: Batch) -> list[Sums]:
        rows, mine = ([], []) if batch.idle else self._add_my_leaves(batch)
        self._group.broadcast_tensors(self._measurer.stored_buffers())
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
        return rows

    def multiplier(self, batch: Batch) -> int:
        return 1

    def unshared(self, loss: torch.Tensor) -> list[torch.Tensor]:
        return _plain_gradients(self._measurer, loss)

    def _add_my_leaves(self, batch: Batch) -> tuple[list[Sums], list[tuple[range, torch.Tensor]]]:
        rows: list[Sums] = []
        tree: list[tuple[range, torch.Tensor]] = []
        # Every micro-batch sees the buffers as the update found them, and only the first one's
        # changes (BatchNorm's statistics, say) are kept: no other rule ignores the deal.
        before = self._copy_buffers()
        for part in batch.mine:
            rows.append({})
            self._measurer.zero_grad()
            self._measurer(batch, part, rows[-1]).backward()
            _push(tree, range(part, part + 1), self._flat_gradient())
            if len(rows) == 1:
                kept = self._copy_buffers()
            self._load_buffers(before if len(rows) < len(batch.mine) else kept)
        return rows, tree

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
            gradient = piece.view(parameter.shape)
            if gradient.dtype != parameter.dtype or not parameter.is_contiguous():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if used else None

    def _copy_buffers(self) -> list[torch.Tensor]:
        return [buffer.detach().clone() for buffer in self._measurer.stored_buffers()]

    def _load_buffers(self, values: list[torch.Tensor]) -> None:
        for buffer, value in zip(self._measurer.stored_buffers(), values, strict=True):
            buffer.detach().copy_(value)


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
