"""A hook that changes part of a sharded weight in place gets what a plain loop gets."""

import pytest
import torch
from torch import nn

import distsess as ds
from tests.engine import kinds
from tests.engine.test_any_task import go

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


class Change(ds.Hook):
    @torch.no_grad()
    def after_update(self, model, progress):
        for name, change in SLICES.items():
            change(model.branches[name].weight)


class Branches(nn.Module):
    """A layer for each kind of slice, so that one run tries them all."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleDict({name: nn.Linear(4, 8) for name in SLICES})
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(sum(branch(x).tanh() for branch in self.branches.values()) / len(SLICES))


class Task(kinds.Base):
    def net(self):
        return Branches()

    def hooks(self):
        return [Change()]


@pytest.mark.parametrize("workers", [2, 3], ids=["even", "uneven"])
def test_a_hook_changes_a_slice_in_place(tmp_path, workers):
    go(tmp_path, Task(), workers, cluster={"sharding": "full"})
    ours, expected = ds.load(tmp_path, Task()).state_dict(), kinds.plain_loop(Task()).state_dict()
    torch.testing.assert_close(ours, expected, rtol=0, atol=Task.tolerance)
