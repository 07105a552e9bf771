"""Output layers. Called with features they give log-probabilities; `losses` is the quick path."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distsess.engine.memory import Reserve

# Without gradients, logits are made this many at a time: about a CPU's last cache.
_LOGITS_AT_ONCE = {"cpu": 2**22, "gpu": 2**27}
# float32 reaches 2 ** ±126, which leaves room for the backward pass's products.
_SAFE_BITS = 50


class Workspace(threading.local):
    """One large CPU matrix, reused from step to step."""

    def __init__(self) -> None:
        self._block = Reserve(headroom=0.25)  # batches differ in their number of targets

    def matrix(self, rows: int, columns: int, like: Tensor) -> Tensor:
        """Uninitialised. Each row starts on a cache line, where MKL fills it 1.4 times as fast."""
        stride = columns + -columns % 16
        size = rows * stride * like.element_size()
        if torch.compiler.is_compiling() or not like.is_cpu or not size:
            return like.new_empty(rows, stride)[:, :columns]
        memory = torch.from_numpy(self._block.lend(size))
        return memory.view(like.dtype).view(rows, stride)[:, :columns]


_WORKSPACE = Workspace()


class Softmax(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).log_softmax(-1)

    def start_from(self, priors: Tensor) -> None:
        self.bias.data.copy_(priors.log())

    def losses(self, features: Tensor, targets: Tensor) -> Tensor:
        """Minus the log-probability of each target."""
        if torch.compiler.is_compiling():  # the compiler fuses, and plans memory, by itself
            return F.cross_entropy(super().forward(features), targets, reduction="none")
        if torch.is_grad_enabled():
            return self._fused(features, targets)
        rows = max(64, _LOGITS_AT_ONCE["cpu" if features.is_cpu else "gpu"] // self.out_features)
        chunks = zip(features.split(rows), targets.split(rows), strict=True)
        return torch.cat([self._fused(*chunk) for chunk in chunks])

    def _fused(self, features: Tensor, targets: Tensor) -> Tensor:
        fused: Any = _LinearCrossEntropy
        losses: Tensor = fused.apply(features, self.weight, self.bias, targets)
        return losses


class _LinearCrossEntropy(torch.autograd.Function):
    """`cross_entropy(linear(...), reduction="none")` in one matrix, where that would make four.

    The matrix ends as softmax minus one-hot, each row still times its normaliser. The backward
    pass applies the row factors to the small operands, so it only ever reads the large one.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Any:
        device = features.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        targets = targets[:, None]
        # In bits, because exp2 takes half the time of exp.
        layer = features / math.log(2), weight, bias / math.log(2)
        # Shifting each row by its largest takes two more passes, and ordinary logits do without.
        # Finding that out would stall a GPU.
        for shift in (not features.is_cpu, True):
            errors = _logits(*layer)
            if shift:
                errors -= errors.amax(1, keepdim=True)
            chosen = errors.gather(1, targets)
            totals = errors.exp2_().sum(1, keepdim=True)
            if shift or (totals.log2().abs() < _SAFE_BITS).all():
                break
        errors.scatter_(1, targets, errors.gather(1, targets) - totals)
        ctx.save_for_backward(features, weight, errors, totals)
        return (totals.log2() - chosen).clamp(min=0).squeeze(1) * math.log(2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        features, weight, errors, totals = ctx.saved_tensors
        factors = upstream[:, None] / totals
        of_bias = errors.T @ factors.squeeze(1)
        with torch.autocast(*ctx.autocast):
            return (errors @ weight) * factors, errors.T @ (features * factors), of_bias, None


def _logits(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if torch.is_autocast_enabled(features.device.type):
        return F.linear(features, weight, bias).to(weight.dtype)
    logits = _WORKSPACE.matrix(len(features), len(weight), like=features)
    return torch.addmm(bias, features, weight.T, out=logits)


class AdaptiveSoftmax(nn.Module):
    def __init__(self, width: int, size: int, cutoffs: Sequence[int]) -> None:
        super().__init__()
        self.clusters = nn.AdaptiveLogSoftmaxWithLoss(width, size, cutoffs, head_bias=True)

    def forward(self, features: Tensor) -> Tensor:
        flat = self.clusters.log_prob(features.flatten(0, -2))
        return flat.reshape(*features.shape[:-1], -1)

    def start_from(self, priors: Tensor) -> None:
        frequent, *rare = priors.tensor_split(self.clusters.cutoffs[:-1])
        head = torch.cat([frequent, *(cluster.sum(0, keepdim=True) for cluster in rare)])
        self.clusters.head.bias.data.copy_(head.log())

    def losses(self, features: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # it cannot mix precisions
            found = self.clusters(features.to(self.clusters.head.weight.dtype), targets)
        # A cluster with no target here must still get a gradient, or the other workers would wait.
        nothing = sum(weight[0, 0] for weight in self.clusters.tail.parameters()) * 0
        losses: Tensor = nothing - found.output
        return losses
