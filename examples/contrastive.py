"""Learns to match two noisy views of a point. Every other sample of the batch is a negative.

Run it with `python examples/contrastive.py`. `ds.gather` brings in the other workers' rows.
"""

import torch
from torch.nn import functional

import distsess as ds


class Contrastive(ds.Task):
    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))

    def dataset(self, split):
        points = torch.randn(600, 16)
        chosen = {"train": slice(500), "validation": slice(500, 600)}.get(split)
        return chosen and torch.utils.data.TensorDataset(points[chosen], torch.arange(600)[chosen])

    def measure(self, model, batch):
        points, index = batch
        one, other = (
            functional.normalize(model(points + torch.randn_like(points) / 4)) for _ in range(2)
        )
        scores = one @ ds.gather(other).T / 0.1
        own = (index[:, None] == ds.gather(index)).long().argmax(1)
        return {
            "loss": ds.metrics.cross_entropy(scores, own),
            "accuracy": ds.metrics.accuracy(scores, own),
        }


if __name__ == "__main__":
    config = ds.Config(
        run_dir="runs/contrastive",
        batch={"size": 50},
        optimizer={"lr": 0.01},
        stop={"max_epochs": 5},
    )
    ds.TrainingSession(config, Contrastive()).train()
