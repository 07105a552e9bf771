"""The entries of an MLflow signature, from examples."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

Spec = dict[str, Any]
Tensors = dict[str, Tensor]
_SCALARS = {bool: "boolean", int: "long", float: "double", str: "string"}


def column_specs(columns: Mapping[str, list[Any]]) -> list[Spec]:
    return [{"name": name, **_type_of(values[0])} for name, values in columns.items()]


def _type_of(value: Any) -> Spec:
    if isinstance(value, list):
        return {"type": "array", "items": _type_of(value[0])}
    if isinstance(value, dict):
        return {"type": "map", "values": _type_of(next(iter(value.values())))}
    return {"type": _SCALARS[type(value)]}


def tensor_specs(examples: Sequence[Tensors], named: bool = True) -> list[Spec]:
    specs = []
    for name, shape in common_shapes(examples).items():
        dtype = str(examples[0][name].dtype).removeprefix("torch.")
        spec = {"type": "tensor", "tensor-spec": {"dtype": dtype, "shape": shape}}
        specs.append({"name": name, **spec} if named else spec)
    return specs


def common_shapes(examples: Sequence[Tensors]) -> dict[str, list[int]]:
    """With -1 where the examples differ."""
    return {
        name: [
            sizes[0] if len(set(sizes)) == 1 else -1
            for sizes in zip(*(example[name].shape for example in examples), strict=True)
        ]
        for name in examples[0]
    }
