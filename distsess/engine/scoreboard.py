"""Gives every rank the sums of every micro-batch, as part of the update that made them.

So the metrics of an update that any survivor has taken are known, whoever dies after it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distsess.control.sums import Sum, Sums, added
from distsess.engine.group import Group
from distsess.engine.measurer import on_host
from distsess.feed.cut import DealtBatch

_MOST_NAMES = 256
_LOSS, _UNLISTED = slice(0, 2), 2
_FIRST = 3
"""From this column on, each name has three: whether it is there, its total and its count."""


class Score(NamedTuple):
    """Of one update."""

    mine: list[Sums]
    table: Tensor

    @property
    def loss(self) -> tuple[Tensor, ...]:
        """The whole batch's total and count."""
        return self.table[:, _LOSS].contiguous().sum(0).unbind()


class Scoreboard:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self.names: list[str] = []
        """Those that have columns. Every rank has the same."""

    def post(self, batch: DealtBatch, mine: list[Sums]) -> Score:
        """Its table has only this rank's rows, until the strategy has added it up."""
        # A row for each micro-batch: adding zeros is exact, so the deal cannot change a sum.
        names = self.names if self._group.size > 1 else []
        shape = batch.parts, _FIRST + 3 * len(names)
        table = torch.zeros(shape, dtype=torch.float64, device=self._device)
        for part, sums in zip(batch.mine, mine, strict=False):
            row = [sums["loss"].total, sums["loss"].count, not sums.keys() <= {*names}]
            for name in names:
                row += (1, sums[name].total, sums[name].count) if name in sums else (0, 0, 0)
            if table.is_cpu:
                table.numpy()[part] = list(map(float, row))
            else:  # assigning a number would wait for the device
                for cell, value in zip(table[part], row, strict=True):
                    cell.fill_(value)
        return Score(mine, table)

    def totals(self, scores: Sequence[Score]) -> list[Sums]:
        """Every rank calls it. Only for a name that has no column yet must they talk."""
        group = self._group
        tables = [score.table.tolist() for score in scores] if group.size > 1 else []
        if tables and not any(row[_UNLISTED] for table in tables for row in table):
            return [added(map(self._sums_in, table)) for table in tables]
        if not scores:
            return []
        ranks = group.gather([list(map(on_host, score.mine)) for score in scores])
        updates = zip(*ranks, strict=True)
        totals = group.broadcast([added(s for mine in each for s in mine) for each in updates])
        self.names = [*dict.fromkeys([*self.names, *(n for t in totals for n in t)])][:_MOST_NAMES]
        return totals

    def _sums_in(self, row: list[float]) -> Sums:
        columns = zip(self.names, *(row[_FIRST + at :: 3] for at in range(3)), strict=True)
        return {name: Sum(total, count) for name, is_there, total, count in columns if is_there}
