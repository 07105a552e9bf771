"""Streaming data sets of the real library, over local files."""

import json
from itertools import islice

import pytest
import torch

import distsess as ds
from tests.support.streams import cut_at
from tests.support.toy import essence, train

pytestmark = pytest.mark.slow
SHARDS, ROWS = 3, 60
SETTINGS = {
    "batch": {"size": 10},
    "checkpoint": {"every": "5 updates"},
    "tracking": {"every": "50 updates"},
    "stop": {"max_epochs": 2},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Opens a stream of the numbers from 0, in either format."""
    datasets = pytest.importorskip("datasets")
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(SHARDS):
        numbers = [{"n": n} for n in range(shard * ROWS, (shard + 1) * ROWS)]
        (folder / f"{shard}.json").write_text("\n".join(map(json.dumps, numbers)))
        datasets.Dataset.from_list(numbers).to_parquet(folder / f"{shard}.parquet", batch_size=25)

    def stream(kind):
        # `load_dataset` would report each use to the hub.
        reader = getattr(datasets.IterableDataset, f"from_{kind}")
        return reader(sorted(map(str, folder.glob(f"*.{kind}"))), cache_dir=str(folder / "cache"))

    return stream


def mixed(first, second, **options):
    from datasets import interleave_datasets

    return interleave_datasets([first, second.map(lambda row: {"n": -row["n"]})], **options)


def pairs(batch):
    return {"n": [1000 * a + b for a in batch["n"] for b in (0, 1)]}


PIPELINES = {
    "plain": lambda open: open("json"),
    "mapped": lambda open: open("parquet").map(lambda r: {"n": r["n"] * 2}).with_format("torch"),
    "batched": lambda open: open("json").take(90).map(pairs, batched=True, batch_size=7),
    "filtered": lambda open: open("parquet").filter(lambda row: row["n"] % 7),
    "interleaved": lambda open: mixed(
        open("json").take(110), open("json"), probabilities=[0.6, 0.4], seed=3
    ),
    "shuffled": lambda open: open("parquet").shuffle(seed=5, buffer_size=16),
    "seldom shuffled": lambda open: mixed(
        open("json"),
        open("json").shuffle(seed=5, buffer_size=8),
        probabilities=[0.98, 0.02],
        seed=1,
    ),
}


class Numbers(ds.Task):
    def __init__(self, make):
        self._make, self._seen = make, []

    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return self._make() if split == "train" else None

    def measure(self, model, batch):
        self._seen += batch["n"].tolist()
        x = batch["n"][:, None].float().sin()
        return {"loss": ds.metrics.mse(model(x), x.square())}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_is_read_in_its_own_order_and_resumed(tmp_path, monkeypatch, capfd, files, name):
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)  # 5 s for each pass
    data, expected = PIPELINES[name](files), []
    for epoch in range(2):
        if "shuffled" in name:
            data.set_epoch(epoch)
        expected += [int(row["n"]) for row in data]
    unbroken, resumed = (Numbers(lambda: PIPELINES[name](files)) for _ in range(2))
    result = train(tmp_path / "a", unbroken, **SETTINGS)
    assert unbroken._seen == expected

    for update in (10, 28):
        cut_at(update, tmp_path / "b", resumed, **SETTINGS)
    assert essence(train(tmp_path / "b", resumed, **SETTINGS)) == essence(result)
    shown = capfd.readouterr().err
    assert ("leaves out the buffer" in shown) == ("eplay" in shown) == ("shuffled" in name), shown


def test_a_shuffle_with_no_seed_is_caught(tmp_path, files):
    with pytest.raises(ds.InputError, match=r"does not repeat itself.*shuffle\(\)"):
        train(tmp_path, Numbers(lambda: files("json").shuffle(buffer_size=50)), **SETTINGS)
    task = Numbers(lambda: files("json").shuffle(seed=1, buffer_size=50))
    train(tmp_path, task, **SETTINGS | {"stop": {"max_updates": 2}})
    assert task._seen == [row["n"] for row in islice(task.dataset("train"), 20)]
