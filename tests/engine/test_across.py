"""`ds.Rows` and `ds.gather` see every sample, however the samples were dealt."""

import runpy

import pytest
import torch
from scipy import stats

import distsess as ds
from distsess.candidate import open_candidate
from distsess.store.record import read_run
from tests.support.outside import ROOT
from tests.support.toy import essence, train, train_on

SHORT = {"stop": {"max_updates": 4}, "checkpoint": {"every": None}, "batch": {"size": 5}}


def samples(count):
    x = torch.arange(3.0 * count).view(-1, 3).mul(1.3).sin()
    return list(zip(range(count), x, (x.sum(1).mul(5).cos() > 0).long(), strict=True))


def auc(scores, labels):
    ones, zeros = scores[labels == 1], scores[labels == 0]
    return stats.mannwhitneyu(ones, zeros).statistic / len(ones) / len(zeros)


class Ranked(ds.Task):
    def model(self):
        torch.manual_seed(0)
        return torch.nn.Linear(3, 2)

    def dataset(self, split):
        return samples(13 if split == "train" else 11)

    def lengths(self, dataset, indices):
        return [index * 7 % 5 for index in indices]  # so micro-batches are out of order

    def measure(self, model, batch):
        index, x, y = batch
        scores = model(x)
        rows = {"score": scores[:, 1], "label": y, "name": [f"n{i}" for i in index]}
        sums = {"loss": ds.metrics.cross_entropy(scores, y)}
        return sums | {name: ds.Rows(values) for name, values in rows.items()}

    def summarize(self, sums):
        means = super().summarize(sums)
        if "score" in sums:
            assert sums["name"].values == [f"n{index}" for index in range(11)]
            means["auc"] = auc(sums["score"].values, sums["label"].values)
        return means


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_metric_of_rows_is_that_of_the_whole_split(tmp_path, workers, capsys):
    changes = SHORT | {"validation": {"metric": "auc", "readings": 1, "batch_size": 4}}
    changes["batch"] = {"size": 5, "micro_size": 2}
    start = train if workers == 1 else lambda *a, **k: train_on(workers, *a, **k)
    result = start(tmp_path, Ranked(), **changes)
    _, x, y = Ranked().collate(samples(11))
    expected = auc(ds.load(tmp_path, Ranked())(x)[:, 1].detach(), y)
    evaluated = open_candidate(str(tmp_path), Ranked()).evaluate(None).metrics
    assert result.candidate.value == result.test["auc"] == evaluated["auc"] == expected
    assert result.test.keys() == {"loss", "auc"} and "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_verdict_has_the_centres_rows_even_after_a_kill(tmp_path):
    def crash(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 7:
            raise KeyError

    events, changes = [], {"validation": {"every": "7 updates", "readings": 7}}
    changes |= {"stop": {"max_updates": 7}, "checkpoint": {"every": "5 updates"}}
    with pytest.raises(KeyError):
        train(tmp_path / "a", Ranked(), [crash], **changes)
    assert not read_run(str(tmp_path / "a")).result.validations
    result = train(tmp_path / "a", Ranked(), [events.append], **changes)
    (verdict,) = (event for event in events if isinstance(event, ds.Validated))
    _, x, _ = Ranked().collate(samples(11))
    expected = ds.load(tmp_path / "a", Ranked())(x)[:, 1]
    torch.testing.assert_close(verdict.rows["score"].values, expected)
    assert essence(result) == essence(train(tmp_path / "b", Ranked(), **changes))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (lambda y: y[:1], "one entry for each of the 5 samples, not 1"),
        (lambda y: y.sum(), "not a single number"),
        (lambda y: y.expand(len(y), len(y)), "give ragged ones as a list"),
    ],
)
def test_wrong_rows_are_explained(tmp_path, values, message):
    class Wrong(Ranked):
        def measure(self, model, batch):
            return super().measure(model, batch) | {"more": ds.Rows(values(batch[2]))}

    with pytest.raises(ds.InputError, match=message):
        train(tmp_path, Wrong(), **SHORT)


class Contrastive(Ranked):
    """Every other sample of the whole batch is a negative."""

    def measure(self, model, batch):
        index, x, _ = batch
        scores = model(x) @ ds.gather(model(x.roll(1, 1))).T
        own = (index[:, None] == ds.gather(index)).long().argmax(1)
        total = torch.nn.functional.cross_entropy(scores, own, reduction="sum")
        return {"loss": ds.Sum(total, len(x))}


@pytest.mark.slow
def test_gather_gives_the_loss_and_gradient_of_the_whole_batch(tmp_path):
    """Three workers get uneven shares of four samples, and the last batch leaves two idle."""
    changes = SHORT | {"batch": {"size": 4, "shuffle": False}, "validation": {"readings": 1}}
    changes["optimizer"] = {"name": "sgd", "lr": 0.5}
    result = train_on(3, tmp_path, task := Contrastive(), **changes)

    def loss(rows):
        _, x, _ = task.collate(rows)
        scores = model(x) @ model(x.roll(1, 1)).T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(x)), reduction="sum")

    model = task.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for first in range(0, 13, 4):
        optimizer.zero_grad()
        (loss(rows := samples(13)[first : first + 4]) / len(rows)).backward()
        optimizer.step()
    torch.testing.assert_close(ds.load(tmp_path, task).state_dict(), model.state_dict())
    whole = sum(loss(samples(11)[first : first + 4]) for first in range(0, 11, 4)) / 11
    assert result.candidate.value == pytest.approx(whole.item(), rel=1e-5)


class Spread(Ranked):
    def measure(self, model, batch):
        spread = ds.gather(model(batch[1])[:, 0]).std()  # of one row it would be NaN
        return {"loss": ds.Sum(0, 0) if batch[0].tolist() == [1] else ds.Sum(spread, 1)}


@pytest.mark.slow
def test_gather_serves_an_idle_worker_and_one_that_counts_nothing(tmp_path):
    changes = {"batch": {"size": 2, "shuffle": False}, "validation": {"per_epoch": 0}}
    changes |= {"test": {"max_samples": 2}, "optimizer": {"name": "sgd", "lr": 0.1}}
    one, three = (train_on(n, tmp_path / str(n), Spread(), **SHORT | changes) for n in (1, 3))
    assert three.skipped == [] and three.test == pytest.approx(one.test, rel=1e-5)


def test_gather_is_refused_over_several_micro_batches(tmp_path):
    with pytest.raises(ds.InputError, match=r"ds\.gather .* Raise batch\.micro_size"):
        train(tmp_path, Contrastive(), **SHORT | {"batch": {"size": 4, "micro_size": 2}})
    result = train(tmp_path, Contrastive(), **SHORT | {"batch": {"size": 4, "micro_size": 4}})
    assert result.state == "finished"


@pytest.mark.slow
def test_the_contrastive_example_learns_on_two_workers(tmp_path):
    task = runpy.run_path(str(ROOT / "examples/contrastive.py"))["Contrastive"]()
    changes = {"batch": {"size": 50}, "optimizer": {"lr": 0.01}, "stop": {"max_epochs": 3}}
    changes |= {"validation": {"metric": "accuracy"}, "checkpoint": {"every": None}}
    assert train_on(2, tmp_path, task, **changes).candidate.value > 0.8  # chance is 0.02
