"""A copy of a task and its open data sets, cheap in time and memory or else not made."""

import copy
import io
import pickle
import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import EnumType
from functools import partial
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch

from distsess.engine.task import Dataset, Task

_ALLOWED_BYTES = 16 * 2**20
_BULK_BYTES, _BULK_ITEMS = 2**16, 100
# What one is charged at least, which also bounds the time.
_OBJECT_BYTES, _ARRAY_BYTES = 64, 4096
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CONTAINERS = (list, dict, set, deque, Counter, defaultdict)
_PLAIN = (int, float, tuple, NoneType, torch.Tensor, np.ndarray, *_GENERATORS, *_CONTAINERS)


@contextmanager
def understudy(
    task: Task, datasets: Mapping[str, Dataset]
) -> Iterator[tuple[Task, dict[str, Dataset]]]:
    """Raises if there can be no copy. Meanwhile the variables that their code names are copies."""
    copier = _Copier()
    copier.add(dict(datasets), shares_bulk=True)
    copier.add(task, shares_bulk=False)
    their_datasets, their_task = copier.copies()
    variables = list(_variables_of(copier.code))
    copies: dict[int, Any] = {}
    try:
        for assign, value in variables:
            if (copied := copies.setdefault(id(value), _plain_copy(value))) is not value:
                assign(copied)
        yield their_task, their_datasets
    finally:
        for assign, value in variables:
            assign(value)


def _variables_of(code: list[Any]) -> Iterator[tuple[Callable[[Any], None], Any]]:
    """The class attributes, closures and globals that the user's classes and functions reach."""
    pending, seen = list(code), set()
    while pending:
        if id(each := pending.pop()) in seen or not _is_the_users(each):
            continue
        seen.add(id(each))
        found: list[tuple[Callable[[Any], None], Any]] = []
        if isinstance(each, type):
            pending += each.__bases__
            for name, value in vars(each).items():
                if isinstance(value, FunctionType) or not name.startswith("__"):
                    found.append((partial(setattr, each, name), value))
        else:
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    found.append((partial(setattr, cell, "cell_contents"), cell.cell_contents))
            scope = each.__globals__
            names = scope.keys() & _names_in(each.__code__)
            found += [(partial(scope.__setitem__, name), scope[name]) for name in names]
        for assign, value in found:
            if isinstance(value, type | FunctionType):
                pending.append(value)
            elif isinstance(value, _PLAIN):
                yield assign, value


def _is_the_users(code: Any) -> bool:
    module = str(code.__module__)
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    package = module.partition(".")[0]
    installed = package == "distsess" or package in sys.stdlib_module_names or "-packages" in path
    is_python = bool(path) or module == "__main__" or module not in sys.modules
    return is_python and not installed and not isinstance(code, EnumType)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _plain_copy(value: Any, depth: int = 2) -> Any:
    """What is large, or of a kind that is not known to be harmless to copy, stays itself."""
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        is_small = _memory_of(value)[1] <= _BULK_BYTES
        return (
            copy.deepcopy(value) if is_small and not getattr(value, "requires_grad", 0) else value
        )
    if type(value) not in _CONTAINERS or len(value) > _BULK_BYTES or not depth:
        return value
    copied = copy.copy(value)
    if len(value) <= _BULK_ITEMS and not isinstance(value, set):
        for key in value if isinstance(value, dict) else range(len(value)):
            copied[key] = _plain_copy(value[key], depth - 1)
    return copied


class _Copier(pickle.Pickler):
    """Unlike `deepcopy`, a pickler is shown each object first, and so can share it or give up."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []  # Arrow's, which never change
        super().__init__(self._stream, protocol=5, buffer_callback=self._buffers.append)
        self._added, self._charged, self._shares_bulk = 0, 0, False
        self._stand_ins: dict[int, Any] = {}
        self._originals: list[Any] = []  # held, so that no id is used twice
        self.code: list[Any] = []
        """The classes and functions that it has met, which the copy shares."""
        self._shared: set[int] = set()
        self._tensor_memo: dict[int, Any] = {}

    def add(self, value: Any, shares_bulk: bool) -> None:
        """Samples are only read, so may be shared. What is shared once is shared from then on."""
        self._added, self._shares_bulk = self._added + 1, shares_bulk
        self.dump(value)

    def copies(self) -> list[Any]:
        self._stream.seek(0)
        loader = _Loader(self._stream, buffers=self._buffers)
        loader.stand_ins = self._stand_ins
        return [loader.load() for _ in range(self._added)]

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._stand_ins:
            if (stand_in := self._stand_in(value)) is None:
                self._charge(_OBJECT_BYTES + (len(value) if type(value) in (str, bytes) else 0))
                return None
            self._originals.append(value)
            self._stand_ins[id(value)] = stand_in
        return id(value)

    def _stand_in(self, value: Any) -> Any:
        """None for what is to be pickled."""
        if isinstance(value, type | FunctionType):
            self.code.append(value)
            return value
        if isinstance(value, ModuleType):
            return value
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value)
        if hasattr(type(value), "__del__"):
            raise pickle.PicklingError("the copy's end might close what the original uses")
        if self._shares_bulk and type(value) in (list, tuple, dict) and len(value) > _BULK_ITEMS:
            self._charge(8 * len(value))
            return copy.copy(value)
        return None

    def _array(self, value: Any) -> Any:
        address, size = _memory_of(value)
        if address in self._shared or (self._shares_bulk and size > _BULK_BYTES):
            self._shared.add(address)
            return value
        if not getattr(value, "requires_grad", False):  # or its gradient will need this room
            self._charge(max(size, _ARRAY_BYTES))
        return copy.deepcopy(value, self._tensor_memo)

    def _charge(self, size: int) -> None:
        self._charged += size
        if self._charged > _ALLOWED_BYTES:
            raise pickle.PicklingError("it holds too much to copy")


class _Loader(pickle.Unpickler):
    stand_ins: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.stand_ins[key]


def _memory_of(array: Any) -> tuple[int, int]:
    """The address and size of the block that it is a view of."""
    if isinstance(array, np.ndarray):
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array.ctypes.data, array.nbytes
    storage = (array if array.layout == torch.strided else array._values()).untyped_storage()
    return storage.data_ptr(), storage.nbytes()
