"""Sums with their counts: the only form in which a loss or a metric travels."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Sum:
    """A total with its count. Both are added over the whole batch or split, then divided once."""

    total: Any
    """A number or a 0-d tensor. The total of `"loss"` must carry its gradient."""
    count: Any
    """How many things, such as samples or tokens, the total covers: a number or a 0-d tensor."""

    @property
    def mean(self) -> float:
        """`total / count`, or NaN if the count is zero."""
        total = unwrapped(self.total)  # float() warns of a gradient
        return float(total) / float(self.count) if self.count else math.nan


Sums = dict[str, Sum]


def unwrapped(value: Any) -> Any:
    """A scalar of NumPy or torch as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def added(parts: Iterable[Mapping[str, Sum]]) -> Sums:
    """Adds by name with one rounding, so the order of the parts cannot matter."""
    by_name = defaultdict(list)
    for part in parts:
        for name, value in part.items():
            by_name[name].append(value)
    return {
        name: Sum(_exact([s.total for s in sums]), _exact([s.count for s in sums]))
        for name, sums in by_name.items()
    }


def _exact(numbers: list[float]) -> float:
    try:
        return math.fsum(numbers)
    except (OverflowError, ValueError):  # fsum raises where plain addition gives inf or nan
        return math.nan


def accumulated(start: Mapping[str, Sum], parts: Iterable[Mapping[str, Sum]]) -> Sums:
    """Adds one part at a time, so how the parts are split between calls cannot matter."""
    running = {name: [value.total, value.count] for name, value in start.items()}
    for part in parts:
        for name, value in part.items():
            pair = running.setdefault(name, [0.0, 0.0])
            pair[0] += value.total
            pair[1] += value.count
    return {name: Sum(*pair) for name, pair in running.items()}
