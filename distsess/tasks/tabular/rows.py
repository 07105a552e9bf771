"""An encoded table as a dataset whose batch is one gather."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distsess.formats.columns import Column
from distsess.formats.matrices import Matrices


class Steps(NamedTuple):
    """A batch of sequences."""

    values: Tensor
    """One row for each step, sample after sample."""
    lengths: Tensor


class TableBatch(NamedTuple):
    inputs: list[Tensor | Steps]
    targets: list[Any]
    unscorable: str
    """Why there are no targets, in a file that is only fit to predict on."""
    unknown_as_zero: bool = False


@dataclass(frozen=True)
class EncodedTable:
    matrices: Matrices
    targets: int
    """How many of the matrices, from the first, are targets; the rest are inputs."""
    unscorable: str = ""
    unknown_as_zero: bool = False

    def __len__(self) -> int:
        return len(self.matrices)

    def __getitem__(self, index: int) -> TableBatch:
        return self.__getitems__([range(len(self))[index]])

    def __getitems__(self, indices: Sequence[int]) -> TableBatch:
        tensors = [as_tensor(column) for column in self.matrices.take(indices)]
        targets, inputs = tensors[: self.targets], tensors[self.targets :]
        return TableBatch(inputs, targets, self.unscorable, self.unknown_as_zero)


def as_tensor(column: Column) -> Tensor | Steps:
    if column.is_sparse:
        rows = column.values.tocoo()
        places, values = torch.from_numpy(np.stack(rows.coords)), torch.from_numpy(rows.data)
        values = torch.sparse_coo_tensor(places, values, rows.shape, check_invariants=False)
    else:
        values = torch.from_numpy(column.values)
    if column.starts is None:
        return values
    return Steps(values, torch.from_numpy(np.diff(column.starts)))
