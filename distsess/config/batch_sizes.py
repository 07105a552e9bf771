"""The ways to write a batch size, and the one schedule that they all become."""

import sys
from collections.abc import Mapping
from typing import Any

from distsess.config.durations import Duration, in_data

BatchSize = int | dict[str, int] | list[int | list[int]]
Schedule = tuple[tuple[Duration, int], ...]


def checked_size(value: Any) -> BatchSize:
    if isinstance(value, Mapping) and value:
        starts = [in_data(Duration.parse(start)) for start in value]
        sizes = dict(zip(starts, map(_whole, value.values()), strict=True))
        if len({start.unit for start in starts if start.amount}) > 1:
            raise ValueError("a schedule must use one unit")
        if all(start.amount for start in starts):
            raise ValueError("a schedule must start at 0, as in {0 samples: 32, 1000 samples: 64}")
        return {str(start): sizes[start] for start in sorted(starts, key=lambda at: at.amount)}
    if isinstance(value, list | tuple) and value:
        return [_pair(item) if isinstance(item, list | tuple) else _whole(item) for item in value]
    return _whole(value)


def as_schedule(size: BatchSize, epoch_size: int | None) -> Schedule:
    """Each size with the point where it starts, in order."""
    if isinstance(size, int):
        return ((Duration(0, "samples"), size),)
    if isinstance(size, dict):
        return tuple((Duration.parse(start), value) for start, value in size.items())
    if epoch_size is None:
        raise ValueError("a list of sizes needs epoch_size: the samples that each entry lasts")
    schedule, start = [], 0
    for entry in size:
        repeats, value = entry if isinstance(entry, list) else (1, entry)
        schedule.append((Duration(start, "samples"), value))
        start += repeats * epoch_size
    return tuple(schedule)


def _pair(item: Any) -> list[int]:
    if len(item) != 2:
        raise ValueError("expected a pair [repeats, size]")
    return [_whole(number) for number in item]


def _whole(value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError("expected a whole number above zero, or a schedule of them")
    if value > sys.float_info.max:
        raise ValueError(f"expected less than the limit of {sys.float_info.max:.2g}")
    return value
