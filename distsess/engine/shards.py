"""Tensors of which each rank holds some rows, beside those that each holds whole.

torch's DTensor takes long to import, so a run without sharding never does.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(value: Any) -> bool:
    return hasattr(value, "device_mesh")


def local(tensor: Any) -> Tensor:
    """What this rank holds of it, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def mesh_of(tensors: Iterable[Any]) -> Any:
    """The ranks that they are spread over, or None."""
    return next((tensor.device_mesh for tensor in tensors if is_sharded(tensor)), None)


def own_rows(count: int, mesh: Any) -> range:
    """As `torch.chunk` cuts, which may leave the last ranks none."""
    each, rank = -(-count // mesh.size()), mesh.get_local_rank()
    return range(min(each * rank, count), min(each * (rank + 1), count))


def rows_differ(whole: Tensor, sharded: Any) -> Tensor:
    """Whether this rank's rows of `whole` have other bits than its shard. No GPU is waited for."""
    rows = own_rows(len(sharded), sharded.device_mesh)
    bits = {1: torch.uint8, 2: torch.int16}.get(whole.element_size(), torch.int32)
    copied, own = whole.detach()[rows.start : rows.stop], local(sharded)
    return (copied.reshape(-1).view(bits) != own.reshape(-1).view(bits)).any()


def is_cut_by_rows(tensor: Any) -> bool:
    (placement,) = tensor.placements
    rows = own_rows(len(tensor), tensor.device_mesh) if placement.is_shard(0) else None
    return rows is not None and len(rows) == len(local(tensor))


def from_rows(rows: Tensor, shape: Sequence[int], mesh: Any) -> Tensor:
    """The tensor of this shape, of which these are this rank's rows."""
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
