"""Autograd would keep autocast's copy of every weight, and so the whole model in bfloat16."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


@contextmanager
def casting_again() -> Iterator[None]:
    """Meanwhile it keeps the weight itself, which the backward pass finds gathered and casts."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        base = tensor if tensor._base is None else tensor._base
        cast: Any = base.grad_fn
        is_cast = cast is not None and cast.name() == "ToCopyBackward0"
        weight = getattr(cast.next_functions[0][0], "variable", None) if is_cast else None
        if isinstance(weight, torch.nn.Parameter) and not base._version:
            dtype, view = base.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: weight.detach().to(dtype).as_strided(*view)
        return partial(_unchanged, tensor.detach(), tensor._version)

    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """torch leaves this check to whoever takes over its saved tensors."""
    if tensor._version != version:
        raise RuntimeError("a tensor that the gradient needs was changed by an in-place operation")
    return tensor
