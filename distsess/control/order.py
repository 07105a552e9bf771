"""The data order and every seed, as functions of the run's seed. Both are part of the format."""

import hashlib

import numpy as np
from numpy.typing import NDArray

STREAM_HEAD = 32
"""So many of a stream's first samples can be had from anywhere, as the samples -1, -2 and so on."""
_ROUNDS = 8
_FEWEST_HALF_BITS = 3  # a Feistel network on fewer bits favours some permutations


def derived_seed(*key: int | str) -> int:
    """63 bits that depend on every part of `key`."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permuted(positions: NDArray[np.int64], size: int, key: tuple[int, ...]) -> NDArray[np.int64]:
    """What stands at `positions` in the permutation of `range(size)` that `key` picks.

    A Feistel network permutes the next power of four, and is applied again to whatever lands
    beyond `size`. Nothing is stored, so any position of any epoch costs the same.
    """
    half = max(_FEWEST_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    keys = [derived_seed("order", *key, index) for index in range(_ROUNDS)]
    values = np.array(positions, dtype=np.uint64)
    if size < 1 << 2 * _FEWEST_HALF_BITS:
        # Walking would take up to 64 passes here, and one table serves them all.
        table = _feistel(np.arange(1 << 2 * half, dtype=np.uint64), half, keys)
        return table[table < size][values].astype(np.int64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], half, keys)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], half: int, keys: list[int]) -> NDArray[np.uint64]:
    left, right = values >> half, values & ((1 << half) - 1)
    for key in keys:
        mixed = (right + key) * 0xBF58476D1CE4E5B9
        mixed = (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB
        left, right = right, left ^ (mixed >> (64 - half))
    return np.asarray((left << half) | right, dtype=np.uint64)


class Order:
    """Which samples stand at given positions of an epoch."""

    _AHEAD = 8192  # positions computed at once, which spreads NumPy's cost over many batches

    def __init__(self, size: int, seed: int | None) -> None:
        self._size, self._seed = size, seed
        self._epoch, self._start = 0, 0
        self._samples: list[int] = []

    def samples(self, epoch: int, start: int, count: int) -> list[int]:
        if self._seed is None:
            return list(range(start, start + count))
        offset = start - self._start
        if epoch != self._epoch or not 0 <= offset <= len(self._samples) - count:
            positions = np.arange(start, min(start + max(count, self._AHEAD), self._size))
            self._samples = permuted(positions, self._size, (self._seed, epoch)).tolist()
            self._epoch, self._start, offset = epoch, start, 0
        return self._samples[offset : offset + count]
