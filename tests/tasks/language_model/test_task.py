import json
import math

import pytest
import torch

from distsess.config.keys import Config
from distsess.control.sums import Sum
from distsess.errors import InputError
from distsess.tasks.language_model import LanguageModel
from distsess.tasks.registry import build_task
from tests.support.outside import ROOT, shared
from tests.support.text import prepared, sentences, whole, write


def unigram(task, model, probabilities):
    """Makes the model predict these class probabilities, by a word of each, whatever it reads."""
    model.output.weight.data.zero_()
    model.output.bias.data.fill_(-1000)
    for word, probability in probabilities.items():
        model.output.bias.data[task.vocabulary.classes[task.vocabulary.ids[word]]] = math.log(
            probability
        )


@torch.no_grad()
def measured(task, model, dataset):
    return task.measure(model, whole(task, dataset))["loss"]


def test_training_and_validation_are_cut_and_the_test_is_not(tmp_path):
    path = write(tmp_path / "a.txt", ["a b c d e f g", "", "a"])
    task, _ = prepared(path, validation=path, test=path, sequence_length=4)
    found = {
        split: [" ".join(task.vocabulary.words[i] for i in s.tokens) for s in task.dataset(split)]
        for split in ("train", "validation", "test")
    }
    assert found["train"] == found["validation"] == ["<s> a b c", "d e f g", "<s> a </s>"]
    assert found["test"] == ["<s> a b c d e f g </s>", "<s> a </s>"]


@pytest.mark.parametrize(("exclude_unk", "perplexity"), [(False, 5.4288), (True, 6.3246)])
def test_perplexity_with_classes_and_unknown_words(tmp_path, exclude_unk, perplexity):
    listed = write(tmp_path / "classes.txt", ["A 1 a", "A 1 b", "A 0 never", "C 1 c"])
    path = write(tmp_path / "a.txt", ["a zebra never"])
    vocabulary = {"path": listed, "format": "srilm-classes"}
    task, model = prepared(path, vocabulary=vocabulary, exclude_unk=exclude_unk)
    unigram(task, model, {"a": 0.5, "<unk>": 0.25, "</s>": 0.1, "c": 0.15})
    loss = measured(task, model, task.read(path))
    assert task.summarize({"loss": loss})["perplexity"] == pytest.approx(perplexity, abs=1e-4)
    predicted = task.predict(model, whole(task, task.read(path)))
    by_word = [0.25, math.nan if exclude_unk else 0.25, math.nan, 0.1]
    expected = pytest.approx([math.log(p) for p in by_word], nan_ok=True)
    assert predicted["word_log_probabilities"] == [expected]
    assert predicted["targets"] == [loss.count] == [3 - exclude_unk]
    assert predicted["log_probability"] == pytest.approx([-loss.total.item()])


def test_a_files_weight_multiplies_its_loss_and_not_its_count(tmp_path):
    light = {"path": write(tmp_path / "b.txt", ["b b"]), "weight": 0.2}
    task, model = prepared([write(tmp_path / "a.txt", ["a"]), light])
    unigram(task, model, {"a": 0.5, "b": 0.25, "</s>": 0.25})
    loss = measured(task, model, task.dataset("train"))
    assert (loss.total.item(), loss.count) == (pytest.approx(math.log(8) + 0.2 * math.log(64)), 5)


def test_a_blank_line_is_predicted_as_the_empty_sentence_and_not_counted(tmp_path):
    task, model = prepared(write(tmp_path / "a.txt", ["a"]))
    unigram(task, model, {"a": 0.75, "</s>": 0.25})
    path = write(tmp_path / "nbest.txt", ["", "a a", " "])
    scores = task.predict(model, whole(task, task.read_for_prediction(path)))["log_probability"]
    assert scores == pytest.approx([math.log(p) for p in (0.25, 0.75**2 * 0.25, 0.25)])
    loss = measured(task, model, task.read(path))
    assert (loss.total.item(), loss.count) == (pytest.approx(-scores[1]), 3)


