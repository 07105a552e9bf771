"""Loads a built-in task's model for MLflow. Exported models name this module, so it cannot move."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from distsess.candidate import LoadedRun, open_snapshot
from distsess.export.frames import frames_for
from distsess.store.snapshot import read_snapshot


class FrameModel:
    """From a table of raw values to a table of the task's outputs, row for row."""

    def __init__(self, loaded: LoadedRun) -> None:
        self._loaded = loaded
        self.frames = frames_for(loaded.task)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        import pandas

        columns = {name: model_input[name].tolist() for name in model_input}
        outputs = self.outputs(columns) if len(model_input) else {}
        return pandas.DataFrame(outputs, index=model_input.index)

    @torch.no_grad()
    def outputs(self, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        loaded, outputs = self._loaded, defaultdict[str, list[Any]](list)
        for batch in loaded.batches(self.frames.dataset(columns)):
            for name, values in loaded.task.predict(loaded.model, batch).items():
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
    # Naming the task lets it import its factory: MLflow's loading runs a model's code by design.
    snapshot = read_snapshot(Path(path), parts=("model",))
    return FrameModel(open_snapshot(snapshot, snapshot.config["task"]["name"]))
