import pickle
import tracemalloc
from collections import Counter

import cloudpickle
import pytest

from distsess.errors import InputError
from distsess.formats.text_mixture import Corpus, Mixture
from tests.support.text import cached_sequences, write


@pytest.fixture
def numbered(tmp_path):
    """Makes a corpus whose sequences are [n, n] for each n in a range."""
    path = write(tmp_path / "source.txt", ["numbers"])
    return lambda *ends: cached_sequences(path, ends, lambda _: ([n, n] for n in range(*ends)))


def drawn(mixture, epoch):
    mixture.set_epoch(epoch)
    return [int(sample.tokens[0]) for sample in mixture.__getitems__(range(len(mixture)))]


def test_each_epoch_draws_its_fraction_afresh(numbered):
    parts = [
        Corpus(numbered(10)),
        Corpus(numbered(10, 20), 0),
        Corpus(numbered(100, 200), 0.25, 0.5),
    ]
    mixture = Mixture(parts, seed=1)
    epochs = [drawn(mixture, epoch) for epoch in range(1, 60)]
    for epoch in epochs:
        assert epoch[:10] == list(range(10))
        assert len(set(epoch[10:])) == len(epoch[10:]) == 25
    assert {n for epoch in epochs for n in epoch[10:]} == set(range(100, 200))
    assert [mixture[index].weight for index in (0, 9, 10, -1)] == [1, 1, 0.5, 0.5]
    assert drawn(Mixture(parts, seed=1), 7) == epochs[6] != drawn(Mixture(parts, seed=2), 7)


def test_a_fraction_above_one_repeats_evenly(numbered):
    repeats = Counter(drawn(Mixture([Corpus(numbered(10), 2.5)]), 1))
    assert sorted(repeats.values()) == [2] * 5 + [3] * 5


def test_a_corpus_is_tokenised_once_for_each_content_and_recipe(tmp_path):
    path = write(tmp_path / "a.txt", ["once"])
    assert cached_sequences(path, "x", lambda _: [[1, 2], [], [3]])[2].tolist() == [3]
    moved = write(tmp_path / "b.txt", ["once"])
    assert [s.tolist() for s in cached_sequences(moved, "x", lambda _: [[9]])] == [[1, 2], [], [3]]
    assert len(cached_sequences(path, "y", lambda _: [[9]])) == 1
    assert len(cached_sequences(write(tmp_path / "a.txt", ["edited"]), "x", lambda _: [[9]])) == 1


def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, monkeypatch):
    path = write(tmp_path / "a.txt", ["a"])
    monkeypatch.setenv("DISTSESS_CACHE", f"{path}/below")  # unlike a mode, this also stops root
    with pytest.raises(InputError, match=r"cannot write the cache in .*below.*DISTSESS_CACHE"):
        cached_sequences(path, "x", lambda _: [[1, 2]])


def test_a_user_without_a_home_is_told_of_the_caches_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("DISTSESS_CACHE")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("os.getuid", lambda: 1_234_567_890)  # as a container's may be
    path = write(tmp_path / "a.txt", ["a"])
    with pytest.raises(InputError, match="no home for the cache; set DISTSESS_CACHE"):
        cached_sequences(path, "x", lambda _: [[1, 2]])
    monkeypatch.setenv("DISTSESS_CACHE", str(tmp_path / "cache"))
    assert cached_sequences(path, "x", lambda _: [[1, 2]])[0].tolist() == [1, 2]


@pytest.mark.slow
def test_a_large_corpus_is_neither_held_nor_pickled(numbered):
    tracemalloc.start()
    mixture = Mixture([Corpus(numbered(50_000), 0.5)])
    copy = pickle.loads(pickled := cloudpickle.dumps(mixture))
    assert copy[123].tokens.tolist() == mixture[123].tokens.tolist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(pickled) < 3000
    assert peak < 400_000  # the cache is twice this, and hashing a file takes 260 kB
