"""From a summed gradient to new weights: mean, clipping, penalties and the optimiser's step."""

import copy
import logging
import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from distsess.control.config import OptimizerConfig
from distsess.engine.guard import Guard
from distsess.engine.optimizers import build_optimizer, state_keys
from distsess.engine.task import Task
from distsess.errors import InputError

_HOW_TO_RUN = ("params", "param_names", "lr", "fused", "foreach", "capturable")


class Stepper:
    def __init__(self, task: Task, model: torch.nn.Module, config: OptimizerConfig) -> None:
        self._task, self._model, self._config = task, model, config
        self._names: dict[Any, str] = {p: name for name, p in model.named_parameters()}
        self._build()

    def _build(self) -> None:
        trainable = [parameter for parameter in self._names if parameter.requires_grad]
        if not trainable:
            raise InputError("the task's model has no parameter to train")
        own = self._task.optimizer(self._model)
        self._optimizer: Any = own or build_optimizer(self._config, trainable)
        self._groups: list[dict[str, Any]] = self._optimizer.param_groups
        self._parameters: list[Tensor] = [p for group in self._groups for p in group["params"]]
        if not all(parameter in self._names for parameter in self._parameters):
            raise InputError("optimizer() holds a parameter that is not in the model")
        self._base_rates = [float(group["lr"]) for group in self._groups]
        self.base_rate = self._base_rates[0]
        # A fused kernel can divide the gradient, and skip a step, with no pass or wait of ours.
        fused = getattr(self._optimizer, "_step_supports_amp_scaling", False)
        self._kernel_scales = fused and all(p.dtype == torch.float32 for p in self._parameters)
        self._has_stepped = False
        # Tells what an amendment has changed from what the task's optimiser changes by itself.
        self._as_built = own and {"kind": type(own).__name__, "groups": self._options()}

    @torch.no_grad()
    def step(
        self, count: Tensor, multiplier: int, samples: int, rate_factor: float, guard: Guard
    ) -> None:
        """Steps on `.grad * multiplier / count`, unless the count is 0 or the guard halts."""
        config = self._config
        used = [parameter for parameter in self._parameters if parameter.grad is not None]
        gradients: list[Any] = [parameter.grad for parameter in used]
        empty = count == 0
        divisor = (count + empty) / multiplier
        norm = total_norm(gradients) / divisor if used else torch.zeros_like(count)
        idle = empty | guard.halts(norm)
        # A first step makes the optimiser's state even if the kernel skips it, SGD's uninitialised.
        kernel_skips = guard.runs_ahead and self._kernel_scales and self._has_stepped
        if not used or (not kernel_skips and idle):
            return
        self._has_stepped = True
        if config.clip_norm:
            divisor = divisor * ((norm + 1e-6) / config.clip_norm).clamp(min=1)
        for parameter, gradient in zip(used, gradients, strict=True) if config.l2 else ():
            gradient.addcmul_(parameter, divisor * config.l2)
        if self._kernel_scales:
            self._optimizer.grad_scale = divisor.float()
            self._optimizer.found_inf = idle.float() if kernel_skips else None
        else:
            torch._foreach_div_(gradients, divisor)
        self._set_rates(samples, rate_factor)
        before = [parameter.clone() for parameter in used] if config.clip_step else []
        self._optimizer.step()
        if config.clip_step:
            _limit_step(used, before, config.clip_step * self.base_rate * rate_factor)
        for group in self._groups if config.l1 else ():
            shrink = ~idle * (group["lr"] * config.l1 * torch.ones_like(count))
            for parameter in group["params"]:
                if parameter.requires_grad:
                    parameter -= parameter.clamp(-shrink, shrink)

    def _set_rates(self, samples: int, factor: float) -> None:
        constant = self._config.momentum_time_constant
        for group, base in zip(self._groups, self._base_rates, strict=True):
            group["lr"] = base * factor
            if constant and "betas" in group:
                group["betas"] = (math.exp(-samples / constant), *group["betas"][1:])
            elif constant:
                # Never exactly zero, which would make torch drop the momentum buffer.
                group["momentum"] = group["dampening"] = max(math.exp(-samples / constant), 1e-30)

    def state_dict(self) -> dict[str, Any]:
        """By parameter name, and without the options that only say how to run on this device."""
        state = self._optimizer.state
        return {
            "state": {self._names[p]: state[p] for p in self._parameters if state.get(p)},
            "groups": self._options(),
            "as_built": self._as_built,
        }

    def _options(self) -> list[dict[str, Any]]:
        return [
            {key: copy.deepcopy(value) for key, value in group.items() if key not in _HOW_TO_RUN}
            for group in self._groups
        ]

    def load_state_dict(self, stored: dict[str, Any], amended: bool = False) -> None:
        """torch's own would alias the snapshot and cast every tensor to its parameter's type."""
        if amended:
            self._build()
            if not self._can_take(stored):
                logging.getLogger("distsess").info(
                    "The amended optimiser keeps other state than the stored one, so it starts anew"
                )
                return
            stored = stored | {"groups": self._unamended_options(stored)}
        self._optimizer.state.clear()
        self._has_stepped = False
        for group, options in zip(self._groups, stored["groups"], strict=True):
            group.update(options)
            counts_on_device = bool(group.get("fused") or group.get("capturable"))
            for parameter in group["params"]:
                for key, value in stored["state"].get(self._names[parameter], {}).items():
                    on_host = key in ("step", "mu_product") and not counts_on_device
                    self._optimizer.state[parameter][key] = _copy_for(parameter, value, on_host)

    def _can_take(self, stored: dict[str, Any]) -> bool:
        if self._as_built:
            kind = (stored.get("as_built") or self._as_built)["kind"]  # format 1 does not say
            return kind == self._as_built["kind"] and len(stored["groups"]) == len(self._groups)
        needed, states = cache(partial(state_keys, self._config)), stored["state"]
        kept = [(p, states[self._names[p]]) for p in self._parameters if self._names[p] in states]
        return bool(kept) and all(state.keys() == needed(p.ndim) for p, state in kept)

    def _unamended_options(self, stored: dict[str, Any]) -> list[dict[str, Any]]:
        """The configured optimiser has none: its options follow from the recipe."""
        if not self._as_built:
            return [{} for _ in self._groups]
        before = (stored.get("as_built") or stored)["groups"]
        return [
            {key: value for key, value in last.items() if repr(old.get(key)) == repr(new.get(key))}
            for last, old, new in zip(stored["groups"], before, self._options(), strict=True)
        ]


def _copy_for(parameter: Tensor, value: Any, on_host: bool) -> Any:
    if isinstance(value, list):
        return [_copy_for(parameter, entry, on_host) for entry in value]
    if not isinstance(value, Tensor):
        return value
    if value.shape == parameter.shape and not on_host:  # fused kernels need the same strides too
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value.to("cpu" if on_host else parameter.device, copy=True)


def total_norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu and all(t.dtype in (torch.float32, torch.float64) for t in tensors):
        # BLAS does this several times faster than torch's norm on a CPU.
        squares = sum(float(torch.dot(flat := t.reshape(-1), flat)) for t in tensors)
        return torch.tensor(math.sqrt(squares), dtype=torch.float64)
    return torch.nn.utils.get_total_norm(tensors).double()


def _limit_step(parameters: list[Tensor], before: list[Tensor], limit: float) -> None:
    torch._foreach_sub_(before, parameters)
    excess = (1 - limit / total_norm(before).clamp(min=1e-30)).clamp(min=0)
    if not excess.is_cpu or excess:
        torch._foreach_mul_(before, excess)
        torch._foreach_add_(parameters, before)
