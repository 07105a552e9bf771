"""One update's way from every rank's backward passes to the whole batch's gradient on all."""

from collections import deque
from contextlib import ExitStack

import torch
from torch import Tensor

from distsess.engine.adders import Adder, Shares
from distsess.engine.buckets import Bucket
from distsess.engine.group import Group
from distsess.errors import InputError


class Exchange:
    """Buckets leave in one order on every rank. When each leaves changes no result."""

    def __init__(self, group: Group, buckets: list[Bucket], adder: Adder, shares: Shares) -> None:
        self._group, self._buckets, self._adder, self._shares = group, buckets, adder, shares
        self._tables = [bucket for bucket in buckets if bucket.is_table and group.size > 1]
        self._unsent = deque(bucket for bucket in buckets if bucket not in self._tables)
        self.is_regular = True
        """Each gradient came in the pass itself, on its stream, and then stayed as it was."""

    def keep(self, leaf: int) -> None:
        """After a backward pass that makes a leaf, and is not this rank's last."""
        for bucket in self._buckets:
            bucket.take(leaf)

    def last_backward(self, loss: Tensor, leaf: int, overlaps: bool) -> None:
        """If it `overlaps`, a bucket leaves as soon as it is full, and it may wait for others."""
        watched = self._unsent if self._group.size > 1 and len(self._unsent) > 1 else ()
        awaited = {bucket: {p for p in bucket.parameters if p.requires_grad} for bucket in watched}
        homes = {parameter: bucket for bucket, each in awaited.items() for parameter in each}
        stamps: dict[Tensor, object] = {}
        contexts = set[object]()
        gone: list[Tensor] = []

        def note_context(_: Tensor) -> None:
            contexts.add(_context_on(self._buckets[0].parameters[0].device))
            self.is_regular &= len(contexts) == 1

        def arrived(parameter: Tensor) -> None:
            note_context(parameter)
            stamps[parameter] = _stamp(parameter.grad)
            awaited[homes[parameter]].discard(parameter)
            while overlaps and self.is_regular and self._unsent and not awaited[self._unsent[0]]:
                gone.extend(self._unsent[0].parameters)
                self._send_next(leaf)

        with ExitStack() as hooks:
            if homes:
                hooks.callback(loss.register_hook(note_context).remove)
            for parameter in homes:  # anew, so that they come after any of the task's own
                hooks.callback(parameter.register_post_accumulate_grad_hook(arrived).remove)
            torch.autograd.backward(loss)
        self.is_regular &= all(p.grad is None or _stamp(p.grad) == s for p, s in stamps.items())
        if any(parameter.grad is not None for parameter in gone):
            raise InputError(
                "part of a weight's gradient came after the rest had been sent. On several "
                "workers, gradient checkpointing of shared weights needs use_reentrant=False."
            )
        while self._unsent:
            self._send_next(leaf)
        for table in self._tables:
            table.take(leaf, may_borrow=True)

    def _send_next(self, leaf: int) -> None:
        bucket = self._unsent.popleft()
        bucket.take(leaf, may_borrow=self._group.size > 1)
        if self._group.size > 1:
            nodes, bucket.tree.nodes = bucket.tree.nodes, []
            self._adder.start(bucket.total, nodes, self._shares)
        else:
            bucket.tree.finish()

    def finish(self, scores: Tensor) -> None:
        """Sets `.grad`, and adds up `scores`. They follow the gradient with no wait between."""
        if self._group.size > 1:
            self._finish_together(scores)
        for bucket in self._buckets:
            bucket.give_back()

    def _finish_together(self, scores: Tensor) -> None:
        adder, by_rank = self._adder, one_leaf_each([bool(spans) for spans in self._shares])
        used = [flag for bucket in self._buckets for flag in bucket.used]
        flags = torch.tensor(used, dtype=scores.dtype, device="cpu")
        numbers = torch.cat([scores.view(-1), flags.to(scores.device, non_blocking=True)])
        adder.start(numbers, [numbers], by_rank)
        if self._tables:
            masks = [_used_rows(table) for table in self._tables]
            everyones = torch.cat(masks)
            adder.start(everyones, [everyones], by_rank)  # flags add up as by `or`
            adder.wait()
            self._add_rows(everyones.split(list(map(len, masks))))
        adder.finish()
        scores.view(-1).copy_(numbers[: scores.numel()])
        if not (all(used) and by_rank[self._group.rank]):  # only then is a device waited for
            uses = iter(numbers[scores.numel() :].tolist())
            for bucket in self._buckets:
                bucket.used = [bool(next(uses)) for _ in bucket.used]

    def _add_rows(self, masks: tuple[Tensor, ...]) -> None:
        """Every other row is zero on every rank, and so is its sum."""
        picked = []
        for table, mask in zip(self._tables, masks, strict=True):
            rows, nodes = mask.nonzero().view(-1), table.tree.nodes
            if 2 * len(rows) > len(mask):
                self._adder.start(table.total, nodes, self._shares)
                continue
            nodes = [node.view(len(mask), -1).index_select(0, rows).view(-1) for node in nodes]
            self._adder.start(nodes[0], nodes, self._shares)
            picked.append((table.total.view(len(mask), -1).zero_(), rows, nodes[0]))
        self._adder.wait()
        for total, rows, sums in picked:
            total.index_copy_(0, rows, sums.view(len(rows), total.shape[1]))


def _context_on(device: torch.device) -> object:
    """A reentrant checkpoint runs a pass of its own, and any number may add to one gradient."""
    return torch._C._current_graph_task_id(), torch.get_device_module(device).current_stream(device)


def _stamp(gradient: Tensor | None) -> object:
    return None if gradient is None else (id(gradient), gradient._version)


def _used_rows(table: Bucket) -> Tensor:
    """By their bytes, so that a negative zero is sent too."""
    rows = len(table.parameters[0])
    largest = [node.view(torch.uint8).view(rows, -1).amax(1) for node in table.tree.nodes]
    return torch.stack(largest).amax(0).bool()


def one_leaf_each(has_share: list[bool]) -> Shares:
    leaves = iter(range(len(has_share)))
    return [[range(leaf := next(leaves), leaf + 1)] if has else [] for has in has_share]
