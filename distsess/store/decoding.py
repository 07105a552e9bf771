"""The run folder's JSON as typed values. A file that has no checksum may hold anything."""

import json
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


def decoded(kind: type[T], data: bytes | None) -> T | None:
    """None for a file that is missing, or too damaged to hold a `kind`."""
    try:
        value: T = adapter_of(kind).validate_python(json.loads(data or b""))  # type: ignore[arg-type]
    except (ValueError, RecursionError):
        return None
    return value


@cache
def adapter_of(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
