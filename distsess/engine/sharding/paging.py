"""Lets every rank run `model()` as it is written, though none has room for all the weights."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import psutil
import torch
from torch import Tensor, UntypedStorage
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from distsess.engine.group import Group
from distsess.engine.outline import loading_in_turn
from distsess.errors import InputError
from distsess.feed.cut import share

SMALLEST_BYTES = 2**16
WHOLE_BYTES = 2**24
"""How much may stay whole besides what the present operation uses."""

_READ_NO_DATA = {
    *("shape", "dtype", "device", "layout", "ndim", "is_meta", "is_cpu", "is_cuda", "is_sparse"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "nbytes", "itemsize"),
    *("size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_complex"),
    *("__len__", "__hash__"),
}
_HAND_OUT_MEMORY = {"data_ptr", "storage", "untyped_storage", "__reduce_ex__", "__dlpack__"}


@dataclass
class _Page:
    number: int
    size: int
    mine: Tensor | None = None
    """This rank's bytes, while the storage is empty."""


class Pager(TorchFunctionMode):
    """Shrinks each parameter's storage to this rank's share, and refills it for any operation.

    The ranks run the same code from the same seed, so they ask each other at the same moments. The
    weights come out as one process would have made them, whatever the code does to them.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group, self._numbers, self._is_paging = group, count(1), False
        # By last use. A storage is None here if its address is known outside, and must stay.
        self._pages: weakref.WeakKeyDictionary[UntypedStorage, _Page | None]
        self._pages = weakref.WeakKeyDictionary()
        self._process = psutil.Process()
        self._at_first = self._own_memory()
        self.most_bytes = 0
        """The most that this process has grown by."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        collected = gc.isenabled()
        gc.disable()  # or a discarded weight would go at another moment on each rank
        try:
            watch = register_module_parameter_registration_hook(self._registered)
            with watch, loading_in_turn(), self:
                yield
            gc.collect()
        finally:
            if collected:
                gc.enable()
        self._agree(0)

    def release(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Makes these whole for good, or else all that is left. On every rank together."""
        for storage in self._in_order() if tensors is None else _storages(tensors):
            self._refill(storage)
            self._pages.pop(storage, None)

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(function)
        if self._is_paging or (name in _READ_NO_DATA and function is not torch.autograd.grad):
            return function(*args, **kwargs)
        if name == "backward" or function is torch.autograd.grad:
            self.release()  # autograd reads what it has saved without asking
        used = [each for each in _storages(tree_leaves((args, kwargs))) if each in self._pages]
        for storage in used:
            self._refill(storage)
            page = self._pages.pop(storage)
            self._pages[storage] = None if name in _HAND_OUT_MEMORY else page
        result = function(*args, **kwargs)
        if used:  # so that a copy of a layer, or a cast, is paged as well
            self._keep_whole([*used, *_storages(tree_leaves(result))])
        return result

    def _registered(self, module: torch.nn.Module, name: str, parameter: Tensor) -> None:
        before, self._is_paging = self._is_paging, True
        try:
            self._keep_whole(_storages([parameter]))
        finally:
            self._is_paging = before

    def _keep_whole(self, storages: list[UntypedStorage]) -> None:
        """Takes these on, and shrinks those that were used longest ago."""
        for storage in storages:
            if storage not in self._pages and storage.nbytes() >= SMALLEST_BYTES:
                self._pages[storage] = _Page(next(self._numbers), storage.nbytes())
        self.most_bytes = max(self.most_bytes, self._own_memory() - self._at_first)
        room = WHOLE_BYTES
        for storage, page in reversed(list(self._pages.items())):
            if not page or page.mine is not None or storage in storages or not storage.resizable():
                continue
            if (room := room - storage.nbytes()) < 0:
                page.size = storage.nbytes()
                page.mine = self._shares(storage)[self._group.rank].clone()
                storage.resize_(0)

    def _refill(self, storage: UntypedStorage) -> None:
        if not (page := self._pages.get(storage)) or page.mine is None:
            return
        self._agree(page.number)
        shares = self._shares(storage.resize_(page.size))
        shares[self._group.rank].copy_(page.mine)
        page.mine = None
        for rank, each in enumerate(shares):
            self._group.broadcast_tensors([each], source=rank)

    def _shares(self, storage: UntypedStorage) -> list[Tensor]:
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        ranks = self._group.size
        return list(data.split([len(share(len(data), rank, ranks)) for rank in range(ranks)]))

    def _agree(self, number: int) -> None:
        if len(set(self._group.each_ranks(number))) > 1:
            raise InputError(
                "cluster.sharding: model() must do the same on every worker, in the same order, "
                "since they build the model together"
            )

    def _in_order(self) -> list[UntypedStorage]:
        shrunk = {page.number: storage for storage, page in self._pages.items() if page}
        return [shrunk[number] for number in sorted(shrunk)]

    def _own_memory(self) -> int:
        """Without mapped files, whose pages the system can drop."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))


def _storages(values: Iterable[Any]) -> list[UntypedStorage]:
    tensors = (value for value in values if isinstance(value, Tensor) and not is_lazy(value))
    dense = (tensor for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided)
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in dense))


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name
