import json

import pytest
import torch
from safetensors.torch import load_file

import distsess as ds
from distsess.candidate import open_candidate
from distsess.export.formats import export_run
from distsess.tasks.registry import build_task
from tests.export.exported import export_alone, train
from tests.support.text import sentences, whole, write
from tests.tasks.causal_lm.test_texts import LINES, save_model


def language_model(work):
    model = {"embedding": 8, "hidden": 8, "tie_weights": True}
    model |= {"word_dropout": 0.5, "recurrent_dropout": 0.5}
    return {"name": "language_model", "train": write(work / "a.txt", sentences(99)), "model": model}


def test_safetensors_hold_tied_weights_and_all_that_rebuilds_the_model(tmp_path, work, out):
    text = write(tmp_path / "new.txt", sentences(5, seed=1))
    (expected,) = open_candidate(train(work, language_model(work))).predict(text)
    export_alone(work, out, "safetensors")
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1

    task = build_task(ds.Config.from_yaml(out / "config.yaml").task)
    task.assets = json.loads((out / "assets.json").read_text())
    model = task.model().eval()
    assert len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))
    model.load_state_dict(load_file(out / "model.safetensors"), strict=True)
    with torch.no_grad():
        found = task.predict(model, whole(task, task.read(text)))
    assert found["log_probability"] == expected["log_probability"]


def test_transformers_loads_a_causal_lm(work, out):
    import transformers

    task = {"name": "causal_lm", "model": save_model(work / "base")}
    run = train(work, task | {"train": write(work / "a.txt", LINES)})
    ids = torch.tensor([[0, 3, 4]])
    expected = ds.load(run)(ids).logits
    export_alone(work, out, "huggingface")
    assert transformers.AutoModelForCausalLM.from_pretrained(out)(ids).logits.equal(expected)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<end>"


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(work, out):
    run = train(work, language_model(work))
    with pytest.raises(ds.InputError, match="needs a run of the causal_lm task"):
        export_run(run, out, "huggingface")
    assert not any(out.parent.iterdir())

    out.mkdir()
    export_run(run, out, "safetensors")
    before = {path: path.read_bytes() for path in out.iterdir()}
    for taken in (out, out / "config.yaml"):
        with pytest.raises(ds.InputError, match="not an empty folder"):
            export_run(run, taken, "mlflow")
    with pytest.raises(ds.InputError, match=r"config\.yaml"):
        export_run(run, out / "config.yaml" / "below", "mlflow")
    assert {path: path.read_bytes() for path in out.iterdir()} == before
