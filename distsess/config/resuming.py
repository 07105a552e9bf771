"""How a key says whether it may change when a run resumes. Every key must say so."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import Annotated, TypeVar

from pydantic.fields import FieldInfo

from distsess.config.sections import Section

T = TypeVar("T")


@dataclass(frozen=True)
class OnResume:
    fixed: bool
    """A fixed key is part of the recipe, and takes `--amend` to change."""
    fixed_by: str | None = None
    """The dotted key that, when it is set, fixes this otherwise free one."""

    def is_fixed_in(self, config: Section) -> bool:
        return bool(
            reduce(getattr, self.fixed_by.split("."), config) if self.fixed_by else self.fixed
        )


Free = Annotated[T, OnResume(fixed=False)]
Fixed = Annotated[T, OnResume(fixed=True)]
FreeUnlessReproducible = Annotated[T, OnResume(fixed=False, fixed_by="reproducible")]
FreeUnlessPaired = Annotated[T, OnResume(fixed=False, fixed_by="validation.confidence")]
"""The paired test compares batch with batch."""


class Keeps(IntEnum):
    """What outlives an amendment under a top-level key. Each includes the ones before it."""

    NO_READING = 0
    CANDIDATES_VALUE = 1
    OPEN_WINDOW = 2


def rules_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, OnResume]]:
    """Each dotted key with its rule. A rule on a section holds for all that is in it."""
    for name, field in section.model_fields.items():
        if rule := _mark(field, OnResume):
            yield prefix + name, rule
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from rules_of(field.annotation, f"{prefix}{name}.")
        else:
            raise TypeError(f"{prefix}{name} must be annotated as Free or Fixed")


def free_keys(section: type[Section]) -> list[str]:
    """For a built-in task's arguments, which are fixed unless they say otherwise."""
    marks = {name: _mark(field, OnResume) for name, field in section.model_fields.items()}
    return [name for name, rule in marks.items() if rule and not rule.fixed]


def kept_by_amending(section: type[Section], key: str) -> Keeps:
    """What the recipe holds beside the configuration, such as the data, keeps no reading."""
    field = section.model_fields.get(key.partition(".")[0])
    return (field and _mark(field, Keeps)) or Keeps.NO_READING


def _mark(field: FieldInfo, kind: type[T]) -> T | None:
    return next((mark for mark in field.metadata if isinstance(mark, kind)), None)
