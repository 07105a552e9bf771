"""The task in real runs of one worker."""

import csv
import math
import shutil

import pytest
import torch
import typer
from typer.testing import CliRunner

import distsess as ds
from distsess.candidate import open_candidate
from distsess.cli.candidate import predict, sample
from tests.support.text import PREDICATES, SUBJECTS, prepared, sentences, write


def train(folder, updates, **model):
    data = folder / "data"
    data.mkdir(exist_ok=True)
    files = [write(data / f"{seed}.txt", sentences(64, seed)) for seed in range(4)]
    task = {
        "name": "language_model",
        "train": [files[0], {"path": files[1], "fraction": 0.5, "weight": 0.5}],
        "validation": files[2],
        "test": files[3],
        "model": {"embedding": 16, "hidden": 16, **model},
    }
    config = ds.Config(
        run_dir=folder / "run",
        task=task,
        optimizer={"lr": 0.03},
        validation={"readings": 1, "every": "20 updates", "patience": None},
        stop={"max_updates": updates},
        tracking={"enabled": False},
    )
    return ds.TrainingSession(config).train()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished run whose text files are gone."""
    folder = tmp_path_factory.mktemp("trained")
    result = train(folder, 120)
    shutil.rmtree(folder / "data")
    return str(folder / "run"), result


def output_of(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.splitlines()


def test_it_learns_the_grammar(trained):
    lines = sentences(64, 3)
    entropy = len(lines) * math.log(len(SUBJECTS) * len(PREDICATES))
    best = math.exp(entropy / sum(len(line.split()) + 1 for line in lines))
    assert trained[1].test["perplexity"] == pytest.approx(best, rel=0.05)


def test_a_resume_in_the_middle_of_an_epoch_changes_no_bit(tmp_path_factory):
    unbroken, broken = tmp_path_factory.mktemp("unbroken"), tmp_path_factory.mktemp("broken")
    model = {"dropout": 0.2, "tie_weights": True, "layers": 2}
    model |= {"word_dropout": 0.2, "recurrent_dropout": 0.2}
    train(broken, 4, **model)
    assert train(broken, 8, **model).weights_sha256 == train(unbroken, 8, **model).weights_sha256


def test_predict_has_a_row_for_each_line_and_agrees_with_the_loaded_model(trained, tmp_path):
    lines = ["the cat sleeps", "", "sleeps cat the", "the zebra sleeps"]
    path = write(tmp_path / "nbest.txt", lines)
    rows = list(csv.DictReader(output_of(predict, trained[0], "--data", path)))
    model = ds.load(trained[0])
    for row, line in zip(rows, lines, strict=True):
        ids = torch.tensor(model.vocabulary.encode(line))
        expected = model(ids[:-1]).gather(1, ids[1:, None]).flatten().tolist()
        found = [float(word) for word in row["word_log_probabilities"].split()]
        assert found == pytest.approx(expected, abs=1e-4)
        assert float(row["log_probability"]) == pytest.approx(sum(expected), abs=1e-4)
    assert max(rows, key=lambda row: float(row["log_probability"])) is rows[0]


def test_text_as_people_save_it_is_evaluated_as_the_clean_file(trained, tmp_path):
    clean = write(tmp_path / "clean.txt", ["the café owner sleeps", "猫 eats the fish"])
    saved = "\ufeffthe\tcafe\u0301 owner sleeps \r\n\r\n \r\n猫 eats the fish"
    (tmp_path / "saved.txt").write_bytes(saved.encode())
    evaluate = open_candidate(trained[0]).evaluate
    found = evaluate(str(tmp_path / "saved.txt"))
    assert found == evaluate(clean)
    assert (found.samples, found.counts) == (2, {"loss": 10})


def test_a_task_that_was_used_before_takes_the_runs_vocabulary(trained, tmp_path):
    task, _ = prepared(write(tmp_path / "other.txt", ["other words"]), model={"embedding": 16})
    assert ds.load(trained[0], task).vocabulary == ds.load(trained[0]).vocabulary


def test_sample_follows_its_options(trained):
    def texts(*options):
        return output_of(sample, trained[0], *options)

    assert texts() == texts("--seed", "1") != texts("--seed", "2")
    grammar = {f"a dog {predicate}" for predicate in PREDICATES}
    assert set(texts("--prefix", "a dog", "--count", "40", "--temperature", "0.5")) == grammar
    short = texts("--prefix", "the café", "--count", "2", "--max-length", "1", "--temperature", "0")
    assert short == ["the café owner"] * 2
    with pytest.raises(ds.InputError, match="--temperature"):
        texts("--temperature", "inf")
