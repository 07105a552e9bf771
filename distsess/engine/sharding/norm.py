"""A norm with the same bits, however the tensors are cut."""

import torch
from torch import Tensor

from distsess.engine.group import Group

_ELEMENTS_AT_ONCE = 2**18


def exact_norm(shards: list[Tensor], sizes: list[int], group: Group) -> Tensor:
    """Adds the squares as whole numbers, whose sum has no order. Each tensor has its own unit."""
    device = shards[0].device
    peaks = torch.zeros(group.size, len(shards), dtype=torch.float64, device=device)
    for at, shard in enumerate(shards):
        if len(shard):
            least, most = shard.aminmax()
            peaks[group.rank, at] = most.maximum(-least)
    peaks = group.add_up(peaks).amax(0)
    steps = [2.0 ** (62 - size.bit_length()) for size in sizes]
    totals = torch.zeros(len(shards), dtype=torch.int64, device=device)
    for total, shard, peak, step in zip(
        totals, shards, peaks.where(peaks > 0, 1), steps, strict=True
    ):
        for chunk in shard.split(_ELEMENTS_AT_ONCE if shard.is_cpu else 64 * _ELEMENTS_AT_ONCE):
            total.add_((chunk / peak).square_().mul_(step).round_().long().sum())
    shares = group.add_up(totals) / torch.tensor(steps, dtype=torch.float64, device=device)
    return (shares * peaks.square()).sum().sqrt()
