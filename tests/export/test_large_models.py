"""Exports and loads that hold a part of the model at a time."""

import json
import tracemalloc

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import distsess as ds
from distsess.candidate import open_candidate, with_stored_run
from distsess.engine import outline
from distsess.export import tensor_files
from distsess.export.formats import export_run
from distsess.export.mlflow_model import draft_attachment
from distsess.store.record import read_run
from distsess.tasks.registry import build_task
from distsess.tracking.mlflow_model import complete_model
from tests.export.exported import train
from tests.export.test_formats import language_model
from tests.export.test_mlflow_model import Regression, load
from tests.support import toy
from tests.support.stacked import Stacked
from tests.support.text import write
from tests.tasks.causal_lm.test_texts import LINES, save_model

pytestmark = pytest.mark.slow
FULL = {"cluster": {"sharding": "full"}}


def tensors_in(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file in files for name in files[file]}
    tensors = {name: files[file][name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert f"model-00001-of-{len(files):05}.safetensors" in files
    return tensors


def most_bytes_read_by(work):
    """NumPy's memory, which is where stored tensors are read to."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_several_ranks_pieces_are_exported_and_loaded_a_part_at_a_time(tmp_path, monkeypatch):
    task, run, out = Stacked(width=100, depth=16), tmp_path / "run", tmp_path / "out"
    toy.train_on(3, run, task, stop={"max_updates": 1}, optimizer={"lr": 1e-4}, **FULL)
    expected = ds.load(run, task).state_dict()
    size = sum(tensor.nbytes for tensor in expected.values())
    monkeypatch.setattr(tensor_files, "FILE_BYTES", size // 8)
    outline.outline_model(task, toy.settings(run), 1)  # its imports would count as memory
    assert most_bytes_read_by(lambda: export_run(str(run), out, "safetensors", task)) < size / 2
    assert most_bytes_read_by(lambda: ds.load(run, task)) < size / 2
    torch.testing.assert_close(tensors_in(out), expected, rtol=0, atol=0)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    with pytest.raises(ds.InputError, match="does not fit the stored weights"):
        export_run(str(run), tmp_path / "other", "safetensors", Stacked())


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_parts_hold_what_transformers_saves_of_the_whole(tmp_path, work, out, monkeypatch, kind):
    """GPT-2 ties weights. Mixtral's experts are fused in memory, and apart on the disk."""
    import transformers

    task = {"name": "causal_lm", "model": save_model(work / "base", kind)}
    run = train(work, task | {"train": write(work / "a.txt", LINES)})
    (model := ds.load(run)).save_pretrained(tmp_path / "whole")
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 1)
    monkeypatch.setattr(outline, "SMALLEST_BYTES", 0)
    export_run(run, out, "huggingface")
    expected = load_file(tmp_path / "whole/model.safetensors")
    assert expected.keys() != model.state_dict().keys()
    torch.testing.assert_close(tensors_in(out), expected, rtol=0, atol=0)
    assert (out / "config.json").read_text() == (tmp_path / "whole/config.json").read_text()
    ids = torch.tensor([[0, 3, 4]])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert loaded(ids).logits.equal(model(ids).logits)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<end>"


def test_a_candidate_that_is_deleted_meanwhile_gives_way_to_the_next(tmp_path, caplog):
    def go_on(updates):
        changes = {"checkpoint": {"keep": 1}, "validation": {"readings": 1}}
        toy.train(
            tmp_path, Stacked(), stop={"max_updates": updates}, optimizer={"lr": 0.01}, **changes
        )

    def use(stored):
        seen.append(stored.progress.updates)
        if len(seen) == 1:
            go_on(22)
        return stored.load("cpu").model.state_dict()

    go_on(1)
    seen = []
    found = with_stored_run(str(tmp_path), Stacked(), use)
    assert seen == [1, read_run(str(tmp_path)).manifest.state.candidate.progress.updates]
    torch.testing.assert_close(found, ds.load(tmp_path, Stacked()).state_dict(), rtol=0, atol=0)
    assert "older commit" not in caplog.text


def test_a_sharded_run_attaches_a_model_that_it_never_built(tmp_path, work, monkeypatch):
    run = train(work, language_model(work), **FULL)
    (expected,) = open_candidate(run).predict(write(work / "b.txt", ["the cat"]))
    with monkeypatch.context() as patch:
        patch.setattr(outline, "SMALLEST_BYTES", 0)
        patch.delattr("distsess.candidate.StoredRun.load")
        draft_attachment(run, build_task(ds.Config(**read_run(run).config).task), tmp_path)
    complete_model(tmp_path / "model")
    found = load(str(tmp_path / "model")).predict(pd.DataFrame({"text": ["the cat"]}))
    assert found["log_probability"].tolist() == expected["log_probability"]


def test_one_that_must_be_traced_is_left_to_the_export_command(tmp_path, work, out):
    run = train(work, Regression(), **FULL)
    with pytest.raises(ds.InputError, match=r"must be traced.*export --format mlflow"):
        draft_attachment(run, Regression(), tmp_path)
    export_run(run, out, "mlflow", Regression())
    assert (out / "model.pt2").exists()
