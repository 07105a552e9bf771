"""Absurd sizes and names in the arguments of built-in tasks."""

import pytest

from distsess.errors import InputError
from distsess.formats import memory
from distsess.tasks.causal_lm import CausalLM
from distsess.tasks.dssm import Dssm
from distsess.tasks.language_model import LanguageModel
from distsess.tasks.tabular import Tabular
from tests.support.tables import saved

LONG = "x" * 10**7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "key", "arguments"),
    [
        (Tabular, "target", {"target": LONG}),
        (Tabular, "train", {"target": "y", "train": LONG}),
        (Tabular, "ignore", {"target": "y", "ignore": [LONG]}),
        (Tabular, "factory", {"target": "y", "factory": LONG}),
        (Tabular, "layers", {"target": "y", "layers": "2:" + "9" * 10**6}),
        (Dssm, "negatives", {"negatives": 10**18}),
        (Dssm, "reader.header", {"reader": {"header": [LONG]}}),
        (Dssm, "reader.encoding", {"reader": {"encoding": LONG}}),
        (Dssm, "reader.dimensions", {"reader": {"dimensions": {"query": 10**18}}}),
        (LanguageModel, "vocabulary.path", {"vocabulary": {"path": LONG}}),
        (LanguageModel, "model.layers", {"model": {"layers": 10**18}}),
        (LanguageModel, "sequence_length", {"sequence_length": 10**30}),
        (CausalLM, "model", {"model": LONG}),
        (CausalLM, "field", {"model": "m", "field": LONG}),
    ],
)
def test_an_absurd_argument_is_refused_in_a_few_words(task, key, arguments):
    with pytest.raises(InputError, match=f"task.{key}") as raised:
        task(**{"train": "t.csv"} | arguments)
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        (Tabular, {"target": "y", "layers": [60_000, 60_000]}),
        (LanguageModel, {"model": {"hidden": 30_000}}),
    ],
)
def test_a_network_too_large_for_memory_is_refused(tmp_path, monkeypatch, task, arguments):
    monkeypatch.setattr(memory, "free_memory", lambda: 10**9)
    built = task(train=saved(tmp_path / "t.csv", "x,y\n" + "1,a\n2,b\n" * 5), **arguments)
    built.prepare()
    with pytest.raises(InputError, match=r"parameters needs 14,... MB of memory, and 1,000 MB is"):
        built.model()
