"""The arguments of the `tabular` task, and its defaults."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from distsess.config.sections import STORED_IF_SET, Count, Section, Unused
from distsess.formats.source import MAX_NAME, Name, Reader, Source
from distsess.formats.survey import ColumnType
from distsess.tasks.tabular.layers import Activation, Layer, LayersOrSizes

Loss = Literal["cross_entropy", "binary_cross_entropy", "squared_error"]
_WIDTH, _DROPOUT = 128, 0.1
_WINDOW_GAP = 25  # updates; an epoch of a small table is too short to show progress


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str | int) else names


def _as_one_input(inputs: Any) -> Any:
    return {"features": inputs} if isinstance(inputs, str | int | list | tuple) else inputs


Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(_listed)]
Inputs = Annotated[dict[str, Names], Field(min_length=1), BeforeValidator(_as_one_input)]


class Options(Section):
    train: Source
    """The training file, or `{path: FILE, ...}` with its own `reader` keys."""
    validation: Source | None = None
    """The validation file. Null holds out part of the training file, chosen by the seed."""
    test: Source | None = None
    """The test file."""
    splits: dict[str, Source] = Field(default_factory=dict)
    """Further files by name, for `validation.monitor`."""
    holdout: Annotated[float, Field(ge=0.0001, le=0.5)] | Literal[0] = 0.2
    """The share to hold out where there is no validation file. 0 trains on every row."""
    target: Names
    """The column or stream to predict, or a list of them."""
    inputs: Inputs | None = None
    """The columns or streams to use, or a mapping of the model's inputs to them. Null uses all."""
    ignore: Annotated[list[Name], BeforeValidator(_listed)] = Field(default_factory=list)
    """Columns or streams to leave out."""
    types: dict[Name, ColumnType] = Field(default_factory=dict)
    """`number` or `category`, for a column whose type is not what it seems."""
    standardize: bool = True
    """Scale the inputs by what the training data holds."""
    reader: Reader = Field(default_factory=Reader)
    """How to read the files, including those given with `--data`."""
    layers: LayersOrSizes | None = None
    """The hidden layers, or all sizes as in `2:50*2:2`. Null picks a general-purpose network."""
    activation: Activation = "relu"
    """Of dense layers that name none."""
    ensemble: Annotated[Annotated[Count, Field(ge=2, le=256)] | None, STORED_IF_SET] = None
    """Average this many members that share the hidden layers. Half also read numbers in bins."""
    factory: Annotated[str, Field(max_length=MAX_NAME)] | None = None
    """`module:function` that takes the widths of the inputs and targets, and returns a network."""
    loss: Loss | None = None
    """Null takes `cross_entropy` for classes and `squared_error` for numbers."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.factory and self.layers is not None:
            raise ValueError("give layers or factory, not both")
        if self.factory and self.ensemble:
            raise ValueError("give ensemble or factory, not both")
        if self.inputs and self.ignore:
            raise ValueError("give inputs or ignore, not both")
        if self.splits.keys() & {"train", "validation", "test"}:
            raise ValueError("train, validation and test stand beside `splits`, not under it")
        return self

    def without_effect(self) -> Unused:
        if self.validation and self.holdout:
            yield ("holdout",), "there is a validation file"
        if self.factory:
            yield ("activation",), "the factory builds the network"

    @property
    def sources(self) -> dict[str, Source]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {split: s.over(self.reader) for split, s in (named | self.splits).items() if s}


def default_layers(sequences: bool) -> list[Layer]:
    """Part of the stored format: a run with `layers: null` is rebuilt from these."""
    recurrent = [Layer(type="embedding", size=64), Layer(type="lstm", size=64)]
    block = [Layer(size=_WIDTH), Layer(type="dropout", rate=_DROPOUT)]
    return (recurrent if sequences else []) + block * 2


def default_settings(rows: int, batch: int | None, metric: str) -> dict[str, Any]:
    """What suits tables in general. It depends only on a table's size and kind."""
    batch = batch or min(512, max(32, 2 ** round(math.log2(rows) / 2)))
    epochs_between = math.ceil(_WINDOW_GAP / math.ceil(rows / batch))
    return {
        "batch": {"size": batch},
        "optimizer": {"name": "adamw", "lr": 0.003},
        "validation": {"metric": metric, "every": f"{epochs_between} epochs", "patience": 4},
        "stop": {"max_epochs": 100 * epochs_between},
    }
