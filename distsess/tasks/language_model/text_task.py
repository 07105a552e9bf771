"""What `language_model` and `causal_lm` share: their text files, splits and perplexity."""

import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from distsess import __version__
from distsess.config.sections import NonNegative, Positive, Section
from distsess.control.sums import Sum
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.formats import corpus_checks
from distsess.formats.inventory import Inventory
from distsess.formats.lines import Encoding, extension
from distsess.formats.shards import Shard
from distsess.formats.source import MAX_NAME
from distsess.formats.text_cache import Sequences, tokenise, tokenising
from distsess.formats.text_mixture import Corpus, Mixture, Sample
from distsess.tasks.protocols import Columns

_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 500_000

T = TypeVar("T")
Use = Literal["train", "score", "predict"]
"""Training and validation take pieces, scoring whole texts, and prediction blank lines too."""


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


File = Annotated[str, Field(min_length=1, max_length=MAX_NAME), BeforeValidator(_as_text)]
Files = File | Annotated[list[File], Field(min_length=1)]


class TrainingFile(Section):
    path: File
    """A file, or a folder or glob of shards."""
    fraction: Annotated[NonNegative, Field(le=1000)] = 1.0
    """The share of its sequences that each epoch draws afresh. More than 1 repeats them."""
    weight: Positive = 1.0
    """Multiplies the training loss of its tokens."""


class TextOptions(Section):
    train: Annotated[list[TrainingFile], Field(min_length=1)]
    """A file, folder or glob, or a list of those and of `{path, fraction, weight}`."""
    validation: Files | None = None
    """The text that picks the candidate. It is cut as the training text is."""
    test: Files | None = None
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
    inventory: Inventory | None = None

    @abstractmethod
    def sequences(self, path: str, use: Use, counts: Counter[str]) -> Iterator[Sequence[int]]:
        """The samples in one shard, as 32-bit integers. What is worth telling goes in `counts`."""

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """The token ids of each text, markers included."""

    @abstractmethod
    def cache_key(self, path: str) -> Any:
        """Whatever `sequences` depends on beside the file's content, kind and encoding, as JSON."""

    def files(self) -> list[str]:
        return [file.path for file in self.options.train] + self._held_out()

    def take_inventory(self) -> None:
        self.inventory = Inventory()
        trained = {file.path: self.shards(file.path) for file in self.options.train}
        for entry in self._held_out():
            corpus_checks.mention_overlap(entry, self.shards(entry), trained)

    def shards(self, entry: str) -> list[Shard]:
        return (self.inventory or Inventory()).shards(entry)

    def dataset(self, split: str) -> Mixture | None:
        options, inventory = self.options, self.inventory or Inventory()
        if split == "train":
            opened = self._open([file.path for file in options.train], "train", inventory)
            corpora = [
                Corpus(sequences, file.fraction, file.weight)
                for sequences, file in zip(opened, options.train, strict=True)
            ]
            if not any(corpus.size for corpus in corpora):
                raise InputError("task.train: these fractions leave no sequence in an epoch")
            return Mixture(corpora, self.seed)
        if split == "validation" and options.validation:
            return self._whole(options.validation, "train", inventory)
        if split == "test" and options.test:
            return self._whole(options.test, "score", inventory)
        return None

    def read(self, path: str) -> Mixture:
        return self._whole(path, "score", Inventory())

    def read_for_prediction(self, path: str) -> Mixture:
        """A blank line is the empty text, so that predictions line up with the file."""
        return self._whole(path, "predict", Inventory())

    def serving_example(self) -> Columns:
        return {"text": ["a"]}

    def serving_dataset(self, columns: Columns) -> list[Sample]:
        texts = [text.strip() if isinstance(text, str) else "" for text in columns["text"]]
        return [Sample(np.array(ids), 1.0) for ids in self.encode(texts)]

    def lengths(self, dataset: Mixture, indices: Sequence[int]) -> list[int]:
        return [length - 1 for length in dataset.lengths(indices)]

    def summarize(self, sums: Mapping[str, Sum]) -> dict[str, float]:
        loss = sums["loss"].mean
        try:
            return {"loss": loss, "perplexity": math.exp(loss)}
        except OverflowError:
            return {"loss": loss, "perplexity": math.inf}

    def _held_out(self) -> list[str]:
        return [*_listed(self.options.validation), *_listed(self.options.test)]

    def _whole(self, paths: str | Sequence[str], use: Use, inventory: Inventory) -> Mixture:
        return Mixture(list(map(Corpus, self._open(_listed(paths), use, inventory))))

    def _open(self, entries: list[str], use: Use, inventory: Inventory) -> list[Sequences]:
        """Those of one split, whose shards are tokenised side by side."""
        shared = [__version__, type(self).__qualname__, self.options.encoding, use]
        conversions = [
            tokenising(
                shard,
                [self.cache_key(shard.uri), extension(shard.uri), *shared],
                partial(self.sequences, shard.uri, use),
            )
            for entry in entries
            for shard in inventory.shards(entry)
        ]
        tokenised = tokenise(conversions, "Tokenising")
        corpus_checks.refuse_if_empty(entries, tokenised)
        if inventory.note_tokens(tokenised, use):  # else this is a worker, and the driver has told
            corpus_checks.mention_empty(entries, tokenised)
            corpus_checks.mention_copies(entries, tokenised)
        rest = iter(tokenised)
        return [Sequences(list(islice(rest, len(inventory.shards(entry))))) for entry in entries]


def _listed(paths: str | Sequence[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else list(paths or ())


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
