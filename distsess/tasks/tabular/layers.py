"""A network as a user writes it: a list of layers, or CNTK's layer sizes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from distsess.config.sections import Fraction, Section
from distsess.tasks.limits import MAX_LAYERS, MAX_WIDTH, Width

Activation = Literal["relu", "gelu", "tanh", "sigmoid", "none"]


class Layer(Section):
    type: Literal["dense", "embedding", "dropout", "normalization", "lstm"] = "dense"
    """`embedding` is a projection with no bias or activation; `normalization` is LayerNorm."""
    size: Width | None = None
    """The outputs of a `dense`, `embedding` or `lstm` layer."""
    activation: Activation | None = None
    """Of a `dense` layer. Null takes the task's."""
    rate: Fraction | None = None
    """The share that a `dropout` layer drops."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_size_or_type(cls, data: Any) -> Any:
        if isinstance(data, int | str):
            return {"type" if isinstance(data, str) else "size": data}
        return data

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        needed = {"dropout": "rate", "normalization": None}.get(self.type, "size")
        allowed = {"type", needed, "activation" if self.type == "dense" else None}
        if needed and getattr(self, needed) is None:
            raise ValueError(f"this {self.type} layer needs a {needed}")
        for key, value in self:
            if value is not None and key not in allowed:
                raise ValueError(f"this {self.type} layer takes no {key}")
        return self


def parse_sizes(text: str) -> list[int]:
    """`2:50*2:2` is 2, 50, 50, 2: the input, the hidden layers and the output."""
    sizes: list[int] = []
    for entry in text.split(":"):
        if not (found := re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*(?:\*\s*([0-9]{1,9})\s*)?", entry)):
            raise ValueError("expected a list of layers, or sizes such as 2:50*2:2")
        if len(sizes) + (repeats := int(found[2] or 1)) > MAX_LAYERS:
            raise ValueError(f"more than the limit of {MAX_LAYERS:,} layers")
        if (size := int(found[1])) > MAX_WIDTH:
            raise ValueError(f"a layer is wider than the limit of {MAX_WIDTH:,}")
        sizes += [size] * repeats
    if len(sizes) < 2:
        raise ValueError("expected the sizes of the input and the output at least, as in 2:50:2")
    return sizes


def _checked_sizes(layers: Any) -> Any:
    if not isinstance(layers, list | tuple):
        parse_sizes(str(layers))
    return layers


Layers = Annotated[list[Layer], Field(max_length=MAX_LAYERS)]
LayersOrSizes = Annotated[Layers | str, BeforeValidator(_checked_sizes)]
