"""Two half-done runs as release 0.2 stored them. Never write them again, nor change their code.

`streamed` was killed, amended and killed again. `sharded` lost one of its two workers, and was then
interrupted. Each lies inside a window, after a roll-back and a skipped update. Beside it stand
what `status` said of it, and the result of the same run unbroken. Their data are exact in binary
and nothing draws on torch's generator, so another processor changes only the last digits.
"""

import io
import json
import logging
import random
import shutil
from collections import Counter, defaultdict, deque
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import distsess as ds
from distsess.candidate import open_candidate
from distsess.store.folder import Folder
from distsess.store.manifest import encode_manifest, list_commits
from distsess.store.record import read_run

STORED = Path(__file__).parent / "format-2"
ROLES = ("current", "candidate", "centre")
pytestmark = pytest.mark.slow
each_run = pytest.mark.parametrize("run", ["streamed", "sharded"])


def row(number):
    x = torch.tensor([number % 5 - 2, number % 7 - 3, number % 3 - 1], dtype=torch.float64) / 2
    return x, x[0] - x[1] * x[2] + (number * number % 11 - 5) / 4


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, numbers):
        self.numbers, self.at = numbers, 0

    def __iter__(self):
        while self.at < len(self.numbers):
            self.at += 1
            x, y = row(self.numbers[self.at - 1])
            yield x, y + (random.random() - 0.5) / 8

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Kept(ds.Task):
    def __init__(self, streams):
        self.streams = streams

    def prepare(self):
        self.assets.setdefault("offset", 0.25)

    def model(self):
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3, bias=False))
        model[2].weight = model[0].weight
        model[0].bias.requires_grad_(False)
        if self.streams:  # just large enough for a file that the snapshots share
            model.table = nn.Parameter(torch.arange(8192.0) % 4, requires_grad=False)
        return model

    def dataset(self, split):
        numbers = {"train": range(96), "validation": range(100, 112), "test": range(120, 125)}
        return Rows(numbers[split]) if self.streams else [*map(row, numbers[split])]

    def measure(self, model, batch):
        x, y = batch
        errors = model(x).sum(1) + self.assets["offset"] - y
        if model.training:
            errors = errors + random.random() / 8
            errors = errors / (x != row(13)[0]).any(1)  # one sample is never finite
        return {"loss": ds.Sum(errors.square().sum(), len(y))}


def odds_and_ends():
    """One of each kind that `structure` wraps."""
    return {
        "tuple": (1, None, "é"),
        "items": {3: True, "$array": 2**70},
        "half": torch.tensor([1.5], dtype=torch.bfloat16),
        "sparse": torch.eye(2).to_sparse(),
        "numpy": [np.arange(2, dtype=np.int16), np.float32(0.5)],
        "bytes": b"\0\xff",
        "dtype": torch.float16,
        "containers": [{7}, deque([1], 3), Counter(a=2), defaultdict(list, b=[1])],
    }


class Pull(ds.Hook):
    """Thaws the bias, and draws it towards its own past."""

    def __init__(self):
        self.past = torch.zeros((), dtype=torch.float64)

    def before_update(self, model, progress):
        if progress.updates == 3:
            model[0].bias.requires_grad_(True)

    def after_update(self, model, progress):
        self.past = (self.past + progress.updates % 3) / 2
        model[0].bias.data.add_(self.past.item() / 64)

    def state_dict(self):
        return {"past": self.past, "odds": odds_and_ends(), "file": io.BytesIO(b"x")}

    def load_state_dict(self, state):
        assert (repr(state["odds"]), state["file"].read()) == (repr(odds_and_ends()), b"x")
        self.past = state["past"]


class Verdicts:
    seen = 0

    def __call__(self, event):
        if not isinstance(event, ds.Validated):
            return None
        self.seen += 1
        logs = [ds.Log("seen", self.seen), ds.Log("readings", {"loss": event.readings})]
        return [*logs, ds.Stop("seen enough")] if self.seen == 9 else logs

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def session(run, **changes):
    is_sharded = run == "sharded"
    config = ds.Config(
        run_dir=run,
        precision="float64",
        reproducible=is_sharded,
        batch={"size": 8},
        optimizer={"lr": 0.4, "clip_norm": 2.0},
        validation={"every": "5 updates", "readings": 3, "patience": 0, "average": True},
        stop={"rule": "epoch-count"},
        checkpoint={"every": "1 updates", "keep": 1},
        cluster={"device": "cpu", "sharding": "full" if is_sharded else None},
        tracking={"enabled": False, "uri": "sqlite:///mlflow.db", "every": "7 updates"},
    )
    return ds.TrainingSession(config.updated(changes), Kept(not is_sharded), [Verdicts()], [Pull()])


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def assert_holds(found, expected, rel=0.0):
    """A later release may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, rel)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair, rel)
    else:
        assert found == (pytest.approx(expected, rel) if isinstance(expected, float) else expected)


def noted(run, name):
    return json.loads(Path(f"{run}.json").read_text())[name]


@each_run
def test_all_of_it_is_read(run):
    record = read_run(run, verify=ROLES)
    assert not record.problems and record.manifest.snapshots.keys() == {*ROLES}
    assert record.result.rollbacks and record.result.skipped and record.result.incidents
    assert_holds(record.result.to_dict(), noted(run, "status"))

    (stamp,) = list_commits(Folder(run))
    stored = json.loads(Path(run, stamp.manifest).read_text())["manifest"]
    assert stored.pop("format_version") == 2
    assert_holds(json.loads(encode_manifest(record.manifest))["manifest"], stored)

    chunks = "".join(Path(run, chunk["name"]).read_text() for chunk in stored["history"])
    for event, line in zip(record.history(), map(json.loads, chunks.splitlines()), strict=True):
        fields = vars(event) | {"event": type(event).__name__, "spent": vars(event.spent)}
        assert_holds(fields | {"at": line["at"]}, line)


@each_run
def test_the_candidate_scores_what_it_did(run):
    task, best = Kept(run == "streamed"), read_run(run).manifest.state.candidate
    model = ds.load(run, task)
    assert model[2].weight is model[0].weight
    task.dataset = lambda _: Kept.dataset(task, "validation")
    metrics = open_candidate(run, task, device="cpu").evaluate(None).metrics
    assert metrics == pytest.approx(best.metrics["validation"], rel=1e-9)


def test_plain_h5py_follows_the_link_to_a_shared_file():
    with h5py.File(read_run("streamed").result.candidate.path) as file:
        assert isinstance(file.get("model/table", getlink=True), h5py.ExternalLink)
        assert np.array_equal(file["model/table"], np.arange(8192) % 4)


@each_run
def test_it_ends_as_the_unbroken_run_did(run, caplog):
    before = read_run(run).result
    with caplog.at_level(logging.INFO, "distsess"):
        result = session(run).train()
    assert_holds(result.to_dict(), noted(run, "unbroken"), rel=1e-7)
    assert len(result.rollbacks) > len(before.rollbacks)
    assert result.incidents[: len(before.incidents)] == before.incidents
    assert result.time.wall > before.time.wall
    assert "replay" not in caplog.text.lower()  # the stream's bookmark still serves
