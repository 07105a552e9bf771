import numpy as np
import pytest
import torch

import distsess as ds
from distsess.errors import InputError
from distsess.tasks.dssm import Dssm
from tests.support.tables import dssm_binary, saved
from tests.support.toy import essence, killed_on, train, train_on


def pair(folder, name, rows, seed):
    """A document holds its query's words, under other indices."""
    queries = (np.random.default_rng(seed).random((rows, 30)) < 0.15).astype(float)
    sides = {"q": queries, "d": queries[:, ::-1]}
    return [saved(folder / f"{name}.{side}", dssm_binary(sides[side].tolist())) for side in sides]


def test_ranking_metrics_agree_with_a_sort_at_any_batch_size(tmp_path):
    task = Dssm(train=pair(tmp_path, "t", 6, 0), layers=[8], negatives=9)
    task.prepare()
    model, data = task.model().requires_grad_(False), task.dataset("train")
    outputs = task.predict(model, data.__getitems__(range(6)))
    cosines = (outputs["query"] @ outputs["document"].T).numpy()
    np.testing.assert_allclose(outputs["similarity"], cosines.diagonal(), atol=1e-6)
    ranks = 1 + np.argsort(np.argsort(-cosines)).diagonal()
    expected = {
        "loss": -torch.log_softmax(10 * torch.tensor(cosines), 1).diagonal().mean().item(),
        "accuracy": np.mean(ranks == 1),
        "mrr": np.mean(1 / ranks),
        "ndcg": np.mean(1 / np.log2(1 + ranks)),
    }
    together = task.summarize(task.measure(model, data.__getitems__(range(6))))
    alone = [task.summarize(task.measure(model, data[i])) for i in range(6)]
    assert together == pytest.approx(expected, 1e-4)
    assert {k: np.mean([m[k] for m in alone]) for k in expected} == pytest.approx(expected, 1e-4)


def test_a_tie_is_a_miss_and_one_table_may_hold_both_sides(tmp_path):
    task = Dssm(train=saved(tmp_path / "t.ctf", "|query 1:1 |document 2:1\n" * 3), layers=[1])
    task.prepare()
    sums = task.measure(task.model(), task.dataset("train")[0])
    assert (sums["accuracy"].mean, sums["mrr"].mean) == (0, 1 / 3)


def test_files_of_unequal_length_are_refused(tmp_path):
    task = Dssm(train=[pair(tmp_path, "a", 3, 0)[0], pair(tmp_path, "b", 4, 0)[1]])
    task.prepare()
    with pytest.raises(InputError, match=r"3 queries, but .* has 4 documents"):
        task.dataset("train")


@pytest.mark.slow
def test_it_learns_to_rank(tmp_path):
    from distsess.candidate import open_candidate

    test = pair(tmp_path, "test", 100, 2)
    files = {"train": pair(tmp_path, "t", 600, 0), "validation": pair(tmp_path, "v", 50, 1)}
    config = ds.Config(
        run_dir=tmp_path / "run",
        task={"name": "dssm", **files, "test": test, "layers": [32]},
        batch={"size": 32},
        optimizer={"lr": 0.01},
        stop={"max_epochs": 3},
        tracking={"enabled": False},
    )
    assert ds.TrainingSession(config).train().test["accuracy"] > 0.85
    batches = open_candidate(config.run_dir).predict(",".join(test))
    assert sum(len(outputs["similarity"]) for outputs in batches) == 100


@pytest.mark.slow
def test_a_kill_and_a_resize_give_the_bits_of_one_worker(tmp_path):
    task = Dssm(train=pair(tmp_path, "t", 30, 0), validation=pair(tmp_path, "v", 7, 1), layers=[8])
    changes = {"reproducible": True, "optimizer": {"lr": 0.01}, "stop": {"max_epochs": 3}}
    killed_on(2, tmp_path / "a", lambda event: event.spent.updates > 11, task, **changes)
    resumed = train_on(3, tmp_path / "a", task, **changes)
    assert essence(resumed) == essence(train(tmp_path / "b", task, **changes))


def test_one_row_cannot_be_ranked(tmp_path):
    task = Dssm(train=pair(tmp_path, "t", 6, 0), layers=[8])
    task.prepare()
    with pytest.raises(InputError, match="two or more rows"):
        task.measure(task.model(), task.read(",".join(pair(tmp_path, "one", 1, 0)))[0])
