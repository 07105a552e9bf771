"""Everything on a rank that training changes, and that a snapshot must therefore hold."""

import cmath
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from distsess.config.keys import OptimizerConfig
from distsess.control.weights import Array, Lender, Share, Weights, new_memory, part_of
from distsess.engine.average import Average, statistics_of
from distsess.engine.hook import Hook
from distsess.engine.optimizer_set import OptimizerSet
from distsess.engine.shards import is_sharded, local, mesh_of, own_rows
from distsess.engine.task import Task
from distsess.engine.weights import (
    captured,
    check_storable,
    digest_of,
    load_model,
    name_in_state,
    own_copy,
    unpacked,
)
from distsess.errors import InputError
from distsess.feed.stream_reader import StreamReader


class TrainState:
    """Its parts are `model`, which is what is evaluated, `optimizer` and `training`."""

    def __init__(
        self,
        task: Task,
        model: torch.nn.Module,
        config: OptimizerConfig,
        hooks: Sequence[Hook],
        averages: bool = False,
    ) -> None:
        self.model, self.hooks = model, list(hooks)
        self.streams: dict[str, StreamReader] = {}
        self._parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._trainable_at_first = {n for n, p in self._parameters.items() if p.requires_grad}
        if not self._trainable_at_first:
            raise InputError("the task's model has no parameter to train")
        self._mesh = mesh_of(self._parameters.values())
        self._set_thawed(set())
        self.optimizers = OptimizerSet(task, model, config, self.trained)
        self.has_constants = bool(self._frozen and task._spares_frozen_weights and not hooks)
        """Its frozen weights cannot change, so a snapshot may be written straight from them."""
        self._never_finite = set(self._not_finite(model.state_dict(keep_vars=True)))
        self._averages, self._average = averages, Average(self._never_finite)
        self._statistics = statistics_of(model)
        if averages and self.optimizers.with_modes:
            raise InputError(
                "validation.average: this optimiser keeps weights of its own to evaluate, "
                "as a schedule-free one does. Turn it off."
            )

    def _set_thawed(self, names: set[str]) -> None:
        self._thawed, ever = names, names | self._trainable_at_first
        self.trained = [p for name, p in self._parameters.items() if name in ever]
        """Those that have ever been trainable, in the model's order."""
        self._frozen = {name: p for name, p in self._parameters.items() if name not in ever}

    def adopt_thawed(self) -> None:
        """Takes parameters that have just become trainable into `trained`."""
        if new := {n for n, p in self._frozen.items() if p.requires_grad or p.grad is not None}:
            self._set_thawed(self._thawed | new)
            self.optimizers.cover(self.trained)

    def note_update(self, update: int, idle: Tensor, runs_ahead: bool) -> None:
        """After the step and the hooks of this update of progress, which count unless `idle`."""
        # A state keeps the average of what an amendment leaves out until it is trained on.
        if self._averages or self._average.values:
            self._average.move(self._averaged() if self._averages else {}, update, idle, runs_ahead)

    def _averaged(self) -> dict[str, Tensor]:
        """What the average follows. No frozen weight, so those are still stored only once."""
        trained = {n: p for n, p in self._parameters.items() if n not in self._frozen}
        statistics = {name: getattr(*place) for name, place in self._statistics.items()}
        return {
            name: tensor
            for name, tensor in (trained | statistics).items()
            if tensor is not None and tensor.layout == torch.strided and not is_lazy(tensor)
        }

    @contextmanager
    def evaluating(self, averaged: bool = True) -> Iterator[None]:
        """Meanwhile the model holds the weights to evaluate. Training never sees the difference."""
        swapped, was_training = self._swapped(), self.model.training
        kept = [(parameter, parameter.detach().clone()) for parameter in swapped.values()]
        for optimizer in self.optimizers.with_modes:
            optimizer.eval()
        try:
            for name, value in self._average.values.items() if averaged else ():
                swapped[name].detach().copy_(value)
            with self.keeping_flags():
                yield
        finally:
            if self._average.values and was_training and not self.model.training:
                self.model.train()  # a layer may have merged the average into another weight
            for optimizer in self.optimizers.with_modes:
                optimizer.train()
            for parameter, value in kept:  # there and back again would round
                parameter.detach().copy_(value)

    @contextmanager
    def keeping_flags(self) -> Iterator[None]:
        """For forward passes that not every rank makes, and that may freeze or thaw."""
        flags = [(parameter, parameter.requires_grad) for parameter in self._parameters.values()]
        try:
            yield
        finally:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)

    def _swapped(self) -> dict[str, Tensor]:
        groups = (group for each in self.optimizers.with_modes for group in each.param_groups)
        swapped = {parameter for group in groups for parameter in group["params"]}
        averaged = self._parameters | self._averaged() if self._average.values else {}
        with_modes = {name: p for name, p in self._parameters.items() if p in swapped}
        return with_modes | {name: averaged[name] for name in self._average.values}

    def check_storable(self) -> None:
        check_storable({"model": self.model.state_dict(), **self._other_parts()})

    def is_finite(self) -> bool:
        """Whether all that training changes of the model is, as far as this rank holds it."""
        frozen, state = set(self._frozen.values()), self.model.state_dict(keep_vars=True)
        changing = {n: v for n, v in state.items() if isinstance(v, Tensor) and v not in frozen}
        return set(self._not_finite(changing)) <= self._never_finite

    def flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters.values()]

    def digest(self) -> int:
        """Equal for equal states, however far ahead their streams have been read."""
        parts = {"model": self.model.state_dict(), **self._other_parts()}
        parts["training"].pop("streams", None)
        parts["training"]["average"] = self._average.values
        return digest_of(parts)

    def capture(self, lend: Lender = new_memory) -> Weights:
        """A copy in host memory of all that this rank holds."""
        with self.evaluating():
            state = self.model.state_dict(keep_vars=True)
            frozen = {p for name, p in self._frozen.items() if name not in self._average.values}
            parts = [captured("model", state, lend, frozen, frozen if self.has_constants else ())]
        parts += [captured(part, value, lend) for part, value in self._other_parts().items()]
        structure: dict[str, Any] = {}
        arrays: dict[str, Array] = {}
        for part in parts:
            structure.update(part.structure)
            arrays.update(part.arrays)
        return Weights(structure, arrays)

    def share(self) -> Share | None:
        """What this rank is to read of a stored state, or None if the model is not sharded."""
        if self._mesh is None:
            return None
        entries = self.model.state_dict().items()
        whole = tuple(f"{name_in_state('model', n)}/" for n, v in entries if not is_sharded(v))
        statistics = {  # each has the shape of a weight beside it
            name_in_state(f"training/{kind}", name)
            for kind in ("weights", "average")
            for name in self._statistics
        }
        shapes = {tuple(p.shape) for p in self._parameters.values() if is_sharded(p)}

        def rows(name: str, shape: tuple[int, ...], was_sharded: bool | None) -> range | None:
            if part_of(name) == "model":
                was_sharded = bool(shape) and not f"{name}/".startswith(whole)
            elif name in statistics:
                was_sharded = False
            elif was_sharded is None:
                was_sharded = shape in shapes
            return own_rows(shape[0], self._mesh) if was_sharded else None

        return rows

    def _other_parts(self) -> dict[str, Any]:
        at_first = self._trainable_at_first
        cursors = {name: reader.state_dict() for name, reader in self.streams.items()}
        swapped = self._swapped()
        average = self._average.wider_than(swapped)
        return {
            "optimizer": self.optimizers.state_dict(),
            "training": {
                "thawed": sorted(self._thawed),
                "requires_grad": {
                    name: parameter.requires_grad
                    for name, parameter in self._parameters.items()
                    if parameter.requires_grad != (name in at_first)
                },
                "weights": swapped,
                **({"average": average} if average else {}),
                "hooks": {name: hook.state_dict() for name, hook in self._named_hooks().items()},
                **({"streams": cursors} if cursors else {}),
            },
        }

    def restore(self, weights: Weights, amended: bool = False) -> None:
        load_model(self.model, weights)
        has_part = "training" in weights.structure
        training = unpacked(weights, "training", self._mesh) if has_part else {}
        for name, parameter in self._parameters.items() if training else ():  # not in format 1
            at_first = name in self._trainable_at_first
            parameter.requires_grad_(training["requires_grad"].get(name, at_first))
        self.model.zero_grad()
        self._set_thawed(set(training.get("thawed", ())))
        self.optimizers.cover(self.trained)
        self.optimizers.load_state_dict(unpacked(weights, "optimizer", self._mesh), amended)
        live = self._parameters | self._averaged()
        self._average.load(training.get("average", {}), live)
        for name, value in training.get("weights", {}).items():
            live[name].detach().copy_(value)
        for name, hook in self._named_hooks().items():
            if name in training.get("hooks", ()):
                hook.load_state_dict(own_copy(training["hooks"][name], self.trained[0].device))
        for name, reader in self.streams.items():
            cursor = own_copy(training.get("streams", {}).get(name), self.trained[0].device)
            reader.load_state_dict(cursor, amended)

    def _named_hooks(self) -> dict[str, Hook]:
        """By class and not by position, so that an amendment may add one."""
        seen: Counter[str] = Counter()
        named = {}
        for hook in self.hooks:
            seen[kind := type(hook).__name__] += 1
            named[f"{kind}#{seen[kind]}"] = hook
        return named

    @staticmethod
    @torch.no_grad()
    def _not_finite(state: dict[str, Any]) -> list[str]:
        """A buffer may hold an infinite mask, or the bound of a range that has seen nothing."""
        sums, has_nan = {}, {}
        for name, value in state.items():
            if not isinstance(value, Tensor) or is_lazy(value) or value.layout != torch.strided:
                continue
            if isinstance(value, torch.nn.Parameter) and value.element_size() > 1:
                wide = torch.promote_types(value.dtype, torch.float32)
                sums[name] = local(value).sum(dtype=wide)
            elif value.is_floating_point() or value.is_complex():
                has_nan[name] = local(value).isnan().any()
        spoilt = [name for name, total in sums.items() if not cmath.isfinite(total.item())]
        return spoilt + [name for name, found in has_nan.items() if found]
