"""A hook that changes part of a sharded weight in place gets what a plain loop gets."""

import pytest
import torch
from torch import nn

import distsess as ds
from tests.engine import kinds
from tests.engine.test_any_task import assert_trained_as_by_a_plain_loop, go

pytestmark = pytest.mark.slow


def add_to_rows(weight):
    weight[1:3] += 0.01


SLICES = {
    "row": lambda weight: weight.data[0].zero_(),
    "row's data": lambda weight: weight[-1].data.mul_(0.9),
    "rows": lambda weight: weight[2:7].detach().clamp_(-0.1, 0.1),
    "column": lambda weight: weight[:, 1].fill_(0.3),
    "cell": lambda weight: weight[5][2].fill_(0.3),
    "assigned in a row": lambda weight: weight[5].__setitem__(2, 0.3),
    "assigned in the transpose": lambda weight: weight.T.__setitem__(2, 0.3),
    "chunk": lambda weight: weight.chunk(4)[2].mul_(0.9),
    "diagonal": lambda weight: weight.diagonal().fill_(0.1),
    "narrowed": lambda weight: weight.narrow(0, 3, 2).mul_(0.9),
    "as an output": lambda weight: torch.mul(weight[0], 0.5, out=weight[7]),
    "a product is no view": lambda weight: (weight[0] * 2).zero_(),
    "augmented": add_to_rows,
    "drawn": lambda weight: weight[6].normal_(generator=torch.Generator().manual_seed(1)),
    "initialised": lambda weight: nn.init.constant_(weight[3], 0.2),
}


@pytest.mark.parametrize("workers", [2, 3], ids=["even", "uneven"])
@pytest.mark.parametrize("name", SLICES)
def test_a_hook_changes_a_slice_in_place(tmp_path, name, workers):
    class Change(ds.Hook):
        @torch.no_grad()
        def after_update(self, model, progress):
            SLICES[name](model[0].weight)

    class Task(kinds.Base):
        def hooks(self):
            return [Change()]

    go(tmp_path, Task(), workers, cluster={"sharding": "full"})
    assert_trained_as_by_a_plain_loop(tmp_path, Task)
