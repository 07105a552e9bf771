"""A task's model on a device, at a precision, and the one place where `measure` is called."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map

from distsess.config.keys import Config
from distsess.control.commands import Step
from distsess.control.sums import Sum, Sums, added
from distsess.engine.across import Rows, gather_over, gathering
from distsess.engine.group import Group
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.feed.cut import DealtBatch
from distsess.feed.effort import METER
from distsess.feed.seeding import seed_generators

_CASTS = {"float32": torch.float32, "float64": torch.float64}


class Part(NamedTuple):
    """What evaluating one micro-batch gave."""

    sums: Sums
    rows: dict[str, Rows]
    offsets: Sequence[int]


def whole_model(task: Task, config: Config, seed: int, device: torch.device) -> torch.nn.Module:
    """The task's model with its initial weights, all of it on `device`."""
    return place(new_model(task, seed, device), config, device)


def new_model(task: Task, seed: int, device: torch.device) -> torch.nn.Module:
    seed_generators("model", seed, device=device)
    model = task.model()
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model() must return a torch.nn.Module, not {type(model).__name__}")
    if any(map(is_lazy, model.parameters())):
        raise InputError("model() has lazy layers; run one batch through it before returning")
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            module.sparse = False  # norms, fused optimisers and the fixed tree need dense ones
    return model


def place(module: torch.nn.Module, config: Config, device: torch.device | None) -> torch.nn.Module:
    dtype = _CASTS.get(config.precision or "")
    if dtype and any(t.is_complex() for t in (*module.parameters(), *module.buffers())):
        return module.to(device)._apply(partial(_cast, dtype))  # type: ignore[no-any-return]
    return module.to(device=device, dtype=dtype)  # which would make complex tensors real


class Measurer(torch.nn.Module):
    def __init__(
        self,
        task: Task,
        config: Config,
        seed: int,
        device: torch.device,
        group: Group | None = None,
        build: Callable[[Task, Config, int, torch.device], torch.nn.Module] = whole_model,
    ) -> None:
        super().__init__()
        self.device, self._seed = device, seed
        self._dtype, self._bf16 = _CASTS.get(config.precision or ""), config.precision == "bf16"
        self._measure = task.measure
        self._train = torch.compile(task.measure) if config.compile else task.measure
        self.gather: Callable[[DealtBatch, torch.Tensor], torch.Tensor]
        self.gather = partial(gather_over, group or Group())
        self.around: Callable[[Callable[[], torch.Tensor]], torch.Tensor] = operator.call
        """Makes the call, for a strategy that must get the model ready."""
        self.model = build(task, config, seed, device)
        buffers, stored = dict(self.named_buffers()), self.state_dict()
        # Not caches that no snapshot holds, which may differ between ranks, or exotic constants.
        shared = [name for name, buffer in buffers.items() if name in stored and _is_plain(buffer)]
        self._owners = {name: self.get_submodule(name.rpartition(".")[0]) for name in shared}
        self.has_stored_buffers, self.gives_rows = bool(shared), False
        self._rows: dict[str, Rows] = {}

    def stored_buffers(self) -> dict[str, torch.Tensor]:
        """Those that exist just now: a forward pass may replace one, or be the first to make it."""
        found = {n: getattr(owner, n.rpartition(".")[2]) for n, owner in self._owners.items()}
        return {n: b for n, b in found.items() if b is not None and not is_lazy(b)}

    def forward(
        self, batch: DealtBatch, part: int, sums: Sums, eager: bool = False
    ) -> torch.Tensor:
        """Fills `sums` for one micro-batch, and returns the loss to back-propagate."""
        if self.training and not batch.idle:
            is_own = self.around is operator.call  # a sharded model waits for the others' weights
            METER.start(len(batch.offsets[part]), self.device, timed=is_own)
        try:
            return self.around(partial(self._loss, batch, part, sums, eager))
        finally:
            METER.stop()

    def _gather(self, batch: DealtBatch, tensor: torch.Tensor) -> torch.Tensor:
        METER.stop()  # from here on it waits for the others
        return self.gather(batch, tensor)

    def _loss(self, batch: DealtBatch, part: int, sums: Sums, eager: bool) -> torch.Tensor:
        start = batch.start
        seed_generators(
            "step", self._seed, int(self.training), start.updates, part, device=self.device
        )
        measure = self._train if self.training and not eager else self._measure
        with self.autocast(), gathering(partial(self._gather, batch)) as gathered:
            measured = _checked(measure(self.model, self.placed(batch.mine[part])))
        self._rows = {}
        for name, value in measured.items():
            if isinstance(value, Sum):
                sums[name] = Sum(_plain(value.total), _plain(value.count))
            elif not self.training:
                self._rows[name] = _rows_on_host(name, value, len(batch.offsets[part]))
        self.gives_rows |= len(sums) < len(measured)
        loss = measured["loss"]
        total: torch.Tensor = loss.total
        if self.training and not getattr(total, "requires_grad", False):
            if loss.count:
                raise InputError(
                    'measure(): "loss" has no gradient; do not call item() or detach()'
                )
            total = next(p for p in self.parameters() if p.requires_grad).sum() * 0
        for tensor in gathered if self.training else ():  # the others await this rank's gradient
            total = total + tensor[:0].sum().real
        return total

    def evaluate(self, batches: Iterable[DealtBatch]) -> list[list[Part]]:
        """This rank's micro-batches of each batch."""
        self.eval()
        found: list[list[Part]] = []
        with torch.no_grad():
            for batch in batches:
                found.append([])
                for part, counts in batch.turns:
                    self(batch, part, sums := Sums())
                    found[-1] += [Part(sums, self._rows, batch.offsets[part])] if counts else []
        return [[part._replace(sums=on_host(part.sums)) for part in parts] for parts in found]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def placed(self, data: Any) -> Any:
        if self.device.type == "cpu" and self._dtype is None:
            return data
        return tree_map(self._place, data, is_leaf=lambda value: hasattr(value, "to"))

    def _place(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _cast(self._dtype, value.to(self.device, non_blocking=True))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):  # it may be frozen, or check its arguments
                object.__setattr__(value, field.name, self.placed(getattr(value, field.name, None)))
        elif isinstance(value, UserDict):  # as transformers' BatchEncoding is
            value = copy.copy(value)
            value.data = self.placed(value.data)
        return value.to(self.device) if hasattr(value, "to") else value


