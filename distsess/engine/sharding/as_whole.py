"""Lets hooks and users' optimisers treat sharded weights as they would whole ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from distsess.engine.shards import from_rows, is_sharded, own_rows

_READ = {"item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__format__"}
_DRAW = {"rand_like", "randn_like", "randint_like", "bernoulli", "normal", "dropout"}
_WRITE = {
    *("__setitem__", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
    "kaiming_uniform_",
}
# These share memory with their tensor, yet torch does not count them as its views.
_ALIASES = Tensor.detach, Tensor.data.__get__  # type: ignore[attr-defined]


class AsWhole(TorchFunctionMode):
    """For the calls in which a DTensor would silently use only this rank's rows, or do nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._views = WeakTensorKeyDictionary()
        """Views, each with its source and how it was taken. One across the rows is a copy."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs)) if self._views else ()
        views = [(t, t._version) for t in given if is_sharded(t) and t in self._views]
        result = _call(function, args, kwargs)
        for view, version in views:
            if view._version != version:
                self._write_back(view)
        if args and is_sharded(args[0]):
            self._note_views(function, args, kwargs, result)
        return result

    def _note_views(
        self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any
    ) -> None:
        source, *rest = args
        base = source if source._base is None else source._base
        is_alias = source in self._views and function in _ALIASES
        for number, view in enumerate(tree_leaves(result)):
            is_new = is_sharded(view) and view is not source and view not in self._views
            if is_new and (is_alias or view._base is base):
                self._views[view] = source, partial(_take, function, rest, kwargs, number)

    @torch.no_grad()
    def _write_back(self, view: Tensor) -> None:
        while view in self._views:
            source, take = self._views[view]
            whole = _gathered(source)
            take(whole).copy_(_gathered(view))
            _write(source, whole)
            view = source


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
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
    if name in _DRAW:
        rows = own_rows(len(first), first.device_mesh)
        return from_rows(result[rows.start : rows.stop].clone(), result.shape, first.device_mesh)
    _write(first, args[0] if args else kwargs["tensor"])
    return first


def _take(function: Callable[..., Any], args: Any, kwargs: Any, number: int, whole: Tensor) -> Any:
    return tree_leaves(function(whole, *args, **kwargs))[number]


def _gathered(value: Any) -> Any:
    return value.detach().full_tensor() if is_sharded(value) else value


@torch.no_grad()
def _write(target: Any, whole: Tensor) -> None:
    """Every rank has the same `whole`, so none is sent."""
    target.copy_(
        distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    )
