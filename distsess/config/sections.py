"""The base of every configuration section, and its errors in the user's own keys."""

import operator
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from distsess.errors import InputError, shortened, suggestion
from distsess.redaction import redact_tree

_MOST_FAULTS = 50


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
STORED_IF_SET = Field(exclude_if=operator.not_)
"""For a key that a release lacked, so that the runs which it began keep their recipes."""

Unused = Iterator[tuple[tuple[str, ...], str]]
"""Groups of keys, each with the reason why nothing reads them."""


class Section(BaseModel):
    """Frozen options. The docstring under each field is its entry in the reference."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, /, **data: Any) -> None:
        try:
            super().__init__(**data)
        except ValidationError as error:
            raise _explain(error, data) from None

    # Unmarked, it would be called for nested sections too, whose errors would lose their place.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a heading whose keys are all commented out
            return {}
        if isinstance(data, Mapping) and cls.model_config["extra"] == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    context = {"key": str(key), "hint": suggestion(str(key), cls.model_fields)}
                    raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
        return data

    def without_effect(self) -> Unused:
        """The keys that its other keys leave unread. Setting one earns a warning."""
        yield from ()


S = TypeVar("S", bound=Section)


def parse_section(section: type[S], data: Any, key: str) -> S:
    """Validates `data`, which the user wrote under the dotted `key`."""
    try:
        return section.model_validate(data)
    except ValidationError as error:
        raise _explain(error, data, key) from None


def _explain(error: ValidationError, data: Any, key: str = "") -> InputError:
    """One line for each faulty key."""
    lines: dict[str, str] = {}
    for detail in error.errors()[:_MOST_FAULTS]:
        path = _path(detail, data)
        lines.setdefault(
            ".".join(filter(None, [key, *map(shortened, path)])), _problem(detail, path)
        )
    # Each branch of a union complains; the one that got furthest is the one that was meant.
    deepest = [at for at in lines if not any(other.startswith(f"{at}.") for other in lines)]
    return InputError("\n".join(f"{at}: {lines[at]}" if at else lines[at] for at in deepest))


def _path(detail: ErrorDetails, data: Any) -> list[str]:
    """Follows the error through `data`, which skips the labels that pydantic gives to unions."""
    path = []
    for step in detail["loc"]:
        in_list = isinstance(data, list | tuple) and isinstance(step, int) and step < len(data)
        if in_list or (isinstance(data, Mapping) and step in data):
            path.append(str(step))
            data = data[step]
    if detail["type"] == "missing":
        path.append(str(detail["loc"][-1]))
    if detail["type"] == "unknown_key":
        path.append(detail["ctx"]["key"])
    return path


def _problem(detail: ErrorDetails, path: list[str]) -> str:
    if detail["type"] == "missing":
        return "this key is required"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if detail["type"] == "string_too_long":
        message = f"longer than the limit of {detail['ctx']['max_length']:,} characters"
    if detail["type"] == "model_type":
        message = "expected a mapping of keys to values"
    if isinstance(detail["input"], Mapping | BaseModel):
        return message
    return f"{message} (got {repr(redact_tree(detail['input'], path))[:80]})"
