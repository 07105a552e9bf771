"""The Hugging Face examples, on tiny models that are made on the spot."""

import re
import runpy
from types import SimpleNamespace

import pytest
import torch

import distsess as ds
from distsess.control.events import Logged
from distsess.export.formats import export_run
from distsess.store.record import read_run
from tests.export.test_mlflow_model import load
from tests.support.outside import ROOT

pytestmark = pytest.mark.slow


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name)))


def save_model(folder, kind, texts):
    import tokenizers
    import transformers

    words = ["<end>", *sorted({word for text in texts for word in text.split()})]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<end>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(words), intermediate_size=32, bos_token_id=0, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    (model := transformers.AutoModel.from_config(config)).save_pretrained(folder)
    return str(folder), model


def here(config, folder, **changes):
    return config.updated({"run_dir": str(folder), "tracking": {"enabled": False}, **changes})


def test_the_classifier_thaws_its_encoder_and_is_chosen_by_auc(tmp_path):
    class Watch(ds.Hook):
        def after_update(self, model, progress):
            now = model.base_model.state_dict()
            moved.append(not all(now[name].equal(was) for name, was in pretrained.items()))

    script, events, moved = example("text_classifier.py"), [], []
    folder, encoder = save_model(tmp_path / "base", "bert", [text for text, _ in script.reviews()])
    task, pretrained = script.Reviews(folder), encoder.state_dict()
    config, hooks = here(script.config, tmp_path / "run"), [script.Thaw(at=20), Watch()]
    result = ds.TrainingSession(config, task, [events.append], hooks).train()
    assert moved == [False] * 20 + [True] * 40

    verdicts = [event for event in events if isinstance(event, ds.Validated)]
    for verdict in verdicts:  # the share of pairs that are in the right order
        scores, good = verdict.rows["score"].values, verdict.rows["label"].values.bool()
        signs = (scores[good][:, None] - scores[~good]).sign().double()
        assert (len(scores), verdict.value) == (160, pytest.approx((1 + signs.mean().item()) / 2))
    assert result.candidate.value == max(verdict.value for verdict in verdicts)

    tokens, _ = task.collate([("the plot was not dull", 1), ("good", 1)])
    expected = ds.load(config.run_dir, task)(**tokens).logits.softmax(1)[:, 1].tolist()
    export_run(config.run_dir, tmp_path / "served", "mlflow", task)
    served = load(str(tmp_path / "served"))
    found = served.predict({f"input_0_{name}": each.numpy() for name, each in tokens.items()})
    assert found.tolist() == pytest.approx(expected, rel=1e-4)


def test_generated_text_is_logged_at_each_validation(tmp_path):
    script = example("generated_text.py")
    folder, _ = save_model(tmp_path / "base", "gpt2", ["after come and", *map(str, range(202))])
    task, config = script.Counting(folder), here(script.config, tmp_path / "run")
    result = ds.TrainingSession(config, task, [script.log_texts]).train()

    history = read_run(config.run_dir).history()
    tables = {event.spent.updates: event.value for event in history if isinstance(event, Logged)}
    assert list(tables) == [verdict.spent_updates for verdict in result.validations] != []
    best, model = tables[max(tables)], ds.load(config.run_dir, task)
    assert sum(bool(re.fullmatch(r"after \d+ come", prompt)) for prompt in best["prompt"]) == 16
    assert result.validations[-1].improved
    assert best["written"] == [task.write(model, [prompt])[0] for prompt in best["prompt"]]
