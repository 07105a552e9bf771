"""Several corpora as one data set, each with its share of an epoch and its weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distsess.control.order import permuted
from distsess.data.text_cache import Sequences


class Sample(NamedTuple):
    tokens: np.ndarray
    weight: float


@dataclass(frozen=True)
class Part:
    sequences: Sequences
    fraction: float = 1.0
    weight: float = 1.0

    @property
    def size(self) -> int:
        return round(self.fraction * len(self.sequences))


class Mixture:
    """Each epoch draws a fresh `fraction` of each part, and repeats none before it has drawn all.

    A draw is a function of the seed, the epoch and the position, so it needs no memory or state.
    """

    def __init__(self, parts: Sequence[Part], seed: int = 0) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(part.size for part in parts)])
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        positions = np.array(indices, np.int64)
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        positions -= self._starts[owners]
        for owner in set(owners.tolist()):
            part, owned = self._parts[owner], owners == owner
            if part.fraction != 1:
                size, key = len(part.sequences), (self._seed, self._epoch, owner)
                positions[owned] = permuted(positions[owned] % size, size, key)
        return [
            Sample(self._parts[owner].sequences[position], self._parts[owner].weight)
            for owner, position in zip(owners.tolist(), positions.tolist(), strict=True)
        ]
