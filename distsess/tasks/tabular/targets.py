"""What a table's network predicts: how each target is encoded, scored and reported."""

from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field
from torch import Tensor

from distsess.config.sections import Section
from distsess.control.sums import Sum, Sums
from distsess.engine import metrics
from distsess.formats.cells import labels, numbers
from distsess.formats.columns import Chunk, Column, first, row_of, warn_once
from distsess.formats.encoders import codes_of, dense
from distsess.formats.memory import check_room
from distsess.tasks.tabular.options import Loss


class Classes(Section):
    """One of several classes, given by its label or as a one-hot vector."""

    kind: Literal["classes"] = "classes"
    name: str
    labels: list[str]
    one_hot: bool
    loss: Loss

    @property
    def width(self) -> int:
        return len(self.labels)

    def encode(self, chunk: Chunk) -> Column:
        """Each sample's class, or -1 for one that the training data does not hold."""
        if self.one_hot:
            column = numbers(chunk, self.name)
            column = column if column.is_sparse else dense(chunk, self.name, self.width)
            _refuse(chunk, self.name, column, ~is_one_hot(column), "expected one 1 among zeros")
            codes = column.values.argmax(axis=1).astype(np.int64)
            codes[codes >= self.width] = -1
        else:
            column = labels(chunk, self.name)
            _refuse(chunk, self.name, column, np.asarray(column.values) == "", _MISSING)
            codes = codes_of(column, pa.array(self.labels, pa.string()))
        if (row := first(codes < 0)) is not None:
            label = "this class" if self.one_hot else repr(column.values[row].as_py()[:40])
            problem = f"{label} is not in the training data, so it always counts as a miss"
            problem += ", and is left out of the loss" if self.loss == "cross_entropy" else ""
            warn_once(chunk.path, self.name, chunk.fault(self.name, row, problem))
        return Column(codes[:, None])

    def measure(self, output: Tensor, target: Tensor, prefix: str) -> tuple[Sum, Sums]:
        """The loss and the metrics. A class that has no output has no cross-entropy."""
        classes = target[:, 0]
        if self.loss == "cross_entropy":
            loss = metrics.cross_entropy(output, classes)
        else:
            one_hot = classes[:, None] == torch.arange(self.width, device=classes.device)
            loss = _elementwise(self.loss, output, one_hot.to(output.dtype))
        right, count = (output.argmax(-1) == classes).sum(), len(classes)
        sums = {"accuracy": Sum(right, count), "error": Sum(count - right, count)}
        return loss, {prefix + name: value for name, value in sums.items()}

    def predict(self, output: Tensor) -> dict[str, Any]:
        links = {"cross_entropy": output.softmax(-1), "binary_cross_entropy": output.sigmoid()}
        scores = links.get(self.loss, output).numpy(force=True)
        return {
            self.name: [self.labels[code] for code in output.argmax(-1).tolist()],
            f"{self.name}_score": [dict(zip(self.labels, row, strict=True)) for row in scores],
        }


class Quantities(Section):
    """Numbers. The network works in standard deviations; what is reported is in their own units."""

    kind: Literal["quantities"] = "quantities"
    name: str
    mean: list[float]
    scale: list[float]
    loss: Loss

    @property
    def width(self) -> int:
        return len(self.mean)

    def encode(self, chunk: Chunk) -> Column:
        column = numbers(chunk, self.name)
        if column.is_sparse:
            rows = column.values.copy()
            if (entry := first(rows.indices >= self.width)) is not None:
                problem = (
                    f"{rows.indices[entry]} is no index in the training data, so it is left out"
                )
                fault = chunk.fault(self.name, row_of(rows.indptr, entry), problem)
                warn_once(chunk.path, self.name, fault)
            check_room(
                9 * rows.shape[0] * self.width, f"{chunk.path}: {self.name}: as dense rows it"
            )
            rows.resize(rows.shape[0], self.width)
            values = rows.toarray()
        else:
            values = dense(chunk, self.name, self.width).values
        _refuse(chunk, self.name, column, np.isnan(values), _MISSING)
        if self.loss == "binary_cross_entropy":
            problem = "binary_cross_entropy needs values from 0 to 1"
            _refuse(chunk, self.name, column, (values < 0) | (values > 1), problem)
        return Column(values)

    def measure(self, output: Tensor, target: Tensor, prefix: str) -> tuple[Sum, Sums]:
        """The loss and the metrics."""
        mean, scale = self._units(output.device)
        standard = (target - mean) / scale
        prediction = self._in_own_units(output.detach())
        return _elementwise(self.loss, output, standard.to(output.dtype)), {
            **metrics.rmse(prediction, target, f"{prefix}rmse"),
            f"{prefix}mse": metrics.mse(prediction, target),
            f"{prefix}mae": metrics.mae(prediction, target),
            **metrics.correlation(prediction - mean, target - mean, f"{prefix}correlation"),
        }

    def predict(self, output: Tensor) -> dict[str, Any]:
        return {self.name: self._in_own_units(output).squeeze(1)}

    def _in_own_units(self, output: Tensor) -> Tensor:
        mean, scale = self._units(output.device)
        return (output.sigmoid() if self.loss == "binary_cross_entropy" else output) * scale + mean

    def _units(self, device: torch.device) -> tuple[Tensor, ...]:
        return self._mean_and_scale.to(device).unbind()

    @cached_property
    def _mean_and_scale(self) -> Tensor:
        return torch.tensor([self.mean, self.scale], dtype=torch.float64)


Target = Annotated[Classes | Quantities, Field(discriminator="kind")]
_MISSING = "the target is missing"


def is_one_hot(column: Column) -> Any:
    return ((column.values != 0).sum(axis=1) == 1) & (column.values.sum(axis=1) == 1)


def _elementwise(loss: Loss, output: Tensor, target: Tensor) -> Sum:
    if loss == "squared_error":
        return metrics.squared_error(output, target)
    return metrics.binary_cross_entropy(output.sigmoid(), target)


def _refuse(chunk: Chunk, name: str, column: Column, bad: Any, problem: str) -> None:
    if column.starts is not None and (sample := first(np.diff(column.starts) > 1)) is not None:
        raise chunk.fault(name, column.starts[sample], "a target must have one step in a sequence")
    if (row := first(bad)) is not None:
        raise chunk.fault(name, row, problem)
