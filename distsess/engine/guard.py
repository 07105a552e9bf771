"""Halts a leg at an update that is not finite, or is a spike, before it changes anything."""

import math

import torch
from torch import Tensor

from distsess.control import spikes
from distsess.control.result import SkipCause
from distsess.engine.buffers import KeptBuffers


def runs_ahead(device: torch.device) -> bool:
    """Whether reading a value would make the host wait for the device."""
    return device.type != "cpu"


class Guard:
    """One leg's guard. Every rank has the same loss and gradient, so all halt together.

    Where the host runs ahead, the leg goes on after a halt, and `halted` makes the rest a no-op.
    """

    def __init__(
        self,
        buffers: KeptBuffers,
        device: torch.device,
        peaks: spikes.Peaks | None,
        hooked: bool = False,
        is_cut: Tensor | None = None,
    ) -> None:
        """`is_cut` is the group's flag. Once it is set, a gradient may be anything."""
        self._is_cut = is_cut
        self.runs_ahead = runs_ahead(device) and not hooked  # a hook must not see a dead update
        self.halted = torch.zeros((), dtype=torch.bool, device=device)
        self._buffers = buffers
        self._peaks: Tensor | None = None
        if peaks:
            self._peaks = torch.tensor(peaks.levels, dtype=torch.float64, device=device)
        self._warm_up_left = spikes.WARM_UP - peaks.updates if peaks else 0
        self._rows: list[Tensor] = []
        self._halts: list[Tensor] = []

    def before_update(self) -> None:
        self._buffers.keep(unless=self.halted if self.runs_ahead and self._rows else None)

    def halts(self, loss: Tensor, count: Tensor, norm: Tensor, weight: float) -> Tensor:
        """Whether to leave out the step of a batch with this mean gradient and `batch_weight`."""
        row = torch.stack([(loss / count).abs(), norm]).where(count != 0, 0.0)
        if self._peaks is None:
            within = row < math.inf
        else:
            levels, limits = row * weight, spikes.FACTOR * self._peaks
            warm = len(self._rows) >= self._warm_up_left
            within = levels < (limits.where(limits > 0, math.inf) if warm else math.inf)
            self._peaks = levels.maximum(spikes.DECAY * self._peaks)
        self.halted = self.halted | ~within.all()
        if self._is_cut is not None:  # read when the device gets here, after this update's exchange
            self.halted = self.halted | self._is_cut.to(self.halted.device, non_blocking=True)
        self._rows.append(row)
        self._halts.append(self.halted)
        return self.halted

    def abandon(self, updates: int, has_begun_another: bool) -> list[list[float]]:
        """After a lost peer: as `finish`, for a leg that has run this many whole updates."""
        del self._rows[updates:], self._halts[updates:]
        if has_begun_another:
            self._buffers.put_back()
        return self.finish()[0] if updates else []

    def finish(self) -> tuple[list[list[float]], SkipCause | None]:
        """The |mean loss| and the norm of each update that was taken, and why the next was not."""
        rows, halts = torch.stack(self._rows).tolist(), torch.stack(self._halts).tolist()
        if not halts[-1]:
            return rows, None
        self._buffers.put_back()
        taken = halts.index(True)
        return rows[:taken], "spike" if all(map(math.isfinite, rows[taken])) else "non-finite"
