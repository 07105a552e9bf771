"""Writes a candidate to a folder, which appears whole or not at all."""

import json
from collections.abc import Callable
from pathlib import Path

import yaml

from distsess.candidate import StoredRun, with_stored_run
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.export.mlflow_model import draft_mlflow_model
from distsess.export.tensor_files import write_huggingface, write_peft, write_safetensors
from distsess.files import written_whole


def export_run(run: str, out: Path, format: str, task: Task | str | None = None) -> None:
    target = out.resolve()

    def write(stored: StoredRun) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(target) as partial:
            partial.mkdir()
            _WRITERS[format](stored, partial)
            for file in partial.glob("*.safetensors"):  # made owner-only, whatever the umask
                file.chmod(partial.stat().st_mode & 0o666)

    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{out} exists and is not an empty folder; name a new one")
        if target == Path.cwd():
            raise InputError(f"{out} is the current folder; name a new one")
        with_stored_run(run, task, write)
    except OSError as error:
        raise InputError(f"{error.filename or out}: {error.strerror or error}") from None


def _write_weights(stored: StoredRun, folder: Path) -> None:
    write_safetensors(stored, folder)
    (folder / "assets.json").write_text(json.dumps(stored.task.assets))
    (folder / "config.yaml").write_text(yaml.safe_dump(stored.config.recorded(), sort_keys=False))


def _write_mlflow(stored: StoredRun, folder: Path) -> None:
    from distsess.tracking.mlflow_model import complete_model  # seconds that no other format needs

    draft_mlflow_model(stored, folder)
    complete_model(folder)


_WRITERS: dict[str, Callable[[StoredRun, Path], None]] = {
    "safetensors": _write_weights,
    "mlflow": _write_mlflow,
    "huggingface": write_huggingface,
    "peft": write_peft,
}
