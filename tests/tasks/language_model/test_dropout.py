"""Dropout of whole words and of hidden-to-hidden weights."""

import pytest
import torch
from torch.nn import functional as F

import distsess as ds
from distsess import session
from distsess.launch.processes import Processes
from distsess.planning.prepare import prepare
from distsess.tracking.console import Console
from tests.support.text import prepared, sentences, whole, write
from tests.support.toy import settings

DROPS = {"word_dropout": 0.25, "recurrent_dropout": 0.5}
LINES = [*sentences(4), " ".join(sentences(12, seed=1))]


@pytest.fixture
def text(tmp_path):
    return write(tmp_path / "a.txt", LINES)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_batch_trains_a_plain_network_with_some_words_and_weights_zeroed(text, kind):
    """The plain one is torch's own layers, on each sentence alone and in one piece."""
    shape = {"type": kind, "layers": 2, "tie_weights": True}
    task, model = prepared(text, shape | DROPS)
    _, plain = prepared(text, shape)
    batch = whole(task, task.read(text))
    assert len(batch.segments) > 2
    torch.manual_seed(1)
    found = task.measure(model.train(), batch)["loss"].total
    found.backward()

    torch.manual_seed(1)
    hidden = [layer.weight_hh_l0 for layer in plain.body.layers]
    masks = [torch.empty_like(weight).bernoulli_(0.5) / 0.5 for weight in hidden]
    words = torch.empty(len(task.vocabulary), 1).double().bernoulli_(0.75) / 0.75
    assert not words.all()
    for weight, mask in zip(hidden, masks, strict=True):
        weight.data *= mask
    expected = 0
    for line in LINES:
        ids = torch.tensor(task.vocabulary.encode(line))
        x = (plain.embedding.weight * words)[ids[:-1]]
        for layer in plain.body.layers:
            x, _ = layer(x)
        logits = plain.projection(x) @ plain.embedding.weight.T + plain.output.bias
        expected += F.cross_entropy(logits, ids[1:], reduction="sum")
    expected.backward()
    for weight, mask in zip(hidden, masks, strict=True):
        weight.grad *= mask
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


def test_nothing_is_drawn_in_evaluation_or_by_default(text):
    (task, model), (_, plain) = prepared(text, DROPS), prepared(text)
    batch, generator = whole(task, task.read(text)), torch.get_rng_state()
    assert task.measure(model, batch)["loss"] == task.measure(plain.train(), batch)["loss"]
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.slow
def test_compiling_drops_the_same(text):
    task, model = prepared(text, DROPS)
    batch, found = whole(task, task.read(text)), []
    for measure in (task.measure, torch.compile(task.measure, backend="eager")):
        torch.manual_seed(1)
        total = measure(model.train(), batch)["loss"].total
        found.append((total, *torch.autograd.grad(total, list(model.parameters()))))
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_any_number_of_workers_drops_the_same(tmp_path, text):
    def weights(name, **cluster):
        model = {"embedding": 8, "hidden": 8, "tie_weights": True, **DROPS}
        config = settings(
            tmp_path / name,
            task={"name": "language_model", "train": text, "model": model},
            reproducible=True,
            batch={"size": 4, "micro_size": 2},
            stop={"max_updates": 3},
            cluster=cluster,
        )
        with Console() as console:
            session.run(prepare(config, None, (), fresh=False), Processes(), console)
        return ds.load(tmp_path / name).state_dict()

    alone = weights("alone")
    torch.testing.assert_close(weights("two", workers=2), alone, rtol=0, atol=0)
    sharded = weights("sharded", workers=2, sharding="full")
    torch.testing.assert_close(sharded, alone, rtol=0, atol=1e-4)  # it rounds in another order
