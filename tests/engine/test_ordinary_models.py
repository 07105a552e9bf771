"""Things that everyday PyTorch code does."""

import pytest
import torch
from torch.utils.data import TensorDataset, random_split

import distsess as ds
from distsess.engine.datasets import open_datasets
from distsess.store.record import read_run
from tests.support.toy import essence, train, train_on


class Rows(ds.Task):
    def model(self):
        return torch.nn.Linear(2, 1)

    def rows(self):
        return TensorDataset(torch.randn(44, 2))

    def dataset(self, split):
        parts = dict(zip(("train", "validation"), random_split(self.rows(), [35, 9]), strict=True))
        return parts.get(split)

    def measure(self, model, batch):
        return {"loss": ds.Sum((model(batch[0]) - 1).square().sum(), len(batch[0]))}


class Noisy(TensorDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return (self.tensors[0][index] + torch.rand(()) + self.epoch,)


class Augmented(Rows):
    def rows(self):
        return Noisy(torch.randn(44, 2))


class Drifting(Augmented):
    def dataset(self, split):
        return self.rows() if split == "train" else None


def test_a_random_split_does_not_overlap():
    splits = open_datasets(Rows(), ["train", "validation"])
    assert sorted(splits["train"].indices + splits["validation"].indices) == list(range(44))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "split"), [(Augmented(), "validation"), (Drifting(), "train")])
def test_subsets_and_epoch_aware_data_resume_exactly(tmp_path, task, split):
    def crash(event):
        if isinstance(event, ds.Committed) and event.spent.updates >= 16:
            raise KeyError

    changes = {"validation": {"split": split, "patience": None}, "stop": {"max_epochs": 3}}
    with pytest.raises(KeyError):
        train(tmp_path / "a", task, [crash], **changes)
    resumed = train(tmp_path / "a", task, **changes)
    assert essence(resumed) == essence(train(tmp_path / "b", task, **changes))


class Cached(torch.nn.Module):
    """BatchNorm, and a table that grows by a different amount on each rank."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
        self.register_buffer("table", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.table = torch.zeros(len(self.table) + 1 + torch.distributed.get_rank())
        return self.layers(x)


class WithBuffers(Rows):
    def model(self):
        return Cached()


@pytest.mark.slow
@pytest.mark.parametrize("reproducible", [False, True])
def test_batch_norm_on_a_short_batch_and_a_growing_cache(tmp_path, reproducible):
    changes = {"batch": {"size": 8}, "stop": {"max_epochs": 1}, "reproducible": reproducible}
    assert train_on(2, tmp_path, WithBuffers(), **changes).spent.samples == 35


class Normalised(Rows):
    def model(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))


@pytest.mark.slow
def test_every_rank_reads_with_the_statistics_that_are_stored(tmp_path):
    changes = {"batch": {"size": 8}, "validation": {"readings": 1}, "stop": {"max_updates": 4}}
    result = train_on(2, tmp_path, task := Normalised(), **changes)
    task.seed = read_run(str(tmp_path)).config["seed"]
    (x,) = open_datasets(task, ["validation"])["validation"][:]
    loss = (ds.load(tmp_path, task)(x) - 1).square().mean().item()
    assert result.candidate.value == pytest.approx(loss, rel=1e-5)


def test_lazy_layers_are_explained(tmp_path):
    class Lazy(Rows):
        def model(self):
            return torch.nn.LazyLinear(1)

    with pytest.raises(ds.InputError, match="lazy layers"):
        train(tmp_path, Lazy())


def test_l1_leaves_frozen_weights_alone(tmp_path):
    class Frozen(Rows):
        def model(self):
            model = super().model()
            torch.nn.init.ones_(model.bias).requires_grad_(False)
            return model

        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), lr=0.1)

    train(tmp_path, Frozen(), optimizer={"l1": 0.1}, stop={"max_epochs": 1})
    assert ds.load(tmp_path, Frozen()).bias.item() == 1
