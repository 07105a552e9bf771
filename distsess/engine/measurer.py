"""A task's model on a device, at a precision, and the one place where `measure` is called."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_map

from distsess.control.config import Config
from distsess.control.sums import Sum, Sums
from distsess.engine.loader import Batch
from distsess.engine.seeding import seed_generators
from distsess.engine.task import Task
from distsess.errors import InputError

_CASTS = {"float32": torch.float32, "float64": torch.float64}


class Measurer(torch.nn.Module):
    """DistributedDataParallel wraps this, so it sees whatever `measure` does with the model."""

    def __init__(self, task: Task, config: Config, seed: int, device: torch.device) -> None:
        super().__init__()
        self.device, self._seed = device, seed
        self._dtype, self._bf16 = _CASTS.get(config.precision or ""), config.precision == "bf16"
        self._measure = task.measure
        self._train = torch.compile(task.measure) if config.compile else task.measure
        seed_generators("model", seed, device=device)
        model = task.model()
        if not isinstance(model, torch.nn.Module):
            raise InputError(f"model() must return a torch.nn.Module, not {type(model).__name__}")
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise InputError("model() has lazy layers; run one batch through it before returning")
        self.model = model.to(device=device, dtype=self._dtype)
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
                module.sparse = False  # norms, fused optimisers and the fixed tree need dense ones
        buffers, stored = dict(self.named_buffers()), self.state_dict()
        paths = [name.rpartition(".") for name in buffers if name in stored]
        self._stored_buffers = [(self.get_submodule(owner), name) for owner, _, name in paths]
        self.caches = [name for name in buffers if name not in stored]
        """Buffers that no snapshot holds. They may grow, and differ between ranks."""

    def stored_buffers(self) -> list[torch.Tensor]:
        return [getattr(owner, name) for owner, name in self._stored_buffers]

    def forward(self, batch: Batch, part: int, sums: Sums, eager: bool = False) -> torch.Tensor:
        """Fills `sums` for one micro-batch, and returns the loss to back-propagate."""
        start = batch.start
        seed_generators(
            "step", self._seed, int(self.training), start.updates, part, device=self.device
        )
        measure = self._train if self.training and not eager else self._measure
        with self.autocast():
            measured = _checked(measure(self.model, self.placed(batch.mine[part])))
        sums |= {name: Sum(_plain(s.total), _plain(s.count)) for name, s in measured.items()}
        loss = measured["loss"]
        if getattr(loss.total, "requires_grad", False) or not self.training:
            return loss.total  # type: ignore[no-any-return]
        if loss.count:
            raise InputError('measure(): "loss" has no gradient; do not call item() or detach()')
        return next(p for p in self.parameters() if p.requires_grad).sum() * 0

    def evaluate(self, batches: Iterable[Batch]) -> list[list[Sums]]:
        """This rank's sums for each micro-batch of each batch."""
        self.eval()
        rows: list[list[Sums]] = []
        with torch.no_grad():
            for batch in batches:
                rows.append([{} for _ in batch.mine])
                for part, sums in zip(batch.mine, rows[-1], strict=True):
                    self(batch, part, sums)
        return on_host(rows)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def placed(self, data: Any) -> Any:
        if self.device.type == "cpu" and self._dtype is None:
            return data
        return tree_map(self._place, data, is_leaf=lambda value: hasattr(value, "to"))

    def _place(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtype = self._dtype if value.is_floating_point() else None
            return value.to(device=self.device, dtype=dtype, non_blocking=True)
        return value.to(self.device) if hasattr(value, "to") else value


def on_host(rows: list[list[Sums]]) -> list[list[Sums]]:
    """The same as Python floats. On a GPU this is where a leg waits for the device."""
    return [
        [{name: Sum(float(s.total), float(s.count)) for name, s in sums.items()} for sums in row]
        for row in rows
    ]


def _plain(value: Any) -> Any:
    return value.detach().reshape(()) if isinstance(value, torch.Tensor) else value


def _checked(measured: Any) -> Mapping[str, Sum]:
    if not isinstance(measured, Mapping) or "loss" not in measured:
        raise InputError('measure() must return a mapping such as {"loss": ds.Sum(total, count)}')
    for name, value in measured.items():
        if not isinstance(value, Sum):
            raise InputError(f"measure(): {name!r} must be a ds.Sum(total, count)")
        for number in (value.total, value.count):
            if isinstance(number, torch.Tensor) and number.numel() != 1:
                shape = tuple(number.shape)
                raise InputError(f"measure(): {name!r} has shape {shape}; sum it to one number")
    return measured
