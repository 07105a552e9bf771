"""Several networks that share their hidden layers and are trained each on its own loss."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from distsess.errors import InputError
from distsess.formats.encoders import Input
from distsess.tasks.tabular.layers import Activation, Layer
from distsess.tasks.tabular.network import Network
from distsess.tasks.tabular.ramps import FittedRamps, Ramps
from distsess.tasks.tabular.rows import Steps


class Ensemble(Network):
    """Each member scales the dense inputs by its own factors, and has its own output layer.

    Only half of them read the ramps, which find thresholds but roughen a smooth relation.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        layers: list[Layer],
        activation: Activation,
        members: int,
        ramps: Mapping[int, FittedRamps],
    ) -> None:
        """`ramps` are by the position of their input."""
        ramp_count = sum(len(each.places) for each in ramps.values())
        super().__init__(inputs, layers, activation, ramp_count)
        if len(self.head) == 1:
            raise InputError("task.ensemble: needs a hidden layer to share, after any lstm")
        self._members = members
        self.head[-1] = _OutputLayers(self.head[-1], members)  # type: ignore[arg-type]
        self.scales = nn.ParameterDict(
            (str(at), torch.randn(members, 1, width))
            for at, (each, width) in enumerate(zip(inputs, self.widths, strict=True))
            if each.sequence or not each.is_sparse
        )
        self.ramps = nn.ModuleDict({str(at): Ramps(each) for at, each in ramps.items()})
        self.ramp_scales = nn.Parameter(torch.randn(members // 2, 1, ramp_count)) if ramps else None

    def forward(self, *inputs: Tensor | Steps) -> Tensor:
        return self.of_each_member(*inputs).mean(0)

    def of_each_member(self, *inputs: Tensor | Steps) -> Tensor:
        """(members, samples, outputs). The shared layers see one member's rows after another's."""
        parts = self.after_towers(inputs)
        stacked = [
            torch.cat([part] * self._members)
            if part.is_sparse
            else (part * self.scales[str(at)]).flatten(0, 1)
            for at, part in enumerate(parts)
        ]
        if self.ramp_scales is not None:
            ramps = torch.cat([encode(parts[int(at)]) for at, encode in self.ramps.items()], 1)
            without = self._members - len(self.ramp_scales)
            scales = functional.pad(self.ramp_scales, (0, 0, 0, 0, 0, without))
            stacked.append((ramps * scales).flatten(0, 1))
        outputs: Tensor = self.head(stacked)
        return outputs


class _OutputLayers(nn.Module):
    def __init__(self, like: nn.Linear, members: int) -> None:
        super().__init__()
        inputs, outputs, bound = like.in_features, like.out_features, like.in_features**-0.5
        self.weight = nn.Parameter(torch.empty(members * outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members * outputs).uniform_(-bound, bound))
        self._layout = members, outputs

    def forward(self, rows: Tensor) -> Tensor:
        weight, bias = (each.unflatten(0, self._layout) for each in (self.weight, self.bias))
        return torch.baddbmm(bias[:, None], rows.unflatten(0, (len(weight), -1)), weight.mT)
