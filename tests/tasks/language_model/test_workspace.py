import torch

from distsess.tasks.language_model.workspace import Workspace


def test_memory_is_reused_only_once_nothing_shares_it():
    workspace, like = Workspace(), torch.empty(0)
    first = workspace.matrix(8, 37, like).fill_(1)
    address, alias = first.data_ptr(), first.detach()[2:]
    assert (first.shape, address % 64, first[1].data_ptr() % 64) == ((8, 37), 0, 0)
    del first
    workspace.matrix(8, 37, like).fill_(2)
    assert (alias == 1).all()
    del alias
    assert workspace.matrix(7, 37, like).data_ptr() == address
    assert workspace.matrix(80, 37, like.double()).shape == (80, 37)
