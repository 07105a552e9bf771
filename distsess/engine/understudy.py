"""A copy of a task and its open data sets, cheap in time and memory or else not made."""

import copy
import io
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from distsess.engine.task import Dataset, Task

_ALLOWED_BYTES = 16 * 2**20
_BULK_BYTES, _BULK_ITEMS = 2**16, 100
# What one is charged at least, which also bounds the time.
_OBJECT_BYTES, _ARRAY_BYTES = 64, 4096


@contextmanager
def understudy(
    task: Task, datasets: Mapping[str, Dataset]
) -> Iterator[tuple[Task, dict[str, Dataset]]]:
    """Raises if there can be no copy. Meanwhile the data on the task's classes are copies too."""
    classes = {kind: _data_of(kind) for kind in type(task).__mro__ if kind not in Task.__mro__}
    copier = _Copier()
    copier.add(dict(datasets), shares_bulk=True)
    copier.add((task, classes), shares_bulk=False)
    their_datasets, (their_task, their_classes) = copier.copies()
    try:
        _set_data(their_classes)
        yield their_task, their_datasets
    finally:
        _set_data(classes)


def _data_of(kind: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    }


def _set_data(classes: Mapping[type, Mapping[str, Any]]) -> None:
    for kind, data in classes.items():
        for name in _data_of(kind).keys() - data.keys():
            delattr(kind, name)
        for name, value in data.items():
            setattr(kind, name, value)


class _Copier(pickle.Pickler):
    """Unlike `deepcopy`, a pickler is shown each object first, and so can share it or give up."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []  # Arrow's, which never change
        super().__init__(self._stream, protocol=5, buffer_callback=self._buffers.append)
        self._added, self._charged, self._shares_bulk = 0, 0, False
        self._stand_ins: dict[int, Any] = {}
        self._originals: list[Any] = []  # held, so that no id is used twice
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
        if isinstance(value, type | FunctionType | ModuleType):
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
