"""Losses and metrics as sums with counts, so that they are exact over any number of workers.

Most functions return one `Sum`, to put under a name of your choice. `rmse` and `correlation` are
not means, so they return helper sums to unpack, which `summarize` turns into the metric:

    {"loss": metrics.mse(output, target), **metrics.correlation(output, target)}

A target must have the prediction's shape, but for dimensions of size one. Nothing is broadcast: any
other shape raises `ValueError`.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distsess.control.sums import Sum, Sums
from distsess.errors import InputError

__all__ = [
    "accuracy",
    "binary_cross_entropy",
    "correlation",
    "cross_entropy",
    "error",
    "mae",
    "mse",
    "rmse",
    "squared_error",
    "summarize",
]

_EPSILON = 1e-6
_SQUARES = "#squares"
_MOMENTS = ("#p", "#t", "#pp", "#tt", "#pt")


def squared_error(prediction: Tensor, target: Tensor, weights: Tensor | None = None) -> Sum:
    """The squared differences, summed over each sample's outputs and counted by sample.

    `weights` multiplies them. It has one value for each sample, or the shape of `prediction`.
    """
    squares = _difference(prediction, target).square()
    if weights is not None:
        if weights.shape not in ((len(squares),), (len(squares), 1), prediction.shape):
            raise InputError("squared_error: give a weight for each sample, or for each prediction")
        squares = squares.reshape(len(squares), -1) * weights.reshape(len(squares), -1)
    return Sum(squares.sum(), len(prediction))


def mse(prediction: Tensor, target: Tensor) -> Sum:
    """The mean square over all outputs of all samples."""
    return Sum(_difference(prediction, target).square().sum(), prediction.numel())


def mae(prediction: Tensor, target: Tensor) -> Sum:
    """The mean absolute error over all outputs of all samples."""
    return Sum(_difference(prediction, target).abs().sum(), prediction.numel())


def rmse(prediction: Tensor, target: Tensor, name: str = "rmse") -> Sums:
    """Helper sums for the metric `name`: the root of `mse`, taken after the sums are added."""
    return {name + _SQUARES: mse(prediction.detach().double(), target)}


def correlation(prediction: Tensor, target: Tensor, name: str = "correlation") -> Sums:
    """Helper sums for the metric `name`: Pearson's correlation over all outputs of all samples.

    It is 0 where either side is constant.
    """
    p, t = prediction.detach().double(), _shaped_like(prediction, target).detach().double()
    moments = zip(_MOMENTS, (p, t, p * p, t * t, p * t), strict=True)
    return {name + part: Sum(values.sum(), p.numel()) for part, values in moments}


def binary_cross_entropy(probabilities: Tensor, target: Tensor) -> Sum:
    """On probabilities, summed over each sample's outputs, with 1e-6 inside each logarithm."""
    p = _widened(probabilities)
    t = _shaped_like(p, target).to(p.dtype)
    likelihood = t * torch.log(p + _EPSILON) + (1 - t) * torch.log(1 - p + _EPSILON)
    return Sum(-likelihood.sum(), len(p))


def cross_entropy(logits: Tensor, target: Tensor) -> Sum:
    """The cross-entropy after a softmax over the last dimension, counted by target.

    `target` holds class indices, of which negative ones are not counted, or a distribution in the
    shape of `logits`.
    """
    rows = _widened(logits).reshape(-1, logits.shape[-1])
    if target.shape == logits.shape:
        spread = target.reshape(rows.shape).to(rows.dtype)
        return Sum(functional.cross_entropy(rows, spread, reduction="sum"), len(rows))
    classes = _classes(logits, target).flatten().clamp(min=-1)
    total = functional.cross_entropy(rows, classes, reduction="sum", ignore_index=-1)
    return Sum(total, (classes >= 0).sum())


def accuracy(scores: Tensor, target: Tensor) -> Sum:
    """How often the first largest score is at the target, given as for `cross_entropy`."""
    classes = _classes(scores, target)
    return Sum((scores.argmax(-1) == classes).sum(), (classes >= 0).sum())


def error(scores: Tensor, target: Tensor) -> Sum:
    """One minus `accuracy`."""
    right = accuracy(scores, target)
    return Sum(right.count - right.total, right.count)


def summarize(sums: Mapping[str, Any]) -> dict[str, float]:
    """The mean of each sum, and in place of helper sums the metric that they stand for."""
    metrics = {}
    for name, value in sums.items():
        if not isinstance(value, Sum):  # ds.Rows, which only the task can make sense of
            continue
        if name.endswith(_SQUARES):
            metrics[name.removesuffix(_SQUARES)] = math.sqrt(value.mean)
        elif name.endswith(_MOMENTS[0]):
            stem = name.removesuffix(_MOMENTS[0])
            metrics[stem] = _pearson(*(sums[stem + part].mean for part in _MOMENTS))
        elif not name.endswith(_MOMENTS):
            metrics[name] = value.mean
    return metrics


def _pearson(p: float, t: float, pp: float, tt: float, pt: float) -> float:
    if not math.isfinite(pp + tt):
        return math.nan
    p_variance, t_variance = pp - p * p, tt - t * t
    rounding = 1e-14  # of the subtractions above: a smaller variance is that of a constant
    if p_variance <= rounding * pp or t_variance <= rounding * tt:
        return 0.0
    return max(-1.0, min(1.0, (pt - p * t) / math.sqrt(p_variance) / math.sqrt(t_variance)))


def _widened(values: Tensor) -> Tensor:
    """Half precision cannot hold a sum over a batch."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _difference(prediction: Tensor, target: Tensor) -> Tensor:
    return _widened(prediction) - _shaped_like(prediction, target)


def _shaped_like(prediction: Tensor, target: Tensor) -> Tensor:
    """Broadcasting (n, 1) against (n,) would silently compare every pair of samples."""
    if prediction.squeeze().shape != target.squeeze().shape:
        shapes = f"{tuple(prediction.shape)} and {tuple(target.shape)}"
        raise ValueError(f"the prediction and the target do not match: their shapes are {shapes}")
    return target.reshape(prediction.shape)


def _classes(scores: Tensor, target: Tensor) -> Tensor:
    if scores.ndim < 2 or scores.shape[-1] < 2:
        raise ValueError(f"expected a score for each class, not the shape {tuple(scores.shape)}")
    if target.shape == scores.shape:
        return target.argmax(-1)
    return _shaped_like(scores[..., 0], target).long()
