"""From a summed gradient to new weights: mean, clipping, penalties and the optimiser's step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from distsess.config.keys import OptimizerConfig
from distsess.engine.optimizer_set import OptimizerSet
from distsess.engine.shards import local
from distsess.errors import InputError

Norm = Callable[[list[Tensor]], Tensor]


class Gradient(NamedTuple):
    """The mean gradient of a batch: each of these parameters' `.grad`, over `divisor`."""

    parameters: list[Tensor]
    divisor: Tensor
    norm: Tensor


class Stepper:
    """Works element by element, but for `norm_of`, so it serves whole tensors and pieces alike."""

    def __init__(self, optimizers: OptimizerSet, config: OptimizerConfig) -> None:
        self._optimizers, self._config = optimizers, config

    @torch.no_grad()
    def step(
        self,
        mean: Gradient,
        samples: int,
        rate_factor: float,
        idle: Tensor,
        runs_ahead: bool,
        norm_of: Norm,
    ) -> None:
        """Changes nothing if `idle` is set. With `runs_ahead`, it tries not to read that flag."""
        config, optimizers = self._config, self._optimizers
        used, divisor, norm = mean
        gradients = [local(parameter.grad) for parameter in used]
        # A first step makes the optimiser's state even if the kernel skips it, SGD's uninitialised.
        kernel_skips = runs_ahead and optimizers.kernel_scales and optimizers.has_stepped
        kernel_skips &= not optimizers.is_foreign
        if not used or (not kernel_skips and idle):
            return
        optimizers.has_stepped = True
        if config.clip_norm:
            divisor = divisor * ((norm + 1e-6) / config.clip_norm).clamp(min=1)
        for parameter, gradient in zip(used, gradients, strict=True) if config.l2 else ():
            gradient.addcmul_(local(parameter), divisor * config.l2)
        if optimizers.kernel_scales:
            optimizers.members[0].grad_scale = divisor.float()
            optimizers.members[0].found_inf = idle.float() if kernel_skips else None
        else:
            torch._foreach_div_(gradients, divisor)
        self._set_rates(samples, rate_factor)
        before = [parameter.clone() for parameter in used] if config.clip_step else []
        for optimizer in optimizers.members:
            optimizer.step()
        if config.clip_step:
            longest = config.clip_step * optimizers.base_rates[0] * rate_factor
            _limit_step(used, before, longest, norm_of)
        for group in optimizers.groups if config.l1 else ():
            shrink = ~idle * (group["lr"] * config.l1 * torch.ones_like(divisor))
            for parameter in group["params"]:
                if parameter.requires_grad:
                    local(parameter).sub_(local(parameter).clamp(-shrink, shrink))

    def _set_rates(self, samples: int, factor: float) -> None:
        constant = self._config.momentum_time_constant
        groups = self._optimizers.groups
        if sum(len(group["params"]) for group in groups) != self._optimizers.places:
            raise InputError(
                "the optimiser's parameters changed during training, which a resume could not "
                "repeat. Give it the frozen ones from the start, and thaw them in a ds.Hook."
            )
        for group, base in zip(groups, self._optimizers.base_rates, strict=True):
            group["lr"] = base * factor
            if constant and "betas" in group:
                group["betas"] = (math.exp(-samples / constant), *group["betas"][1:])
            elif constant:
                # Never exactly zero, which would make torch drop the momentum buffer.
                group["momentum"] = group["dampening"] = max(math.exp(-samples / constant), 1e-30)


def total_norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu and all(t.dtype in (torch.float32, torch.float64) for t in tensors):
        # BLAS does this several times faster than torch's norm on a CPU.
        squares = sum(float(torch.dot(flat := t.reshape(-1), flat)) for t in tensors)
        return torch.tensor(math.sqrt(squares), dtype=torch.float64)
    return torch.nn.utils.get_total_norm(tensors).double()


def _limit_step(parameters: list[Tensor], before: list[Tensor], limit: float, norm: Norm) -> None:
    weights, changes = [*map(local, parameters)], [*map(local, before)]
    torch._foreach_sub_(changes, weights)
    excess = (1 - limit / norm(before).clamp(min=1e-30)).clamp(min=0)
    if not excess.is_cpu or excess:
        torch._foreach_mul_(changes, excess)
        torch._foreach_add_(weights, changes)
