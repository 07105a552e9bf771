"""A stored model's entries one at a time, so that nothing holds a second copy of them all."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distsess.control.weights import Array, Weights
from distsess.engine.weights import load_model, unpacked
from distsess.store.reader import outline_of


def entry_of(weights: Weights, name: str) -> Any:
    """One value of the model's `state_dict`."""
    return unpacked(Weights({"model": weights.structure["model"][name]}, weights.arrays), "model")


class Entries(Mapping[str, Any]):
    """The model's `state_dict`, whose values are read as they are looked up."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Any:
        return entry_of(self._weights, name)

    def __iter__(self) -> Iterator[str]:
        yield from self._weights.structure["model"]

    def __len__(self) -> int:
        return len(self._weights.structure["model"])


def dense_entries(weights: Weights) -> dict[str, Array]:
    """The outlines of those that are plain tensors, by their names in the `state_dict`."""
    outline, entries = outline_of(weights.arrays), weights.structure["model"].items()
    return {n: outline[e["$array"]] for n, e in entries if isinstance(e, dict) and "$array" in e}


def outlined(weights: Weights) -> Weights:
    """Enough to compare shapes and types. Only entries that are no plain tensors are read."""
    entries: Mapping[str, Any] = weights.structure["model"]
    hollow = {entries[name]["$array"]: array for name, array in dense_entries(weights).items()}
    rest = {path: weights.arrays[path] for path in weights.arrays if path not in hollow}
    return Weights(weights.structure, hollow | rest)


def stream_into(model: torch.nn.Module, weights: Weights) -> None:
    """As `load_model`, whose hooks and checks see each weight once it is in its place."""
    state, placed = model.state_dict(keep_vars=True), set[str]()
    for name, array in dense_entries(weights).items():
        own = state.get(name)
        if type(own) is not torch.nn.Parameter or own.layout != torch.strided:
            continue
        if (own.shape, own.dtype) == (array.data.shape, getattr(torch, array.dtype)):
            own.detach().copy_(entry_of(weights, name))
            placed.add(name)
    rest = {name: entry for name, entry in weights.structure["model"].items() if name not in placed}
    load_model(model, Weights({"model": rest}, weights.arrays), without=placed)
