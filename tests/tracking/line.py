"""A tiny task, a callback that logs, and one that holds a run still until the test kills it."""

import os
import time

import torch

import distsess as ds

LOGGED_AT = [4, 26, 58, 100]


class Line(ds.Task):
    dropout = 0.2

    def model(self):
        return torch.nn.Sequential(torch.nn.Dropout(self.dropout), torch.nn.Linear(4, 1))

    def dataset(self, split):
        x = torch.randn(64, 4)
        return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))

    def measure(self, model, batch):
        x, y = batch
        return {"loss": ds.Sum(((model(x) - y) ** 2).sum(), len(y)), "hits@[1]": ds.Sum(1, 1)}


def report(event):
    step = event.spent.updates
    if not isinstance(event, ds.Trained) or step not in LOGGED_AT:
        return None
    return [
        ds.Log("my/number", step / 2),
        ds.Log("my/text", f"größe {step}"),
        ds.Log("my/table", [{"step": step, "word": "007"}]),
        ds.Log("my/image", torch.full((3, 2, 5), step)),
    ]


def hold(event):
    if isinstance(event, ds.Trained) and str(event.spent.updates) == os.environ.get("HOLD_AT"):
        time.sleep(600)
