import pytest
import torch

from distsess.tasks.language_model.batch import SEGMENT_STEPS
from tests.support.text import prepared, sentences, whole, write

KINDS = {
    "lstm": {"model": {"layers": 2}},
    "gru": {"model": {"type": "gru", "layers": 2, "tie_weights": True}},
    "transformer": {"model": {"type": "transformer", "layers": 2, "context": 5}},
    "wide transformer": {"model": {"type": "transformer", "embedding": 16, "tie_weights": True}},
    "adaptive": {"model": {"adaptive_cutoffs": [4, 9]}},
    "classes": {"vocabulary": {"classes": 3}},
}
LINES = [*sentences(4), " ".join(sentences(12, seed=1)), "猫", " ".join(sentences(6, seed=2))]


@pytest.fixture(params=KINDS)
def built(request, tmp_path):
    path = write(tmp_path / "a.txt", LINES)
    task, model = prepared(path, **KINDS[request.param])
    return task, model, whole(task, task.read(path))


@pytest.mark.slow
def test_the_fast_step_is_the_plain_one(built):
    """The plain one takes each sentence alone and whole, through every word's probability."""
    task, model, batch = built
    assert len(batch.segments) > 2
    fast = task.measure(model.train(), batch)["loss"]
    by_sentence = []
    for line in LINES:
        ids = torch.tensor(task.vocabulary.encode(line))
        by_sentence.append(model(ids[:-1]).gather(1, ids[1:, None]).squeeze(1))
    plain = -torch.cat(by_sentence)
    assert fast.count == len(plain) == sum(len(line.split()) + 1 for line in LINES)
    found, expected = (
        (total, *torch.autograd.grad(total, list(model.parameters())))
        for total in (fast.total, plain.sum())
    )
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
    with torch.no_grad():
        predicted = task.predict(model.eval(), batch)["word_log_probabilities"]
    assert predicted == [pytest.approx(words.tolist(), abs=1e-10) for words in by_sentence]


@torch.no_grad()
def test_predictions_are_distributions_that_ignore_the_future(built):
    _, model, _ = built
    log_probabilities = model(torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]]))
    torch.testing.assert_close(log_probabilities.exp().sum(2), torch.ones(2, 4).double())
    torch.testing.assert_close(log_probabilities[0, :2], log_probabilities[1, :2])
    assert not torch.allclose(log_probabilities[0, 2], log_probabilities[1, 2])


@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def test_bf16_is_close_and_gives_every_gradient(built, device):
    task, model, batch = built
    exact = task.measure(model, batch)["loss"].total.item()
    model.to(device, torch.float32).train()
    segments = [segment._make(part.to(device) for part in segment) for segment in batch.segments]
    with torch.autocast(device, torch.bfloat16):
        total = model.losses(segments).sum()
    total.backward()
    assert total.item() == pytest.approx(exact, rel=0.01)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_long_sentence_pads_no_other_and_is_never_in_the_model_at_once(tmp_path):
    path = write(tmp_path / "a.txt", ["a b"] * 50 + ["a b " * 1500])
    task, model = prepared(path, model={"type": "transformer", "context": 8})
    shapes = []
    model.body.register_forward_hook(lambda _, __, out: shapes.append((out[0].shape, out[1][0])))
    with torch.no_grad():
        assert task.measure(model, whole(task, task.read(path)))["loss"].count == 150 + 3001
    assert all(shape[0] <= SEGMENT_STEPS and len(memory) <= 8 for shape, memory in shapes)
    assert {shape[1] for shape, _ in shapes[1:]} == {1}


def test_an_untrained_model_predicts_the_unigram_priors(tmp_path):
    task, model = prepared(write(tmp_path / "a.txt", ["a a a b"] * 2), model={"init_std": 1e-6})
    found = dict(
        zip(task.vocabulary.words, model(torch.tensor([0]))[0].exp().tolist(), strict=True)
    )
    counts = {"a": 7, "b": 3, "</s>": 3, "<s>": 1, "<unk>": 1}
    assert found == pytest.approx({word: count / 15 for word, count in counts.items()})