def _cast(dtype: torch.dtype | None, tensor: torch.Tensor) -> torch.Tensor:
    if dtype and tensor.is_complex():
        return tensor.to(dtype.to_complex())
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def on_host(sums: Sums) -> Sums:
    """The same as Python floats. On a GPU this is where a leg waits for the device."""
    return {name: Sum(float(each.total), float(each.count)) for name, each in sums.items()}


def whole_batch(parts: Sequence[Part]) -> Step:
    """One batch's evaluation, from its micro-batches in any order."""
    offsets = [offset for part in parts for offset in part.offsets]
    if any(part.rows.keys() != parts[0].rows.keys() for part in parts):
        raise InputError("measure() must give the same ds.Rows for every batch")
    rows = {
        name: Rows.joined([part.rows[name] for part in parts]).in_order(offsets)
        for name in parts[0].rows
    }
    return Step(len(offsets), added(part.sums for part in parts), rows=rows)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Not sparse, and not one of the 8-bit floats, which few kernels and no collective know."""
    eight_bit = tensor.is_floating_point() and tensor.dtype.itemsize == 1
    return tensor.layout == torch.strided and not eight_bit


def _rows_on_host(name: str, rows: Rows, samples: int) -> Rows:
    values = rows.values
    shape = tuple(values.shape[:1]) if hasattr(values, "shape") else (len(values),)
    if shape != (samples,):
        raise InputError(
            f"measure(): {name!r} must have one entry for each of the {samples} samples, "
            f"not {shape[0] if shape else 'a single number'}"
        )

    def copied(value: Any) -> Any:
        """A view would keep all that it was cut from."""
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value

    return Rows(copied(values) if isinstance(values, torch.Tensor) else [*map(copied, values)])


def _plain(value: Any) -> Any:
    return value.detach().reshape(()) if isinstance(value, torch.Tensor) else value


def _checked(measured: Any) -> Mapping[str, Any]:
    if not isinstance(measured, Mapping) or "loss" not in measured:
        raise InputError('measure() must return a mapping such as {"loss": ds.Sum(total, count)}')
    for name, value in measured.items():
        if isinstance(value, Rows) and name != "loss":
            continue
        if not isinstance(value, Sum):
            raise InputError(f"measure(): {name!r} must be a ds.Sum(total, count)")
        for number in (value.total, value.count):
            if isinstance(number, torch.Tensor) and number.numel() != 1:
                shape = tuple(number.shape)
                raise InputError(f"measure(): {name!r} has shape {shape}; sum it to one number")
    return measured
