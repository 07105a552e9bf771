"""A user's own file, which tests copy into a project folder. It trains slowly while told to."""

import json
import socket
import time
from pathlib import Path

import numpy as np
import torch

import distsess as ds


class Paced(ds.Task):
    def __init__(self, data, slow_while):
        self.data, self.slow_while = data, slow_while

    def files(self):
        return [self.data]

    def model(self):
        layers = [torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)]
        return torch.nn.Sequential(*layers)

    def dataset(self, split):
        if split != "train":
            return None
        rows = torch.from_numpy(np.loadtxt(self.data, dtype=np.float32))
        return torch.utils.data.TensorDataset(rows[:, :4], rows[:, 4:])

    def measure(self, model, batch):
        if Path(self.slow_while).exists():
            time.sleep(0.5)
        x, y = batch
        return {"loss": ds.Sum(((model(x) - y) ** 2).sum(), len(y))}


class Probe:
    """Writes a line for each event."""

    def __init__(self, path):
        self.path = path

    def __call__(self, event):
        if isinstance(event, ds.Started):
            self.started = event
        line = {
            "kind": type(event).__name__,
            "time": time.time(),
            "updates": event.spent.updates,
            "workers": self.started.workers,
            "rank_0": socket.gethostname(),
        }
        with Path(self.path).open("a") as file:
            print(json.dumps(line), file=file)
