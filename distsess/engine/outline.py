"""A task's model without its large weights, for a process that has no room for them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from distsess.config.keys import Config
from distsess.engine.measurer import new_model, place
from distsess.engine.task import Task
from distsess.errors import InputError, one_line

SMALLEST_BYTES = 2**16
"""A smaller weight stays real, and so does every buffer."""


class NoOutlineError(InputError):
    """`model()` needs the values of its weights."""


def outline_model(task: Task, config: Config, seed: int) -> Module:
    return place(outline(partial(new_model, task, seed, torch.device("cpu"))), config, None)


def stand_in_model(task: Task, config: Config, seed: int, device: torch.device) -> Module:
    return place(with_stand_ins(outline_model(task, config, seed), device), config, device)


def outline(build: Callable[[], Module]) -> Module:
    """With its large weights on the meta device, where they have a shape and a type only."""
    try:
        with _weights_on_meta() as loaded, loading_in_turn():
            model = build()
    except Exception as error:
        if not re.search(r"\b[Mm]eta\b", str(error)):
            raise
        raise NoOutlineError(
            f"model() cannot be built on the meta device ({one_line(error)})"
        ) from None
    _replace(model, {weight: _on_meta(weight) for weight in loaded})
    return model


def with_stand_ins(model: Module, device: torch.device) -> Module:
    """An outline that can be run. Its large weights are noise, all in the memory of the largest."""
    tensors = dict.fromkeys(t for t in (*model.parameters(), *model.buffers()) if t.is_meta)
    noise: dict[torch.dtype, torch.Tensor] = {}
    stand_ins = {}
    for tensor in sorted(tensors, key=torch.numel, reverse=True):
        if tensor.dtype not in noise:
            noise[tensor.dtype] = _noise(tensor, device)
        # Not a view, which would share the count of changes by which autograd checks itself.
        data, memory = noise[tensor.dtype].new_empty(0), noise[tensor.dtype].untyped_storage()
        data.set_(memory, 0, tensor.shape, tensor.contiguous().stride())
        stand_ins[tensor] = _like(tensor, data) if isinstance(tensor, Parameter) else data
    _replace(model, stand_ins)
    return model


def shrink_weights(model: Module) -> dict[torch.Tensor, torch.Tensor]:
    """Puts a tiny weight of the same rank in each one's place. Returns what each replaced."""
    tiny: dict[torch.Tensor, torch.Tensor] = {
        weight: _like(weight, torch.ones([2] * weight.ndim, dtype=weight.dtype))
        for weight in model.parameters()
    }
    _replace(model, tiny)
    return {new: old for old, new in tiny.items()}


def _replace(model: Module, others: Mapping[torch.Tensor, torch.Tensor]) -> None:
    for module in model.modules():
        for name, held in (*module._parameters.items(), *module._buffers.items()):
            if held is not None and held in others:
                setattr(module, name, others[held])


@contextmanager
def _weights_on_meta() -> Iterator[set[Parameter]]:
    """Not `torch.device("meta")`, which `from_pretrained` and any `item()` would refuse.

    A loader that fills a meta model of its own may check that it has, and so gets zeros that take
    no memory. Those are yielded.
    """
    replaced = WeakIdKeyDictionary()  # so that a weight which is given twice stays tied
    ours, loaded = set[Parameter](), set[Parameter]()

    def registered(module: Module, name: str, weight: Parameter) -> Any:
        is_plain = type(weight) is Parameter and weight.layout == torch.strided
        if not is_plain or weight.is_meta or weight in loaded or weight.nbytes < SMALLEST_BYTES:
            return None
        if weight not in replaced:
            before = module._parameters.get(name)
            if before is not None and before.is_meta and before not in ours:
                replaced[weight] = _like(weight, weight.new_zeros(()).expand(weight.shape))
                loaded.add(replaced[weight])
            else:
                replaced[weight] = _on_meta(weight)
                ours.add(replaced[weight])
        return replaced[weight]

    with register_module_parameter_registration_hook(registered):
        yield loaded


@contextmanager
def loading_in_turn() -> Iterator[None]:
    """transformers would read all the weights ahead, on threads."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[name]


def _on_meta(weight: Parameter) -> Parameter:
    return _like(weight, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))


def _like(weight: Parameter, data: torch.Tensor) -> Parameter:
    made = Parameter(data, weight.requires_grad)
    vars(made).update(vars(weight))
    return made


def _noise(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    noise = torch.zeros(like.numel(), dtype=like.dtype, device=device)
    return noise.normal_(std=0.02) if like.is_floating_point() and like.itemsize > 1 else noise
