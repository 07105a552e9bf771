"""Lets hooks and users' optimisers treat sharded weights as they would whole ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from distsess.engine.shards import from_rows, is_sharded, local, own_rows

_READ = {"item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__format__"}
_DRAW = {"rand_like", "randn_like", "randint_like", "bernoulli", "normal", "dropout"}
_WRITE = {
    *("__setitem__", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
    "kaiming_uniform_",
}


class AsWhole(TorchFunctionMode):
    """For the calls in which a DTensor would silently use only this rank's rows, or do nothing."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__set__" and function == Tensor.data.__set__ and is_sharded(args[0]):  # type: ignore[attr-defined]
            args[0].detach().copy_(args[1].detach())
            return None
        if not (name in _READ or name in _DRAW or name in _WRITE):
            return function(*args, **kwargs)
        first = next(filter(is_sharded, tree_leaves((args, kwargs))), None)
        if first is None:
            return function(*args, **kwargs)
        target = args[0] if args else kwargs.get("tensor")
        args, kwargs = tree_map(_gathered, (args, kwargs))
        result = function(*args, **kwargs)
        if name in _READ or (name in _WRITE and not is_sharded(target)):
            return result
        rows = own_rows(len(first), first.device_mesh)
        if name in _DRAW:
            mine = result[rows.start : rows.stop].clone()
            return from_rows(mine, result.shape, first.device_mesh)
        with torch.no_grad():
            local(first).copy_((args[0] if args else kwargs["tensor"])[rows.start : rows.stop])
        return first


def _gathered(value: Any) -> Any:
    return value.detach().full_tensor() if is_sharded(value) else value
