"""A running average of the weights, which is evaluated in their place."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from distsess.engine.shards import local

_STATISTICS = ("running_mean", "running_var")
"""BatchNorm's, which must belong to the same stretch of training as the weights do."""


def statistics_of(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    """Where each stored one is, since a forward pass may put another tensor there."""
    stored = model.state_dict().keys()
    return {
        name: (module, key)
        for prefix, module in model.named_modules()
        for key in _STATISTICS
        if key in module._buffers and (name := f"{prefix}.{key}".lstrip(".")) in stored
    }


class Average:
    """By name. A tensor joins with the value that it first has, and leaves when it is not given."""

    def __init__(self, with_infinities: Collection[str]) -> None:
        self.values: dict[str, Tensor] = {}
        self._with_infinities = with_infinities

    @torch.no_grad()
    def move(self, live: Mapping[str, Tensor], update: int, idle: Tensor, runs_ahead: bool) -> None:
        """Changes nothing if `idle` is set. With `runs_ahead`, it tries not to read that flag.

        Each element moves by itself, so a shard gets the bits of the whole.
        """
        has_others = live.keys() != self.values.keys()
        if (has_others or not runs_ahead) and idle:
            return
        if has_others:
            kept = {name: value for name, value in self.values.items() if name in live}
            self.values = kept | {name: _widened(live[name]) for name in live if name not in kept}
        share: Any = ~idle * _share_of(update) if runs_ahead else _share_of(update)
        means, targets = [], []
        for name, tensor in live.items():
            mean, target = local(self.values[name]), local(tensor)
            if runs_ahead and name.endswith(_STATISTICS):  # a halted pass may have left NaN there
                target = target.where(~idle, mean)
            if name in self._with_infinities:  # as a mask has, and between which lies NaN
                finite = mean.isfinite() & target.isfinite()
                mean.copy_(mean.lerp(target.to(mean), share).where(finite, target))
            elif mean.dtype != target.dtype:  # one at a time, or all would be held twice
                mean.lerp_(target.to(mean), share)
            else:
                means.append(mean)
                targets.append(target)
        if means:
            torch._foreach_lerp_(means, targets, [share] * len(means) if runs_ahead else share)

    def wider_than(self, live: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """To store. None stands for one that the model's own type holds without loss."""
        return {n: v if v.dtype != live[n].dtype else None for n, v in self.values.items()}

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor | None], live: Mapping[str, Tensor]) -> None:
        """While `live` still has the averaged values that it was stored with."""
        self.values = {}  # first, for the room
        for name, wider in stored.items():
            self.values[name] = _widened(live[name])
            if wider is not None:
                self.values[name].copy_(wider)


def _share_of(update: int) -> float:
    """How far the average moves towards the weights at this update of progress, counted from 1.

    It then spans about the last tenth of the run so far, and needs no horizon.
    """
    return 10 / (update + 9)


def _widened(tensor: Tensor) -> Tensor:
    """In half precision, a small share of a small change would round to nothing."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
