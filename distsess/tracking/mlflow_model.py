"""Makes an MLflow model of a folder that `export` has filled.

It is a step of its own so that, at the end of a run, the process that has imported MLflow takes it.
"""

import json
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import yaml
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema

from distsess.errors import InputError
from distsess.tracking.names import MODEL_DRAFT


def complete_model(folder: Path) -> None:
    """Replaces the draft with MLflow's own files."""
    draft, python = json.loads((folder / MODEL_DRAFT).read_text()), platform.python_version()
    try:
        schemas = [Schema.from_json(json.dumps(draft[side])) for side in ("inputs", "outputs")]
    except MlflowException as error:
        raise InputError(f"MLflow refuses the model's signature: {error.message}") from None
    model = Model(signature=ModelSignature(*schemas))
    environments = _write_environments(folder, python, draft["packages"])
    model.add_flavor("python_function", **draft["loading"], env=environments, python_version=python)
    model.save(folder / "MLmodel")
    (folder / MODEL_DRAFT).unlink()


def history_entry(folder: Path, run_id: str) -> dict[str, object]:
    """What makes the UI list a model with its run, and show its signature."""
    return Model.load(folder).get_tags_dict() | {"run_id": run_id, "artifact_path": folder.name}


def _write_environments(folder: Path, python: str, packages: list[str]) -> dict[str, str]:
    """MLflow has no public call for these alone, and `save_model` would copy the weights."""
    pins = [_pinned(name) for name in ["mlflow", *packages]]
    (folder / "requirements.txt").write_text("".join(f"{pin}\n" for pin in pins))
    virtualenv = {"build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": pins}],
    }
    (folder / "python_env.yaml").write_text(yaml.safe_dump({"python": python, **virtualenv}))
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda))
    return {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}


def _pinned(package: str) -> str:
    try:  # an index has no release with a local suffix such as +cpu
        return f"{package}=={version(package).partition('+')[0]}"
    except (PackageNotFoundError, ValueError):
        raise InputError(f"serving_packages: no installed package is named {package!r}") from None
