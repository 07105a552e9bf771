"""Writes a candidate to a folder, which appears whole or not at all."""

import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file

from distsess.candidate import LoadedRun, open_candidate
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.export.mlflow_model import draft_mlflow_model
from distsess.files import written_whole
from distsess.tasks.protocols import ExportsHuggingFace


def export_run(run: str, out: Path, format: str, task: Task | str | None = None) -> None:
    target = out.resolve()
    with ExitStack() as stack:
        try:
            if target.exists() and (not target.is_dir() or any(target.iterdir())):
                raise InputError(f"{out} exists and is not an empty folder; name a new one")
            if target == Path.cwd():
                raise InputError(f"{out} is the current folder; name a new one")
            loaded = open_candidate(run, task, device="cpu")
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(written_whole(target))
        except OSError as error:
            raise InputError(f"{error.filename or out}: {error.strerror or error}") from None
        partial.mkdir()
        _WRITERS[format](loaded, partial)


def _write_safetensors(loaded: LoadedRun, folder: Path) -> None:
    tensors, stored = {}, set()
    for name, value in loaded.model.state_dict().items():
        if not isinstance(value, torch.Tensor) or value.is_sparse:
            raise InputError(f"safetensors holds only dense tensors, and {name} is not one")
        # Tied weights are written under each name, so that a plain `load_state_dict` takes them.
        memory = value.untyped_storage().data_ptr()
        name = name.replace("_orig_mod.", "")  # torch.compile's wrapper is no part of the model
        tensors[name] = (value.clone() if memory in stored else value).contiguous()
        stored.add(memory)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "assets.json").write_text(json.dumps(loaded.task.assets))
    (folder / "config.yaml").write_text(yaml.safe_dump(loaded.config.recorded(), sort_keys=False))
    shutil.copymode(folder / "config.yaml", folder / "model.safetensors")  # it is made owner-only


def _write_mlflow(loaded: LoadedRun, folder: Path) -> None:
    from distsess.tracking.mlflow_model import complete_model  # seconds that no other format needs

    draft_mlflow_model(loaded, folder)
    complete_model(folder)


def _write_huggingface(loaded: LoadedRun, folder: Path) -> None:
    if not isinstance(loaded.task, ExportsHuggingFace):
        raise InputError(
            "--format huggingface: needs a run of the causal_lm task, "
            "or of one with an export_huggingface method"
        )
    loaded.task.export_huggingface(loaded.model, folder)


_WRITERS: dict[str, Callable[[LoadedRun, Path], None]] = {
    "safetensors": _write_safetensors,
    "mlflow": _write_mlflow,
    "huggingface": _write_huggingface,
}
