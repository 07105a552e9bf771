"""Runs of the built-in tasks, and an export, as releases stored them. Never write them again."""

import math
import shutil
from pathlib import Path

import pytest

import distsess as ds
from distsess.candidate import open_candidate
from distsess.store.record import read_run

FORMAT_1 = ["tabular", "lstm", "transformer", "dssm", "causal-lm"]
FORMAT_2 = ["ensemble", "lstm-dropout", "lora"]  # they read format 1's data and model
each_run = pytest.mark.parametrize("run", [*FORMAT_1, *FORMAT_2])


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    for name in ("format-1-tasks", "format-2-tasks"):
        shutil.copytree(Path(__file__).parent / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@each_run
def test_the_candidate_still_scores_what_it_did(run):
    metrics = open_candidate(run, device="cpu").evaluate(None).metrics
    assert metrics == pytest.approx(read_run(run).result.test, rel=1e-4)


@each_run
def test_the_run_goes_on(run):
    config = ds.Config(**read_run(run).config).updated({"run_dir": run, "stop": {"max_updates": 3}})
    assert ds.TrainingSession(config).train().spent.updates == 3


def test_a_default_may_be_left_out_or_written_out():
    task = {"name": "tabular", "train": "table.csv", "test": "table.csv", "target": "kind"}
    task["layers"] = [3]
    stored = read_run("tabular").config | {"run_dir": "tabular"}
    assert stored["task"]["holdout"] == 0.2
    for more in ({}, {"holdout": 0.2, "target": ["kind"]}):
        assert ds.TrainingSession(ds.Config(**stored | {"task": task | more})).train().candidate
    with pytest.raises(ds.InputError, match=r"task\.holdout: 0\.2 -> 0\.3"):
        ds.TrainingSession(ds.Config(**stored | {"task": task | {"holdout": 0.3}})).train()


def test_mlflow_still_loads_the_export():
    import mlflow
    import pandas

    texts = pandas.DataFrame({"text": Path("text.txt").read_text().splitlines()})
    scores = mlflow.pyfunc.load_model("lstm-mlflow").predict(texts)
    perplexity = math.exp(-scores["log_probability"].sum() / scores["targets"].sum())
    assert perplexity == pytest.approx(read_run("lstm").result.test["perplexity"], rel=1e-4)


def test_causal_lm_keeps_the_start_token_that_its_tokenizer_does_not_add():
    stored = read_run("causal-lm").config | {"stop": {"max_updates": 3}}
    characters = len(Path("text.txt").read_text())  # each line break stands for an end token
    for run, lines_without_start in (("causal-lm", 0), ("new", 8)):
        events = []
        ds.TrainingSession(ds.Config(**stored | {"run_dir": run}), None, [events.append]).train()
        last = [event for event in events if isinstance(event, ds.Trained)][-1]
        assert last.count / last.updates == characters - lines_without_start
