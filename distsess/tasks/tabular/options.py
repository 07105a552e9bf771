"""The arguments of the `tabular` task."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from distsess.config.sections import Section
from distsess.formats.source import MAX_NAME, Name, Reader, Source
from distsess.formats.survey import ColumnType
from distsess.tasks.tabular.layers import Activation, LayersOrSizes

Loss = Literal["cross_entropy", "binary_cross_entropy", "squared_error"]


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
    factory: Annotated[str, Field(max_length=MAX_NAME)] | None = None
    """`module:function` that takes the widths of the inputs and targets, and returns a network."""
    loss: Loss | None = None
    """Null takes `cross_entropy` for classes and `squared_error` for numbers."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.factory and self.layers is not None:
            raise ValueError("give layers or factory, not both")
        if self.inputs and self.ignore:
            raise ValueError("give inputs or ignore, not both")
        if self.splits.keys() & {"train", "validation", "test"}:
            raise ValueError("train, validation and test stand beside `splits`, not under it")
        return self

    @property
    def sources(self) -> dict[str, Source]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {split: s.over(self.reader) for split, s in (named | self.splits).items() if s}
