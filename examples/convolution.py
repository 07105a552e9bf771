"""Your own model and Dataset: a small convolutional network tells rows from columns."""

import torch
from torch import nn

import distsess as ds


class Stripes(torch.utils.data.Dataset):
    def __init__(self, size, seed):
        noise = torch.randn(size, 1, 12, 12, generator=torch.Generator().manual_seed(seed))
        self.images = noise + (torch.arange(12) % 3 == 0)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index].rot90(index % 2, (1, 2)), index % 2


class Classifier(ds.Task):
    def model(self):
        features = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        return nn.Sequential(*features, nn.Linear(16 * 5 * 5, 2))

    def dataset(self, split):
        return Stripes(*{"train": (1024, 0), "validation": (256, 1), "test": (256, 2)}[split])

    def measure(self, model, batch):
        images, labels = batch
        logits = model(images)
        loss = ds.metrics.cross_entropy(logits, labels)
        return {"loss": loss, "accuracy": ds.metrics.accuracy(logits, labels)}


if __name__ == "__main__":
    config = ds.Config(run_dir="runs/stripes", stop={"max_epochs": 3})
    print(ds.TrainingSession(config, task=Classifier()).train().test)
