"""Sequences of token ids, written once and then memory-mapped."""

import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distsess import files
from distsess.errors import InputError


class Sequences:
    """Random access to a cached corpus. Opening it reads nothing, whatever its size."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # As plain arrays, since each slice of a memmap costs a Python call.
        self._tokens = np.asarray(np.memmap(folder / "tokens", np.int32, "r"))
        self._bounds = np.asarray(np.memmap(folder / "bounds", np.int64, "r"))

    @property
    def counts(self) -> Counter[str]:
        """What was noted as they were made."""
        return Counter(json.loads((self._folder / "counts.json").read_text()))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self._tokens[self._bounds[index] : self._bounds[index + 1]]

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader process maps the files again rather than receive a copy of them."""
        return type(self), (self._folder,)


def cached_sequences(
    uri: str, cache_key: Any, sequences: Callable[[Counter[str]], Iterable[Sequence[int]]]
) -> Sequences:
    """The `sequences` of a file, which are iterated only if this machine has not cached them.

    `cache_key` is JSON-like, and holds everything beside the file's content that they depend on.
    """

    def write(folder: Path) -> None:
        counts: Counter[str] = Counter()
        with (folder / "tokens").open("wb") as tokens, (folder / "bounds").open("wb") as bounds:
            end = 0
            bounds.write(array("q", [end]))
            for sequence in sequences(counts):
                end += len(sequence)
                tokens.write(array("i", sequence))
                bounds.write(array("q", [end]))
        if not end:
            raise InputError(f"{uri}: the file holds no text to predict")
        (folder / "counts.json").write_text(json.dumps(counts))

    return Sequences(files.cached("sequences-3", [files.digest(uri), cache_key], write))
