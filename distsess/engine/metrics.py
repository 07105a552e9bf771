"""Losses and metrics as sums with counts, so that they are exact over any number of workers."""

from collections.abc import Mapping

from distsess.control.sums import Sum


def summarize(sums: Mapping[str, Sum]) -> dict[str, float]:
    return {name: value.mean for name, value in sums.items()}
