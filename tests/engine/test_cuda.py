"""The GPU path. Without a GPU these skip."""

import random
import warnings

import pytest
import torch

import distsess as ds
from distsess.engine.replica import Replica
from tests.engine.test_aggregation import ONE_READING, SGD, Awkward, losses_of, plain_loop
from tests.engine.test_average import STRAIGHT, Normalised, states_of, weighed
from tests.support.toy import Toy, essence, killed_on, settings, train, train_on

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = {"cluster": {"device": "cuda"}}


@pytest.mark.parametrize("workers", [1, 2])
def test_agrees_with_a_plain_loop(tmp_path, workers):
    train_on(workers, tmp_path, task := Toy(dropout=0), optimizer=SGD, **ONE_READING, **GPU)
    assert losses_of(tmp_path) == pytest.approx(plain_loop(task)[0], rel=1e-5)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_resume_is_exact(tmp_path, precision):
    unbroken = train(tmp_path / "a", precision=precision, **GPU)
    killed_on(1, tmp_path / "b", lambda event: event.spent.updates > 7, precision=precision, **GPU)
    assert essence(train(tmp_path / "b", precision=precision, **GPU)) == essence(unbroken)


def test_reproducible_at_any_size(tmp_path):
    changes = {"reproducible": True, "stop": {"max_epochs": 2}, **GPU}
    one, three = (train_on(n, tmp_path / str(n), Awkward(), **changes) for n in (1, 3))
    assert essence(one) == essence(three)


def test_a_run_moves_between_devices(tmp_path):
    for epochs, device in enumerate(["cpu", "cuda", "cpu"], start=1):
        changes = {"cluster": {"device": device}, "stop": {"max_epochs": epochs}}
        result = train(tmp_path, validation={"patience": None}, **changes)
    assert result.spent.updates == 33


def test_a_batch_that_counts_nothing_changes_nothing(tmp_path):
    changes = {"batch": {"size": 1, "shuffle": False}, "optimizer": {"weight_decay": 0.5}, **GPU}
    five, six = (train(tmp_path / str(n), stop={"max_updates": n}, **changes) for n in (5, 6))
    assert five.weights_sha256 == six.weights_sha256


def language_model(folder, **changes):
    draw = random.Random(0)
    lines = (" ".join(draw.choices("abcdefg", k=draw.randint(1, 9))) for _ in range(80))
    (text := folder / "text.txt").write_text("\n".join(lines))
    model = {"embedding": 8, "hidden": 8, "layers": 2, "dropout": 0.3}
    task = {"name": "language_model", "train": str(text), "validation": str(text), "model": model}
    changes = {"optimizer": {"lr": 0.01}, "stop": {"max_epochs": 2}} | GPU | changes
    return lambda name, **more: settings(folder / name, task=task, **changes | more)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_language_model_resumes_exactly(tmp_path, precision):
    config = language_model(tmp_path, precision=precision, reproducible=True)
    ds.TrainingSession(config("a", stop={"max_epochs": 1})).train()
    resumed, unbroken = (ds.TrainingSession(config(name)).train() for name in "ab")
    assert essence(resumed) == essence(unbroken)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_an_update_never_waits_for_the_device(tmp_path, monkeypatch, optimizer):
    update, watched = Replica._update, []

    def strictly(self, *arguments):
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error" if watched else "default")
        try:
            watched.append(update(self, *arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return watched[-1]

    monkeypatch.setattr(Replica, "_update", strictly)
    options = {"name": optimizer, "lr": 0.01, "clip_norm": 1, "clip_step": 5}
    options |= {"l1": 1e-6, "l2": 1e-6}
    ds.TrainingSession(language_model(tmp_path, optimizer=options)("run")).train()
    assert len(watched) == 40


def test_compile_and_pinned_prefetch_keep_the_losses(tmp_path):
    changes = {"compile": True, "batch": {"loader_workers": 2}, "optimizer": SGD}
    train(tmp_path, task := Toy(dropout=0), **changes, **ONE_READING, **GPU)
    assert losses_of(tmp_path) == pytest.approx(plain_loop(task)[0], rel=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="sharding needs torch 2.13")
def test_a_sharded_lstm_trains_as_a_whole_one(tmp_path):
    """cuDNN moves an LSTM's weights into a buffer of its own, which a gather would not fill."""
    config = language_model(tmp_path, optimizer=SGD)
    ds.TrainingSession(config("whole")).train()
    ds.TrainingSession(config("sharded", cluster={"device": "cuda", "sharding": "full"})).train()
    assert losses_of(tmp_path / "sharded") == pytest.approx(losses_of(tmp_path / "whole"), rel=1e-3)


def test_the_average_agrees_with_a_plain_loop_across_a_skipped_update(tmp_path):
    train(tmp_path, task := Normalised(spoilt=200), **STRAIGHT, **GPU)
    expected, found = weighed(states_of(task)), ds.load(str(tmp_path), task=task).state_dict()
    torch.testing.assert_close({name: found[name].cpu() for name in expected}, expected)
