"""Builds the network that a list of layers describes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from distsess.errors import InputError
from distsess.formats.encoders import Input
from distsess.tasks.limits import check_parameters, check_room_for
from distsess.tasks.tabular.layers import Activation, Layer
from distsess.tasks.tabular.rows import Steps

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
_PROJECTIONS = ("dense", "embedding")


class Network(nn.Module):
    """Each sequence input runs through its own copy of the layers up to the last LSTM.

    Their last steps then join the other inputs, and go through the remaining layers.
    """

    def __init__(
        self, inputs: Sequence[Input], layers: list[Layer], activation: Activation, extra: int = 0
    ) -> None:
        """The remaining layers take `extra` more values, after those of the inputs."""
        super().__init__()
        cut = max((i + 1 for i, layer in enumerate(layers) if layer.type == "lstm"), default=0)
        if any(each.sequence for each in inputs) != bool(cut):
            problem = "no input is a sequence, so an lstm" if cut else "a sequence input needs an"
            raise InputError(f"task.layers: {problem} {'cannot be used' if cut else 'lstm layer'}")
        for each in inputs:
            if each.is_sparse and layers[0 if each.sequence else cut].type not in _PROJECTIONS:
                raise InputError("task.layers: a sparse input must first meet dense or embedding")
        towers = [each.width for each in inputs if each.sequence]
        self.towers = nn.ModuleList(_Stack([width], layers[:cut], activation) for width in towers)
        self.widths = [layers[cut - 1].size or 0 if x.sequence else x.width for x in inputs]
        self.head = _Stack([*self.widths, extra], layers[cut:], activation)

    def forward(self, *inputs: Tensor | Steps) -> Any:
        return self.head(self.after_towers(inputs))

    def after_towers(self, inputs: Sequence[Tensor | Steps]) -> list[Tensor]:
        towers = iter(self.towers)
        return [
            next(towers)([x.values], x.lengths)[x.lengths.cumsum(0) - 1]
            if isinstance(x, Steps)
            else x
            for x in inputs
        ]


def build_network(
    inputs: Sequence[Input],
    layers: list[Layer],
    activation: Activation,
    kind: Callable[..., Network] = Network,
) -> Network:
    size = check_parameters(lambda: kind(inputs, layers, activation), "task.layers")
    check_room_for(size, "task.layers")
    return kind(inputs, layers, activation)


class _Stack(nn.ModuleList):
    """Layers over several inputs side by side."""

    def __init__(self, widths: list[int], layers: list[Layer], activation: Activation) -> None:
        super().__init__()
        width = sum(widths)
        for layer in layers:
            size = layer.size or width
            if layer.type in _PROJECTIONS:
                self.append(nn.Linear(width, size, bias=layer.type == "dense"))
                if layer.type == "dense" and (name := layer.activation or activation) != "none":
                    self.append(_ACTIVATIONS[name]())
            elif layer.type == "lstm":
                self.append(nn.LSTM(width, size, batch_first=True))
            else:
                self.append(nn.LayerNorm(width) if layer.rate is None else nn.Dropout(layer.rate))
            width = size

    def forward(self, parts: list[Tensor], lengths: Any = None) -> Tensor:
        layers = iter(self)
        if any(part.is_sparse for part in parts):
            values = _projected(next(layers), parts)
        else:
            values = torch.cat(parts, 1)
        for layer in layers:
            values = _run(layer, values, lengths) if isinstance(layer, nn.LSTM) else layer(values)
        return values


def _projected(layer: Any, parts: list[Tensor]) -> Tensor:
    """`layer(cat(parts))` without making the sparse parts dense."""
    weights = layer.weight.split([part.shape[1] for part in parts], 1)
    total = torch.stack([functional.linear(*pair) for pair in zip(parts, weights, strict=True)])
    return total.sum(0) if layer.bias is None else total.sum(0) + layer.bias


def _run(lstm: nn.LSTM, steps: Tensor, lengths: Tensor) -> Any:
    """Padding follows the real steps, so it cannot change them."""
    real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    padded = steps.new_zeros(*real.shape, steps.shape[1])
    padded[real] = steps
    return lstm(padded)[0][real]
