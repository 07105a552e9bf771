"""A candidate's tensors as safetensors files, with only one file's worth in memory at a time."""

import inspect
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from distsess.candidate import StoredRun
from distsess.engine.entries import Entries, dense_entries, entry_of, outlined
from distsess.engine.outline import NoOutlineError, outline_model
from distsess.engine.weights import misfits
from distsess.errors import InputError
from distsess.tasks.protocols import ExportsAdapter, ExportsHuggingFace

FILE_BYTES = 2 * 10**9
"""A larger model is cut into several files, which an index names."""


def write_safetensors(stored: StoredRun, folder: Path) -> None:
    """Tied weights are written under each name, so that a plain `load_state_dict` takes them."""
    with suppress(NoOutlineError):
        model = outline_model(stored.task, stored.config, stored.task.seed)
        if misfits(model, outlined(stored.weights)):
            stored.load("cpu")  # refuses them, unless a module adapts what looks like a misfit
    sizes = _sizes(stored)
    if others := [name for name in stored.weights.structure["model"] if name not in sizes]:
        raise InputError(f"safetensors holds only dense tensors, and {others[0]} is not one")
    files = []
    for number, names in enumerate(_parts(([name], size) for name, size in sizes.items())):
        files.append(folder / f"{number}.safetensors")
        # torch.compile's wrapper is no part of the model.
        tensors = {name.replace("_orig_mod.", ""): entry_of(stored.weights, name) for name in names}
        save_file(tensors, files[-1], metadata={"format": "pt"})
        del tensors
    _name_and_index(files, folder)


def write_huggingface(stored: StoredRun, folder: Path) -> None:
    task = stored.task
    if not isinstance(task, ExportsHuggingFace):
        raise InputError(
            "--format huggingface: needs a run of the causal_lm task, "
            "or of one with an export_huggingface method"
        )
    takes_parts = "weights" in inspect.signature(task.export_huggingface).parameters
    is_large = sum(_sizes(stored).values()) > FILE_BYTES
    if not (takes_parts and is_large and _written_in_parts(stored, task, folder)):
        task.export_huggingface(stored.load("cpu").model, folder)


def write_peft(stored: StoredRun, folder: Path) -> None:
    task = stored.task
    if not isinstance(task, ExportsAdapter):
        raise InputError(
            "--format peft: needs a run of the causal_lm task, or of one with an export_peft method"
        )
    try:
        stored.check_fit(model := outline_model(task, stored.config, task.seed).eval())
    except NoOutlineError:
        model = stored.load("cpu").model
    task.export_peft(model, folder, Entries(stored.weights))


def _written_in_parts(stored: StoredRun, task: Any, folder: Path) -> bool:
    """The task saves each part as if it were a model, so transformers renames it as it sees fit."""
    try:
        model = outline_model(task, stored.config, task.seed).eval()
    except NoOutlineError:
        return False
    stored.check_fit(model)
    ties: dict[int, list[str]] = defaultdict(list)
    for name, value in (state := model.state_dict(keep_vars=True)).items():
        ties[id(value)].append(name)
    tied = {names[0]: names for names in ties.values()}
    # transformers may join several tensors of one layer, as merging does, so no layer is cut.
    layers: dict[str, list[str]] = defaultdict(list)
    for name in filter(tied.__contains__, state):
        layers[re.sub(r"(\.\d+)\..*|\.(?:base_layer|lora_).*", r"\1", name)].append(name)
    sizes = _sizes(stored)
    parts = _parts((names, sum(sizes.get(n, 0) for n in names)) for names in layers.values())
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        files = []
        for number, names in enumerate(parts):
            (place := Path(scratch, str(number))).mkdir()
            task.export_huggingface(model, place, weights=_read_tied(stored, names, tied))
            if not (written := sorted(place.glob("model*.safetensors"))):  # an adapter, say
                return False
            files += written
        for other in set(place.iterdir()) - set(files):
            other.rename(folder / other.name)
        _name_and_index(files, folder)
    return True


def _sizes(stored: StoredRun) -> dict[str, int]:
    return {name: array.data.nbytes for name, array in dense_entries(stored.weights).items()}


def _read_tied(
    stored: StoredRun, names: list[str], tied: Mapping[str, list[str]]
) -> dict[str, torch.Tensor]:
    read = {name: entry_of(stored.weights, name) for name in names}
    return {alias: tensor for name, tensor in read.items() for alias in tied[name]}


def _parts(groups: Iterable[tuple[list[str], int]]) -> list[list[str]]:
    """Joins groups of names, each given with its bytes, as far as a file has room for them."""
    parts: list[list[str]] = [[]]
    filled = 0
    for names, size in groups:
        if filled and filled + size > FILE_BYTES:
            parts, filled = [*parts, []], 0
        parts[-1] += names
        filled += size
    return parts


def _name_and_index(files: list[Path], folder: Path) -> None:
    """As the Hugging Face hub has them."""
    if len(files) == 1:
        files[0].rename(folder / "model.safetensors")
        return
    places, total = dict[str, str](), 0
    for number, file in enumerate(files, 1):
        path = file.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
        with safe_open(path, "pt") as tensors:
            places |= dict.fromkeys(tensors.keys(), path.name)
        with path.open("rb") as stream:  # the data follows a header, which follows its own length
            total += path.stat().st_size - 8 - int.from_bytes(stream.read(8), "little")
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
