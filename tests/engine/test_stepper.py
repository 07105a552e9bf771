import math

import pytest
import torch

import distsess as ds
from distsess.engine.optimizers import check_optimizer
from tests.support.toy import Toy, essence, train


class Line(ds.Task):
    """CNTK's worked example: w * x from w = 1, with x = (1, 2) and targets of zero."""

    def model(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        return model

    def dataset(self, split):
        return (
            torch.utils.data.TensorDataset(torch.tensor([[1.0], [2.0]]))
            if split == "train"
            else None
        )

    def measure(self, model, batch):
        return {"loss": ds.Sum(model(batch[0]).square().sum(), len(batch[0]))}


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({"lr": 0.01}, 0.9025),
        ({"lr": 0.01, "l1": 0.001, "l2": 0.1}, 0.90058151),
        ({"lr": 0.02, "momentum_time_constant": 10}, 0.94923367),
        ({"lr": 0.01, "l1": 200}, 0),
        ({"lr": 0.01, "clip_norm": 2}, 0.96),
        ({"lr": 0.1, "name": "adagrad", "clip_step": 0.5}, 0.9),
        ({"lr": 0.1, "name": "adagrad", "clip_step": 0.8}, 0.92 - 0.46 / math.hypot(5, 4.6)),
    ],
)
def test_two_steps(tmp_path, optimizer, expected, precision):
    changes = {"optimizer": {"name": "sgd", **optimizer}, "stop": {"max_epochs": 2}}
    train(tmp_path, Line(), precision=precision, **changes)
    assert ds.load(tmp_path, Line()).weight.item() == pytest.approx(expected, abs=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Adadelta", "adafactor", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rprop"],
)
def test_any_optimiser_resumes_exactly(tmp_path, name):
    def budget(epochs):
        return {
            "precision": "float64",
            "optimizer": {"name": name, "lr": 0.02},
            "validation": {"per_epoch": 0},
            "checkpoint": {"every": None},
            "stop": {"max_epochs": epochs},
        }

    train(tmp_path / "a", **budget(1))
    assert essence(train(tmp_path / "a", **budget(2))) == essence(
        train(tmp_path / "b", **budget(2))
    )


def test_a_tasks_own_optimiser_follows_the_schedule(tmp_path):
    class Own(Line):
        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), lr=0.02)

    schedule = {"warmup": "2 updates"}
    result = train(tmp_path, Own(), optimizer={"schedule": schedule}, stop={"max_epochs": 2})
    assert ds.load(tmp_path, Own()).weight.item() == pytest.approx(0.95 * 0.9)
    assert result.learning_rate == 0.02


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "adgrad"}, "did you mean 'adagrad'"),
        ({"name": "lbfgs"}, "closure"),
        ({"weight_deacy": 0.1}, "optimizer.weight_deacy: .*did you mean 'weight_decay'"),
        ({"clipnorm": 1}, "did you mean 'clip_norm'"),
        ({"betas": [2.0, 0.9]}, "refuses"),
        ({"name": "adagrad", "momentum_time_constant": 5}, "no such momentum"),
    ],
)
def test_a_wrong_optimiser_is_named(config, message):
    with pytest.raises(ds.InputError, match=message):
        check_optimizer(ds.OptimizerConfig(**config))


@pytest.mark.slow
def test_bf16_runs_under_autocast_and_keeps_float32_weights(tmp_path):
    class Watched(Toy):
        def measure(self, model, batch):
            assert model(batch[1]).dtype == torch.bfloat16
            return super().measure(model, batch)

    train(tmp_path, Watched(), precision="bf16", stop={"max_epochs": 1})
    assert ds.load(tmp_path, Toy())[0].weight.dtype == torch.float32
