"""A task's model without its large weights, for a process that has no room for them."""

from collections.abc import Iterator
from contextlib import contextmanager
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
    """With its large weights on the meta device, where they have a shape and a type only."""
    try:
        with _weights_on_meta():
            model = new_model(task, seed, torch.device("cpu"))
    except Exception as error:
        if "meta" not in str(error).lower():
            raise
        raise NoOutlineError(
            f"model() cannot be built on the meta device ({one_line(error)})"
        ) from None
    return place(model, config, None)


def stand_in_model(task: Task, config: Config, seed: int, device: torch.device) -> Module:
    """It can be run. Its large weights are noise, and all lie in the memory of the largest."""
    model = outline_model(task, config, seed)
    tensors = dict.fromkeys(t for t in (*model.parameters(), *model.buffers()) if t.is_meta)
    noise: dict[torch.dtype, torch.Tensor] = {}
    stand_ins = {}
    for tensor in sorted(tensors, key=torch.numel, reverse=True):
        if tensor.dtype not in noise:
            noise[tensor.dtype] = _noise(tensor, device)
        data = noise[tensor.dtype].new_empty(0)
        data.set_(noise[tensor.dtype].untyped_storage(), 0, tensor.shape)
        stand_ins[tensor] = _like(tensor, data) if isinstance(tensor, Parameter) else data
    for module in model.modules():
        for name, held in (*module._parameters.items(), *module._buffers.items()):
            if held is not None and held.is_meta:
                setattr(module, name, stand_ins[held])
    return place(model, config, device)


@contextmanager
def _weights_on_meta() -> Iterator[None]:
    """Not `torch.device("meta")`, which `from_pretrained` and any `item()` would refuse."""
    replaced = WeakIdKeyDictionary()  # so that a weight which is given twice stays tied

    def registered(module: Module, name: str, weight: Parameter) -> Any:
        is_plain = type(weight) is Parameter and weight.layout == torch.strided
        if not is_plain or weight.is_meta or weight.nbytes < SMALLEST_BYTES:
            return None
        if weight not in replaced:
            replaced[weight] = _like(weight, torch.empty_like(weight, device="meta"))
        return replaced[weight]

    with register_module_parameter_registration_hook(registered):
        yield


def _like(weight: Parameter, data: torch.Tensor) -> Parameter:
    made = Parameter(data, weight.requires_grad)
    vars(made).update(vars(weight))
    return made


def _noise(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    noise = torch.zeros(like.numel(), dtype=like.dtype, device=device)
    return noise.normal_(std=0.02) if like.is_floating_point() and like.itemsize > 1 else noise