def test_perplexity_overflows_to_infinity():
    assert LanguageModel(train="a").summarize({"loss": Sum(1e4, 2)})["perplexity"] == math.inf


@pytest.mark.slow
def test_samples_follow_the_model_and_the_temperature(tmp_path):
    task, model = prepared(write(tmp_path / "a.txt", ["a b"]), exclude_unk=True)
    unigram(task, model, {"a": 0.3, "b": 0.1, "<s>": 0.3, "<unk>": 0.3})
    for temperature, share in [(1, 0.75), (0.5, 0.9), (1e-300, 1), (0, 1)]:
        first, *words = task.continue_text(model, "zebra", temperature, 400).split()
        assert (first, len(words)) == ("zebra", 400)
        assert words.count("a") == 400 - words.count("b") == pytest.approx(400 * share, abs=25)
    unigram(task, model, {"</s>": 1})
    assert task.continue_text(model, "<s> a", 1, 400) == "a"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": {"hiden": 3}}, "task.model.hiden: .*did you mean 'hidden'"),
        ({"model": {"type": "transformer", "heads": 3}}, "multiple of heads"),
        ({"model": {"adaptive_cutoffs": [5, 3]}}, "must rise"),
        ({"model": {"adaptive_cutoffs": [5000]}}, "task.model.adaptive_cutoffs: must be below"),
        ({"model": {"tie_weights": True}, "vocabulary": {"classes": 2}}, "task.model.tie_weights"),
        ({"vocabulary": {"path": "a.txt", "max_size": 2}}, "task.vocabulary: max_size"),
        ({"vocabulary": {"format": "classes"}}, "give its path"),
        ({"model": {"hidden": 10**6}}, "task.model: .* parameters; the limit is 4,000,000,000"),
        ({"model": {"embedding": 10**18}}, "task.model.embedding: .* 100000000"),
        ({"model": {"layers": 1001}}, "task.model.layers: .* 1000"),
        ({"sequence_length": 1}, "task.sequence_length"),
        ({"encoding": "base64"}, "task.encoding: expected an encoding"),
        ({"train": None}, "task.train: "),
        ({"train": "absent.txt"}, "absent.txt: no such file"),
        ({"train": "blank.txt"}, "blank.txt: the file holds no text"),
        ({"train": {"path": "a.txt", "fraction": 0.01}}, "leave no sequence"),
        ({"train": ["a.txt", {"path": "a.txt", "weight": -1}]}, "task.train.1.weight"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.txt", sentences(9))
    write(tmp_path / "blank.txt", ["", " "])
    with pytest.raises(InputError, match=message):
        prepared(**{"train": "a.txt", **arguments})[0].dataset("train")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ptb.valid.txt", "ptb.test.txt"])
def test_counts_agree_with_theanolm(name):
    corpora = json.loads(shared("traces/theanolm.json").read_text())["corpus"]
    [corpus] = [corpus for corpus in corpora if corpus["file"] == name]
    for case in corpus["batching"]:
        counted = []
        for exclude_unk in (False, True):
            arguments = {"sequence_length": case["sequence_length"], "exclude_unk": exclude_unk}
            task, _ = prepared(shared(f"data/ptb/{name}"), **arguments)
            counted.append(len(whole(task, task.dataset("train")).weights))
        assert len(task.vocabulary) == corpus["vocabulary_size"]
        assert len(task.dataset("train")) == case["sequences"]
        assert counted[0] == case["predicted_tokens"] == counted[1] + case["predicted_unk"]


@pytest.mark.slow
def test_the_shipped_configs_are_comparable_with_theanolm(monkeypatch):
    monkeypatch.chdir(shared("data/ptb").parents[1])
    for name in ("ptb.yaml", "ptb-theanolm.yaml"):
        config = Config.from_yaml(ROOT / "configs" / name)
        task = build_task(config.task)
        task.prepare()
        assert sum(parameter.numel() for parameter in task.model().parameters()) <= 3_940_000
        assert len(whole(task, task.dataset("test")).weights) == 82_430
        assert config.stop.max_epochs <= 15
    assert math.ceil(len(task.dataset("train")) / config.batch.size) == 1778
