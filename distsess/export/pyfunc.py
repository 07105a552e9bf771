"""Loads a model that serves columns. Exported models name this module, so it cannot move."""

from collections import defaultdict
from pathlib import Path
from typing import Any, cast

from distsess.candidate import LoadedRun, open_snapshot
from distsess.engine.datasets import checked_dataset
from distsess.errors import InputError
from distsess.store.snapshot import read_snapshot
from distsess.tasks.protocols import Columns, ServesColumns


class FrameModel:
    """From a table of raw values to a table of the task's outputs, row for row."""

    def __init__(self, loaded: LoadedRun) -> None:
        self._loaded = loaded
        self._task = cast(ServesColumns, loaded.task)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        import pandas

        columns = {name: model_input[name].tolist() for name in model_input}
        outputs = self.outputs(columns) if len(model_input) else {}
        return pandas.DataFrame(outputs, index=model_input.index)

    def outputs(self, columns: Columns) -> Columns:
        loaded, outputs = self._loaded, defaultdict[str, list[Any]](list)
        dataset = checked_dataset(self._task.serving_dataset(columns), "serving_dataset()")
        if len(dataset) != (rows := len(next(iter(columns.values()), []))):
            raise InputError(f"serving_dataset() made {len(dataset)} samples of {rows} rows")
        for found in loaded.outputs(dataset, autocast=False):
            for name, values in found.items():
                outputs[name] += _plain(values)
        return outputs


def _plain(value: Any) -> Any:
    """As Python's own numbers, lists and mappings, which a server can send as JSON."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _load_pyfunc(path: str) -> FrameModel:
    # Naming the task imports it, or its factory: MLflow's loading runs a model's code by design.
    snapshot = read_snapshot(Path(path), parts=("model",))
    return FrameModel(open_snapshot(snapshot, snapshot.config["task"]["name"]).load())
