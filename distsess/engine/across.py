"""What a task needs to look across samples, however they were dealt: `Rows` and `gather`."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distsess.engine.group import Group
from distsess.errors import InputError
from distsess.feed.cut import DealtBatch


@dataclass(frozen=True, eq=False)
class Rows:
    """What `measure` returns for a metric that needs every sample's value, such as ROC AUC.

    `summarize` gets the whole split's, on the CPU and in the data set's order, in evaluation only.
    """

    values: Any
    """A tensor or list with one entry for each sample. Give ragged entries as a list."""

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        if not all(isinstance(part.values, Tensor) for part in parts):
            return Rows([entry for part in parts for entry in part.values])
        if len(shapes := {tuple(part.values.shape[1:]) for part in parts}) > 1:
            raise InputError(
                f"measure(): ds.Rows has entries of the shapes {sorted(shapes)[:2]}; "
                "give ragged ones as a list"
            )
        return Rows(torch.cat([part.values for part in parts]))

    def in_order(self, places: Sequence[int]) -> "Rows":
        """`places` says where each entry belongs."""
        order = sorted(range(len(places)), key=places.__getitem__)
        values = self.values
        return Rows(values[order] if isinstance(values, Tensor) else [values[at] for at in order])


class SeveralMicroBatchesError(InputError):
    pass


class _Measuring(threading.local):
    gather: Callable[[Tensor], Tensor] | None = None


_measuring = _Measuring()


def gather(tensor: Tensor) -> Tensor:
    """Inside `measure`, joins a tensor's rows from all workers, for a loss that compares samples.

    Every worker must make the same calls in the same order.

    Args:
        tensor: This worker's rows. Workers may hold different numbers of them.

    Returns:
        The whole batch's rows, with gradients. Outside a run, `tensor` itself.

    Raises:
        InputError: A worker has several micro-batches, or the rows' shapes differ.
    """
    return _measuring.gather(tensor) if _measuring.gather else tensor


@contextmanager
def gathering(serve: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Meanwhile `serve` answers `gather`. Yields the list of its answers that have a gradient."""
    gathered = []

    def recorded(tensor: Tensor) -> Tensor:
        if (whole := serve(tensor)) is not tensor and whole.requires_grad:
            gathered.append(whole)
        return whole

    _measuring.gather = recorded
    try:
        yield gathered
    finally:
        _measuring.gather = None


def gather_over(group: Group, batch: DealtBatch, tensor: Tensor) -> Tensor:
    group.has_gathered = True
    if batch.parts == 1:
        return tensor
    if len(set(batch.holders)) < batch.parts:
        raise SeveralMicroBatchesError(
            f"ds.gather needs the whole batch at once, but its {batch.parts} micro-batches run in "
            f"turn on {len(set(batch.holders))} worker(s). Raise batch.micro_size to the batch "
            "over the workers; reproducible and a range of workers set it for you."
        )
    return _Gather.apply(tensor, group, batch)  # type: ignore[no-untyped-call, no-any-return]


class _Gather(torch.autograd.Function):
    """An idle rank gives nothing. It gets the rows, so that its repeated loss is finite too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group, batch: DealtBatch) -> Tensor:
        audience = () if batch.idle else (*batch.holders, *batch.idlers)
        shape = torch.tensor(tensor.shape)
        awaited = dict.fromkeys(batch.holders, shape)
        shapes = [each.tolist() for each in group.trade(dict.fromkeys(audience, shape), awaited)]
        if any(each[1:] != shapes[0][1:] for each in shapes):
            raise InputError(f"ds.gather: the workers' shapes differ beyond the rows: {shapes}")
        context.group, context.batch = group, batch
        context.counts, context.own = [n for n, *_ in shapes], tensor.shape
        awaited = dict(zip(batch.holders, map(tensor.new_empty, shapes), strict=True))
        return torch.cat(group.trade(dict.fromkeys(audience, tensor), awaited))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Each worker's rows have entered every worker's loss."""
        holders, zeros = context.batch.holders, gradient.new_zeros(context.own)
        if context.batch.idle:
            return zeros, None, None
        theirs = dict(zip(holders, gradient.split(context.counts), strict=True))
        mine = context.group.trade(theirs, dict.fromkeys(holders, zeros))
        return torch.stack(mine).sum(0), None, None
