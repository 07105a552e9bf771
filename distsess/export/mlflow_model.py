"""The candidate as the draft of an MLflow model, with no pickle and no import of MLflow."""

import inspect
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

from distsess.candidate import LoadedRun, StoredRun, with_stored_run
from distsess.control.weights import Weights
from distsess.engine.outline import NoOutlineError
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.export import program_loader, pyfunc
from distsess.export.program import Tensors, common_shapes, write_program
from distsess.redaction import redact_tree
from distsess.store.reader import outline_of
from distsess.store.snapshot import Snapshot, write_snapshot
from distsess.tasks.protocols import Columns, ServesColumns
from distsess.tasks.registry import describe_built_in
from distsess.tracking.names import MODEL_DRAFT

Spec = dict[str, Any]
"""An entry of an MLflow signature."""
_SCALARS = {bool: "boolean", int: "long", float: "double", str: "string"}


@dataclass(frozen=True)
class _Draft:
    loading: dict[str, str]
    packages: list[str]
    inputs: list[Spec]
    outputs: list[Spec]


def draft_attachment(run_dir: str, task: Task, folder: Path) -> None:
    """What a finished run adds to its MLflow artifacts."""

    def draft(stored: StoredRun) -> None:
        draft_mlflow_model(stored, folder / "model", has_room=not stored.config.cluster.sharding)

    (folder / "model").mkdir()
    with_stored_run(run_dir, task, draft)


def draft_mlflow_model(stored: StoredRun, folder: Path, has_room: bool = True) -> None:
    """Writes all but MLflow's own files, which `complete_model` makes from the draft."""

    def whole(since: object) -> LoadedRun:
        if not has_room:
            raise InputError(
                f"{since}, and no worker of a sharded run holds the whole model. Run "
                "`distsess export --format mlflow` on a machine that has room for it."
            )
        return stored.load("cpu")

    if task := describe_built_in(stored.task) or _describe_own(stored):
        try:  # it runs only to show the kinds of its outputs
            loaded = (
                stored.with_stand_ins() if stored.config.cluster.sharding else stored.load("cpu")
            )
        except NoOutlineError as error:
            loaded = whole(error)
        _write_weights(stored, task, folder / "model.h5")
        draft = _rebuilt(loaded)
    else:
        draft = _traced(whole(f"{type(stored.task).__name__}.predict must be traced"), folder)
    (folder / MODEL_DRAFT).write_text(json.dumps(asdict(draft)))


def _describe_own(stored: StoredRun) -> dict[str, Any] | None:
    """How to build a user's task again, if it asks to serve columns. Inheriting is not asking."""
    task, kind, named = stored.task, type(stored.task), stored.config.task
    if not isinstance(task, ServesColumns):
        return None
    if task.serving_dataset.__module__.startswith("distsess."):
        return None
    importable = kind.__module__ != "__main__" and kind.__qualname__.isidentifier()
    if not importable or (named is None and inspect.signature(kind).parameters):
        raise InputError(
            f"{kind.__name__} serves columns, so its MLflow model must build it again. Define it "
            "in a module, and if it takes arguments, name it and them in the configuration."
        )
    return {**(named.arguments if named else {}), "name": f"{kind.__module__}:{kind.__name__}"}


def _write_weights(stored: StoredRun, task: dict[str, Any], path: Path) -> None:
    """A snapshot with no optimiser state, a tensor at a time."""
    config, arrays = stored.config.recorded() | {"task": redact_tree(task)}, stored.weights.arrays
    outline = Weights(stored.weights.structure, outline_of(arrays))
    snapshot = Snapshot(outline, stored.progress, config, stored.task.assets)
    write_snapshot(path, snapshot, contents=arrays)


def _rebuilt(loaded: LoadedRun) -> _Draft:
    """The task itself, rebuilt from that snapshot."""
    example = cast(ServesColumns, loaded.task).serving_example()
    # By default any: MLflow refuses whole numbers for a "double", and numbers for a "string".
    types = getattr(loaded.task, "serving_types", {})
    return _Draft(
        {"loader_module": pyfunc.__name__, "data": "model.h5"},
        # Not distsess itself: an installer would fetch whatever has that name on a public index.
        ["torch", *getattr(loaded.task, "serving_packages", [])],
        [{"name": name, "type": types.get(name, "any")} for name in example],
        _column_specs(pyfunc.FrameModel(loaded).outputs(example)),
    )


def _traced(loaded: LoadedRun, folder: Path) -> _Draft:
    inputs, outputs = write_program(loaded, folder / "model.pt2")
    (folder / "code").mkdir()
    shutil.copyfile(program_loader.__file__, folder / "code" / "distsess_program.py")
    return _Draft(
        {"loader_module": "distsess_program", "data": "model.pt2", "code": "code"},
        ["torch"],
        _tensor_specs(inputs),
        _tensor_specs(outputs, named=outputs[0].keys() != {"output"}),
    )


def _column_specs(columns: Columns) -> list[Spec]:
    return [{"name": name, **_type_of(values[0])} for name, values in columns.items()]


def _type_of(value: Any) -> Spec:
    if isinstance(value, list):
        return {"type": "array", "items": _type_of(value[0] if value else None)}
    if isinstance(value, dict):
        return {"type": "map", "values": _type_of(next(iter(value.values()), None))}
    return {"type": _SCALARS.get(type(value), "any")}


def _tensor_specs(examples: list[Tensors], named: bool = True) -> list[Spec]:
    specs = []
    for name, shape in common_shapes(examples).items():
        dtype = str(examples[0][name].dtype).removeprefix("torch.")
        spec = {"type": "tensor", "tensor-spec": {"dtype": dtype, "shape": shape}}
        specs.append({"name": name, **spec} if named else spec)
    return specs
