"""What `language_model` and `causal_lm` share: their text files, splits and perplexity."""

import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from distsess.config.sections import NonNegative, Positive, Section
from distsess.control.sums import Sum
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.formats.lines import Encoding, extension
from distsess.formats.source import MAX_NAME
from distsess.formats.text_cache import Sequences, cached_sequences
from distsess.formats.text_mixture import Corpus, Mixture, Sample
from distsess.tasks.protocols import Columns

_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 500_000

T = TypeVar("T")
Use = Literal["train", "score", "predict"]
"""Training and validation take pieces, scoring whole texts, and prediction blank lines too."""


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


File = Annotated[str, Field(min_length=1, max_length=MAX_NAME), BeforeValidator(_as_text)]


class TrainingFile(Section):
    path: File
    """A text file, gzipped if its name ends in `.gz`."""
    fraction: Annotated[NonNegative, Field(le=1000)] = 1.0
    """The share of its sequences that each epoch draws afresh. More than 1 repeats them."""
    weight: Positive = 1.0
    """Multiplies the training loss of its tokens."""


class TextOptions(Section):
    train: Annotated[list[TrainingFile], Field(min_length=1)]
    """A file with one text a line, or a list of paths and `{path, fraction, weight}`."""
    validation: File | None = None
    """The text that picks the candidate. It is cut as the training text is."""
    test: File | None = None
    """The text that the candidate is scored on at the end."""
    encoding: Encoding = "utf-8"
    """The encoding of every input file."""

    @field_validator("train", mode="before")
    @classmethod
    def _accept_bare_paths(cls, train: Any) -> Any:
        entries = train if isinstance(train, list | tuple) else [train]
        return [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]


class TextTask(Task):
    options: TextOptions
    serving_types: ClassVar = {"text": "string"}

    @abstractmethod
    def sequences(self, path: str, use: Use, counts: Counter[str]) -> Iterator[Sequence[int]]:
        """The samples in a file, as 32-bit integers. What is worth telling goes in `counts`."""

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """The token ids of each text, markers included."""

    @abstractmethod
    def cache_key(self, path: str) -> Any:
        """Whatever `sequences` depends on beside the file's content, kind and encoding, as JSON."""

    def files(self) -> list[str]:
        others = [self.options.validation, self.options.test]
        return [file.path for file in self.options.train] + [path for path in others if path]

    def dataset(self, split: str) -> Mixture | None:
        options = self.options
        if split == "train":
            corpora = [
                Corpus(self._open(f.path, "train"), f.fraction, f.weight) for f in options.train
            ]
            if not any(corpus.size for corpus in corpora):
                raise InputError("task.train: these fractions leave no sequence in an epoch")
            return Mixture(corpora, self.seed)
        if split == "validation" and options.validation:
            return Mixture([Corpus(self._open(options.validation, "train"))])
        if split == "test" and options.test:
            return self.read(options.test)
        return None

    def read(self, path: str) -> Mixture:
        return Mixture([Corpus(self._open(path, "score"))])

    def read_for_prediction(self, path: str) -> Mixture:
        """A blank line is the empty text, so that predictions line up with the file."""
        return Mixture([Corpus(self._open(path, "predict"))])

    def serving_example(self) -> Columns:
        return {"text": ["a"]}

    def serving_dataset(self, columns: Columns) -> list[Sample]:
        texts = [text.strip() if isinstance(text, str) else "" for text in columns["text"]]
        return [Sample(np.array(ids), 1.0) for ids in self.encode(texts)]

    def lengths(self, dataset: Mixture, indices: Sequence[int]) -> list[int]:
        return [len(sample.tokens) - 1 for sample in dataset.__getitems__(indices)]

    def summarize(self, sums: Mapping[str, Sum]) -> dict[str, float]:
        loss = sums["loss"].mean
        try:
            return {"loss": loss, "perplexity": math.exp(loss)}
        except OverflowError:
            return {"loss": loss, "perplexity": math.inf}

    def _open(self, path: str, use: Use) -> Sequences:
        cache_key = [self.cache_key(path), self.options.encoding, extension(path), use]
        return cached_sequences(path, cache_key, partial(self.sequences, path, use))


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """As many as are worth tokenising at once. `size_of` gives an item's characters."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == _TEXTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
