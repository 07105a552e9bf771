"""Loads a traced model for MLflow. It is copied into the model, so it may import only torch."""

from typing import Any

import torch


class Program:
    def __init__(self, path: str) -> None:
        self._module = torch.export.load(path).module()

    def predict(self, model_input: dict[str, Any], params: Any = None) -> Any:
        inputs = {name: torch.tensor(model_input[name]) for name in sorted(model_input)}
        with torch.no_grad():
            outputs = {name: value.numpy() for name, value in self._module(inputs).items()}
        return outputs["output"] if outputs.keys() == {"output"} else outputs


def _load_pyfunc(path: str) -> Program:
    return Program(path)
