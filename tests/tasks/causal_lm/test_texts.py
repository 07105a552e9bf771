import json
import pickle
import shutil
import sys

import pytest
import torch

import distsess as ds
from distsess.candidate import open_candidate
from distsess.errors import InputError
from distsess.tasks.causal_lm import CausalLM, loss
from tests.support.text import sentences, whole, write

transformers = pytest.importorskip("transformers")

LINES = [*sentences(5), " ".join(sentences(8, seed=1))]
POSITIONS = 16


def save_model(folder, kind="gpt2"):
    words = ["<end>", "<unk>", *sorted({word for line in LINES for word in line.split()})]
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    opening = tokenizers.processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    tokenizer.post_processor = opening
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 8, "num_key_value_heads": 2, "logits_scaling": 0.01}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(words), max_position_embeddings=POSITIONS, **sizes
    )
    config.bos_token_id = config.eos_token_id = 0
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def prepared(tmp_path, kind="gpt2", **arguments):
    path = write(tmp_path / "a.txt", LINES)
    task = CausalLM(model=save_model(tmp_path / "model", kind), train=path, **arguments)
    task.prepare()
    return task, task.model().eval()


def library_losses(folder, window):
    """Each line's total loss and targets, from transformers alone, a piece at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    totals, counts = [], []
    for line in LINES:
        ids = torch.tensor([*tokenizer.encode(line), 0])
        pieces = zip(ids[:-1].split(window), ids[1:].split(window), strict=True)
        losses = [
            model(x[None], labels=x[None], shift_labels=y[None]).loss * len(y) for x, y in pieces
        ]
        totals.append(sum(losses))
        counts.append(len(line.split()) + 1)
    return model, torch.stack(totals), counts


@pytest.mark.parametrize(("kind", "length"), [("gpt2", 4), ("gpt2", 512), ("granite", 7)])
def test_every_token_is_scored_once_as_the_library_scores_it(tmp_path, monkeypatch, kind, length):
    """Granite rescales its logits after the output layer."""
    task, model = prepared(tmp_path, kind, sequence_length=length)
    reference, totals, counts = library_losses(tmp_path / "model", min(length, POSITIONS))
    ours = task.measure(model, whole(task, task.dataset("train")))["loss"]
    assert (ours.total.item(), ours.count) == (pytest.approx(totals.sum().item()), sum(counts))
    torch.testing.assert_close(
        torch.autograd.grad(ours.total, list(model.parameters())),
        torch.autograd.grad(totals.sum(), list(reference.parameters())),
        rtol=1e-3,
        atol=1e-3,
    )
    monkeypatch.setattr(loss, "_POSITIONS_AT_ONCE", 20)
    with torch.no_grad():
        predicted = task.predict(model, whole(task, task.read(str(tmp_path / "a.txt"))))
    assert predicted["log_probability"] == pytest.approx((-totals).tolist())
    assert predicted["targets"] == list(map(len, predicted["token_log_probabilities"])) == counts


def test_json_lines_give_what_text_gives(tmp_path):
    task, _ = prepared(tmp_path, field="body")
    records = [json.dumps({"body": line}) for line in [*LINES, "the cafe\u0301"]]
    path = write(tmp_path / "a.jsonl", ["", *records])
    expected = [[*task.tokenizer.encode(line), 0] for line in [*LINES, "the café"]]
    assert task.tokenizer.encode("café") != task.tokenizer.encode("cafe\u0301")
    assert [sample.tokens.tolist() for sample in task.read(path)] == expected
    assert [sample.tokens.tolist() for sample in task.read_for_prediction(path)] == [
        [0, 0],
        *expected,
    ]


def test_a_worker_on_another_machine_gets_the_pretrained_weights(tmp_path, monkeypatch):
    task, model = prepared(tmp_path)
    assert len(task.dataset("train")) > len(LINES)
    monkeypatch.setenv("DISTSESS_CACHE", str(tmp_path / "elsewhere"))
    worker = pickle.loads(pickle.dumps(task))
    assert len(worker.dataset("train")) == len(task.dataset("train"))
    assert (tmp_path / "elsewhere" / "model-descriptions").exists()
    torch.testing.assert_close(worker.model().state_dict(), model.state_dict())


def test_samples_stay_within_the_models_positions(tmp_path):
    task, model = prepared(tmp_path)
    ids = task.tokenizer.encode("the cat", return_tensors="pt")
    likeliest = task.tokenizer.decode(model(ids).logits[0, -1].argmax(), skip_special_tokens=True)
    assert task.continue_text(model, "the cat", 0, 1) == f"the cat {likeliest}".strip()
    texts = {task.continue_text(model, "the " * 13, 1.0, 100) for _ in range(5)}
    assert len(texts) > 1
    assert max(len(text.split()) for text in texts) == POSITIONS - 1
    with pytest.raises(InputError, match=r"--prefix: .*16 positions"):
        task.continue_text(model, "the " * 15, 1.0, 100)


def test_unusable_models_are_explained(tmp_path):
    def refusal(model):
        task = CausalLM(model=model, train="unread.txt")
        with pytest.raises(InputError, match=r"task\.model: .* cannot be loaded") as caught:
            task.prepare()
            task.model()
        return str(caught.value)

    assert "absent" in refusal(tmp_path / "absent")
    assert "not a causal language model" in refusal(save_model(tmp_path / "encoder", "bert"))
    folder = tmp_path / "model"
    save_model(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "header" in refusal(folder)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors" in refusal(folder)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in refusal(folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "custom code" in refusal(folder)
    assert not (tmp_path / "ran").exists()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"distsess\[causal-lm\]"):
        CausalLM(model="any", train="a.txt")


def test_a_run_loads_and_exports_after_its_model_and_text_are_gone(tmp_path, monkeypatch):
    path, source = write(tmp_path / "a.txt", LINES), save_model(tmp_path / "model")
    _, before, counts = library_losses(source, POSITIONS)
    config = ds.Config(
        run_dir=tmp_path / "run",
        task={"name": "causal_lm", "model": source, "train": path, "test": path},
        optimizer={"lr": 0.02},
        stop={"max_epochs": 10},
        tracking={"enabled": False},
    )
    result = ds.TrainingSession(config).train()
    shutil.rmtree(source)
    (tmp_path / "a.txt").unlink()
    monkeypatch.setenv("DISTSESS_CACHE", str(tmp_path / "elsewhere"))

    loaded = open_candidate(config.run_dir)
    loaded.task.export_huggingface(loaded.model, tmp_path / "exported")
    _, after, _ = library_losses(tmp_path / "exported", POSITIONS)
    assert result.test["loss"] == pytest.approx(after.sum().item() / sum(counts))
    assert after.sum() < 0.9 * before.sum()
