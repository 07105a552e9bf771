"""What a task needs to look across samples, however they were dealt: `Rows` and `gather`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distsess.engine.group import Group
from distsess.engine.loader import Batch
from distsess.errors import InputError


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor or list with one entry for each sample.

    `summarize` gets the whole split's, on the CPU and in the data set's order, in evaluation only.
    """

    values: Any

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
    batch: Batch | None = None


_measuring = _Measuring()


@contextmanager
def measuring(batch: Batch) -> Iterator[None]:
    _measuring.batch = batch
    try:
        yield
    finally:
        _measuring.batch = None


def gather(tensor: Tensor) -> Tensor:
    """Inside `measure`: this tensor's rows from every worker, with gradients.

    Every worker must make the same calls in the same order.
    """
    batch = _measuring.batch
    if batch is None or batch.parts == 1:
        return tensor
    if len(set(batch.holders)) < batch.parts:
        raise SeveralMicroBatchesError(
            f"ds.gather needs the whole batch at once, but its {batch.parts} micro-batches run in "
            f"turn on {len(set(batch.holders))} worker(s). Raise batch.micro_size to the batch "
            "over the workers; reproducible and a range of workers set it for you."
        )
    if batch.idle:  # its loss counts for nothing, and nobody waits for its rows
        return tensor
    (part,) = batch.mine
    return _Gather.apply(tensor, batch.holders, part)  # type: ignore[no-any-return, no-untyped-call]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, holders: Sequence[int], part: int) -> Tensor:
        shape = torch.tensor(tensor.shape)
        traded = Group.trade(holders, [shape] * len(holders), [shape.shape] * len(holders))
        shapes = [each.tolist() for each in traded]
        if any(each[1:] != shapes[0][1:] for each in shapes):
            raise InputError(f"ds.gather: the workers' shapes differ beyond the rows: {shapes}")
        context.holders, context.part, context.shapes = holders, part, shapes
        return torch.cat(Group.trade(holders, [tensor] * len(holders), shapes))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Each worker's rows have entered every worker's loss."""
        theirs = gradient.split([shape[0] for shape in context.shapes])
        mine = [context.shapes[context.part]] * len(theirs)
        return torch.stack(Group.trade(context.holders, theirs, mine)).sum(0), None, None
