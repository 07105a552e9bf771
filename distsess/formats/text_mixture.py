"""Several corpora as one data set, each with its share of an epoch and its weight."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distsess.cache import name_of
from distsess.control.order import permuted
from distsess.formats.text_cache import Sequences


class Sample(NamedTuple):
    tokens: np.ndarray
    weight: float


@dataclass(frozen=True)
class Corpus:
    sequences: Sequences
    fraction: float = 1.0
    weight: float = 1.0

    @property
    def size(self) -> int:
        return round(self.fraction * len(self.sequences))


class Mixture:
    """Each epoch draws a fresh `fraction` of each corpus, and repeats none before it has drawn all.

    A draw is a function of the seed, the epoch and the position, so it needs no memory or state.
    """

    def __init__(self, corpora: Sequence[Corpus], seed: int = 0) -> None:
        self._corpora = corpora
        self._starts = np.cumsum([0, *(corpus.size for corpus in corpora)])
        self._seed = seed
        self._epoch = 0

    @property
    def counts(self) -> Counter[str]:
        """What was noted as the corpora were tokenised, whatever their fractions."""
        return sum((corpus.sequences.counts for corpus in self._corpora), Counter())

    @property
    def checksum(self) -> str:
        """Of all the tokens, whatever the fractions."""
        shards = (shard for corpus in self._corpora for shard in corpus.sequences.shards)
        return name_of([shard.summary.checksum for shard in shards])[:16]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        return [Sample(corpus.sequences[at], corpus.weight) for corpus, at in self._drawn(indices)]

    def lengths(self, indices: Sequence[int]) -> list[int]:
        """Of these samples, whose tokens are not read."""
        return [corpus.sequences.length(at) for corpus, at in self._drawn(indices)]

    def _drawn(self, indices: Sequence[int]) -> list[tuple[Corpus, int]]:
        positions = np.array(indices, np.int64)
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        positions -= self._starts[owners]
        for owner in set(owners.tolist()):
            corpus, owned = self._corpora[owner], owners == owner
            if corpus.fraction != 1:
                size, key = len(corpus.sequences), (self._seed, self._epoch, owner)
                positions[owned] = permuted(positions[owned] % size, size, key)
        return [
            (self._corpora[owner], position)
            for owner, position in zip(owners.tolist(), positions.tolist(), strict=True)
        ]
