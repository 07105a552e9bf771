"""peft's linear layer, for training. Importing this needs peft."""

from typing import Any

from peft.tuners.lora import Linear
from torch import Tensor
from torch.nn import Module


class InPlaceLinear(Linear):
    """Adds the adapter's product into the base's output, where peft makes three more of that size.

    Those take a tenth of a step on a CPU, and leave holes in the heap as large as all activations.
    """

    def forward(self, x: Tensor, *arguments: Any, **named: Any) -> Tensor:
        layer: Any = self
        if arguments or named or self.disable_adapters or self.merged:
            return super().forward(x, *arguments, **named)
        rows = x.reshape(-1, x.shape[-1])
        output: Tensor = layer.base_layer(rows)
        for name in self.active_adapters:
            narrow = layer.lora_A[name](layer.lora_dropout[name](rows)).to(output.dtype)
            widen = layer.lora_B[name].weight.to(output.dtype)
            output.addmm_(narrow, widen.T, alpha=self.scaling[name])
        return output.view(*x.shape[:-1], output.shape[-1])


def add_in_place(model: Module) -> None:
    for layer in model.modules():
        if type(layer) is Linear:
            layer.__class__ = InPlaceLinear
