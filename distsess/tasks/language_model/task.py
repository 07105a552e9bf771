"""Joins the text, the vocabulary and the network into a Task."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from distsess.config.sections import parse_section
from distsess.control.sums import Sum
from distsess.formats.text import count_words, read_text, split_words
from distsess.formats.text_mixture import Sample
from distsess.formats.vocabulary import (
    END,
    START,
    UNKNOWN,
    Vocabulary,
    frequent_words,
    read_vocabulary,
)
from distsess.tasks.assets import FromAsset
from distsess.tasks.language_model.batch import SegmentedSentences, lay_out
from distsess.tasks.language_model.bodies import State
from distsess.tasks.language_model.network import Network
from distsess.tasks.language_model.options import Options
from distsess.tasks.language_model.text_task import TextTask, Use, in_batches
from distsess.tasks.limits import check_parameters, check_room_for


class LanguageModel(TextTask):
    options: Options
    vocabulary = FromAsset("vocabulary", lambda stored: Vocabulary(**stored))

    def __init__(self, **arguments: Any) -> None:
        self.options = parse_section(Options, arguments, "task")
        self._parameters = 0

    def files(self) -> list[str]:
        listed = self.options.vocabulary.path
        return super().files() + ([listed] if listed else [])

    def prepare(self) -> None:
        if "vocabulary" in self.assets:
            return
        encoding, wanted = self.options.encoding, self.options.vocabulary
        listed = wanted.path and read_vocabulary(wanted.path, wanted.format, encoding)
        shards = [shard for file in self.options.train for shard in self.shards(file.path)]
        counts, sentences = count_words(shards, encoding)
        counts[START], counts[END] = 0, sentences  # as targets, whether written out or not
        members = listed or frequent_words(
            counts, wanted.max_size, wanted.min_count, wanted.classes
        )
        self.assets["vocabulary"] = asdict(Vocabulary.fit(members, counts))
        self._parameters = check_parameters(self.model, "task.model")

    def defaults(self) -> Mapping[str, Any]:
        return {
            "optimizer": {"name": "adamw", "lr": 3e-3, "weight_decay": 0.1, "clip_norm": 1.0},
            "validation": {"metric": "perplexity", "batch_size": 256, "patience": 0},
            "test": {"batch_size": 256},
        }

    def model(self) -> Network:
        check_room_for(self._parameters, "task.model")
        return Network(self.vocabulary, self.options.model)

    def sharded_blocks(self, model: Any) -> list[Any]:
        """It has none: the layers run once for each segment, and micro-batches differ in those."""
        return []

    def sequences(self, path: str, use: Use, counts: Counter[str]) -> Iterator[Sequence[int]]:
        texts = (text for text in self.texts(path) if text or use == "predict")
        for some in in_batches(texts, len):
            for ids in self.encode(some):
                yield from self.cut(ids) if use == "train" else [ids]

    def texts(self, path: str) -> Iterator[str]:
        return map(str.strip, read_text(path, self.options.encoding))

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(map(self.vocabulary.encode, texts))

    def cut(self, ids: Sequence[int]) -> list[Sequence[int]]:
        """Pieces with no overlap. A lone last token predicts nothing, and is dropped."""
        length = self.options.sequence_length or len(ids)
        return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]

    def cache_key(self, path: str) -> Any:
        return [self.vocabulary.fingerprint, self.options.sequence_length]

    def collate(self, samples: Sequence[Sample]) -> SegmentedSentences:
        return lay_out(samples, self._scored())

    def measure(self, model: Network, batch: SegmentedSentences) -> dict[str, Sum]:
        losses = model.losses(batch.segments)
        tokens = Sum(int(batch.lengths.sum()), len(batch.lengths))
        return {"loss": Sum((losses * batch.weights).sum(), len(losses)), "tokens": tokens}

    def predict(self, model: Network, batch: SegmentedSentences) -> dict[str, Any]:
        """Natural logarithms, `</s>` included. A word that is left out has NaN and adds nothing."""
        found = np.zeros(batch.lengths.sum())
        found[batch.places] = -model.losses(batch.segments).detach().double().cpu().numpy()
        scored = np.zeros(len(found), bool)
        scored[batch.places] = True
        starts = batch.lengths.cumsum() - batch.lengths
        by_word = np.split(np.where(scored, found, np.nan), starts[1:])
        return {
            "log_probability": np.add.reduceat(found, starts).tolist(),
            "targets": np.add.reduceat(scored, starts).tolist(),
            "word_log_probabilities": [sentence.tolist() for sentence in by_word],
        }

    @torch.no_grad()
    def continue_text(
        self, model: Network, prefix: str, temperature: float, max_length: int
    ) -> str:
        vocabulary = self.vocabulary
        barred = torch.from_numpy(~self._scored())
        barred[vocabulary.ids[START]] = True
        words = [word for word in split_words(prefix) if word != START]
        ids = vocabulary.encode(prefix)[:-1]
        state: State = ()
        for _ in range(max_length):
            inputs = torch.tensor(ids, device=model.embedding.weight.device)[:, None]
            log_probabilities, state = model.advance(inputs, state)
            scores = log_probabilities[-1, 0].double().cpu().masked_fill(barred, -torch.inf)
            if temperature:
                scores = ((scores - scores.max()) / temperature).softmax(0)
            ids = [int(scores.multinomial(1) if temperature else scores.argmax())]
            if vocabulary.words[ids[0]] == END:
                break
            words.append(vocabulary.words[ids[0]])
        return " ".join(words)

    def _scored(self) -> np.ndarray:
        """By word id. A word that is impossible in its class would make every total infinite."""
        scored = self.vocabulary.possible.copy()
        scored[self.vocabulary.ids[UNKNOWN]] &= not self.options.exclude_unk
        return scored
