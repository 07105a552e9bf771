"""Small corpora and models for the language-modelling tests."""

import random

import torch

from distsess.formats import text
from distsess.formats.shards import list_shards
from distsess.formats.text import read_rows
from distsess.formats.text_cache import Sequences, tokenise, tokenising
from distsess.tasks.causal_lm.rows import text_in
from distsess.tasks.language_model import LanguageModel

SUBJECTS = ["the cat", "a dog", "the café owner", "猫"]
PREDICATES = ["sleeps", "eats the fish", "sees a dog and runs to the old house"]


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [f"{draw.choice(SUBJECTS)} {draw.choice(PREDICATES)}" for _ in range(count)]


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def cached_sequences(path, key, sequences):
    return Sequences(tokenise([tokenising(s, key, sequences) for s in list_shards(path)], "Test"))


def count_words(path, encoding):
    return text.count_words(list_shards(path), encoding)


def prepared(train, model=None, **arguments):
    """A task and its untrained float64 model, in evaluation mode."""
    task = LanguageModel(
        train=train, model={"embedding": 8, "hidden": 16, **(model or {})}, **arguments
    )
    task.prepare()
    torch.manual_seed(0)
    return task, task.model().double().eval()


def whole(task, dataset):
    return task.collate(dataset.__getitems__(range(len(dataset))))


def read_documents(path, encoding, field):
    return (text_in(row, field) for row in read_rows(path, encoding, [field]))
