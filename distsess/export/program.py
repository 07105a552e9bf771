"""A user's `Task.predict` as a `torch.export` program, which runs without the user's code."""

import copy
import io
import re
import sys
import threading
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import fields, is_dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import torch
from torch.utils._pytree import keystr, tree_map_with_path

from distsess.candidate import LoadedRun
from distsess.engine.datasets import open_datasets
from distsess.engine.task import Task
from distsess.errors import InputError

Tensors = dict[str, torch.Tensor]
_PROBES = {3: 4, 2: 1}  # batches of each size; a dimension that differs among them stays free


class _Predictor(torch.nn.Module):
    """Puts named tensors in their places in a batch like `pattern`, and None in all others."""

    def __init__(self, task: Task, model: torch.nn.Module, pattern: Any) -> None:
        super().__init__()
        self.model = model
        self._predict = task.predict
        self._pattern = _with_leaves(pattern, lambda name, leaf: None)

    def forward(self, inputs: Tensors) -> Tensors:
        batch = _with_leaves(self._pattern, lambda name, _: inputs.get(name))
        return _named(self._predict(self.model, batch))


@torch.no_grad()
def write_program(loaded: LoadedRun, path: Path) -> tuple[list[Tensors], list[Tensors]]:
    """Returns the inputs and outputs that the program was checked on."""
    batches = _probes(loaded)
    try:
        outputs = [_named(loaded.task.predict(loaded.model, batch)) for batch in batches]
        predictor = _Predictor(loaded.task, loaded.model, batches[0]).eval()
        inputs = _needed(predictor, [_tensors(batch) for batch in batches], outputs)
        program = _traced(predictor, inputs)
        _check(program.module(), inputs, outputs)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
        raise InputError(
            f"{type(loaded.task).__name__}.predict cannot be traced from a batch's tensors "
            f"({cause}); `distsess export --format safetensors` needs no tracing"
        ) from error
    program.example_inputs = None  # they are the user's data, and would be pickled
    torch.export.save(program, path)
    return inputs, outputs


def common_shapes(examples: list[Tensors]) -> dict[str, list[int]]:
    """With -1 where the examples differ."""
    return {
        name: [
            sizes[0] if len(set(sizes)) == 1 else -1
            for sizes in zip(*(example[name].shape for example in examples), strict=True)
        ]
        for name in examples[0]
    }


def _probes(loaded: LoadedRun) -> list[Any]:
    splits = (open_datasets(loaded.task, [split]) for split in ("validation", "train"))
    dataset = next((dataset for found in splits for dataset in found.values()), None)
    if dataset is None:
        raise InputError("the task has no validation or training data to trace its model on")
    batches: list[Any] = []
    for size, count in _PROBES.items():
        sizes = {"test": {"batch_size": size, "epoch_size": None}, "batch": {"micro_size": None}}
        resized = replace(loaded, config=loaded.config.updated(sizes))
        batches += islice(resized.batches(dataset), count)
    return batches


def _needed(predictor: _Predictor, inputs: list[Tensors], outputs: list[Tensors]) -> list[Tensors]:
    """Leaves out whatever the outputs do not depend on, such as the targets."""
    for name in list(inputs[0]):
        fewer = [{key: each[key] for key in each if key != name} for each in inputs]
        with suppress(Exception):
            # A mask that hides nothing here could be left out; its opposite shows its use.
            for fill in (0, 1):
                filled = [each | {name: torch.full_like(each[name], fill)} for each in inputs]
                _check(predictor, filled, outputs)
            _check(predictor, fewer, outputs)
            inputs = fewer
    return inputs


def _traced(predictor: _Predictor, inputs: list[Tensors]) -> torch.export.ExportedProgram:
    free = {
        name: {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if size == -1}
        for name, shape in common_shapes(inputs).items()
    }
    # Tracing takes a size of 0 or 1 to be fixed.
    largest = max(inputs, key=lambda tensors: sum(each.numel() for each in tensors.values()))
    with redirect_stderr(_WithoutThisThread(sys.stderr)):  # a failure prints the whole graph, twice
        return torch.export.export(predictor, (largest,), dynamic_shapes=(free,))


class _WithoutThisThread(io.StringIO):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)


def _check(module: torch.nn.Module, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for given, expected in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(module(given), expected, equal_nan=True)


def _tensors(batch: Any) -> Tensors:
    leaves: dict[str, Any] = {}
    _with_leaves(batch, leaves.__setitem__)
    named = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    return {name: named[name] for name in sorted(named)}  # the order that the loader keeps


def _with_leaves(batch: Any, change: Callable[[str, Any], Any], within: str = "") -> Any:
    """A copy with `change(name, leaf)` for each leaf, also where torch's own walk does not look."""

    def visit(path: Any, leaf: Any) -> Any:
        place = within + keystr(path)
        if isinstance(leaf, UserDict):  # as transformers' BatchEncoding is
            leaf = copy.copy(leaf)
            leaf.data = _with_leaves(leaf.data, change, place)
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for name in (field.name for field in fields(leaf)):  # it may be frozen
                value = _with_leaves(getattr(leaf, name, None), change, f"{place}.{name}")
                object.__setattr__(leaf, name, value)
        else:
            return change(_name(place), leaf)
        return leaf

    return tree_map_with_path(visit, batch)


def _name(place: str) -> str:
    """`batch["ids"]` is `ids`, `batch[0]` is `input_0` and a bare tensor is `input`."""
    name = "_".join(re.findall(r"\w+", place))
    return name if name.isidentifier() else f"input_{name}".rstrip("_")


def _named(outputs: Any) -> Tensors:
    named = dict(outputs) if isinstance(outputs, Mapping) else {"output": outputs}
    for name, value in named.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name!r} is a {type(value).__name__}, not a tensor")
    return named
