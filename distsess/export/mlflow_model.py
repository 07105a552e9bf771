"""The candidate in MLflow's storage format, with no pickle.

The format is four small text files. Writing them here spares the end of each run the seconds that
importing MLflow takes.
"""

import json
import platform
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from distsess.candidate import LoadedRun
from distsess.engine.weights import captured
from distsess.export import program_loader, pyfunc
from distsess.export.program import write_program
from distsess.export.signature import Spec, column_specs, tensor_specs
from distsess.redaction import redact_tree
from distsess.store.snapshot import Snapshot, write_snapshot
from distsess.tasks.registry import describe_built_in


@dataclass(frozen=True)
class _Flavor:
    loading: dict[str, str]
    packages: list[str]
    inputs: list[Spec]
    outputs: list[Spec]


def write_mlflow_model(loaded: LoadedRun, folder: Path) -> None:
    built_in = describe_built_in(loaded.task)
    flavor = _built_in(loaded, built_in, folder) if built_in else _traced(loaded, folder)
    python = platform.python_version()
    # An index has no release with a local suffix such as +cpu.
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in ["mlflow", *flavor.packages]]
    (folder / "requirements.txt").write_text("".join(f"{pin}\n" for pin in pins))
    environments = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    function = {**flavor.loading, "env": environments, "python_version": python}
    documents: dict[str, Any] = {
        "MLmodel": {
            "flavors": {"python_function": function},
            "mlflow_version": version("mlflow"),
            "signature": {
                "inputs": json.dumps(flavor.inputs),
                "outputs": json.dumps(flavor.outputs),
            },
        },
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": pins}],
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(yaml.safe_dump(document))


def _built_in(loaded: LoadedRun, task: dict[str, Any], folder: Path) -> _Flavor:
    """The task itself, rebuilt from a snapshot that holds no optimiser state."""
    config = loaded.config.recorded() | {"task": redact_tree(task)}
    weights = captured("model", loaded.model.state_dict())
    snapshot = Snapshot(weights, loaded.progress, config, loaded.task.assets)
    write_snapshot(folder / "model.h5", snapshot)
    model = pyfunc.FrameModel(loaded)
    return _Flavor(
        {"loader_module": pyfunc.__name__, "data": "model.h5"},
        # Not distsess itself: an installer would fetch whatever has that name on a public index.
        ["torch", *(["transformers"] if task["name"] == "causal_lm" else [])],
        model.frames.inputs(),
        column_specs(model.outputs(model.frames.example())),
    )


def _traced(loaded: LoadedRun, folder: Path) -> _Flavor:
    inputs, outputs = write_program(loaded, folder / "model.pt2")
    (folder / "code").mkdir()
    shutil.copyfile(program_loader.__file__, folder / "code" / "distsess_program.py")
    return _Flavor(
        {"loader_module": "distsess_program", "data": "model.pt2", "code": "code"},
        ["torch"],
        tensor_specs(inputs),
        tensor_specs(outputs, named=outputs[0].keys() != {"output"}),
    )
