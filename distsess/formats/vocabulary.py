"""The words of a language model, their classes, and the files that list them."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from distsess.cache import name_of
from distsess.errors import InputError
from distsess.formats.text import read_text, split_words

START, END, UNKNOWN = SPECIAL = ("<s>", "</s>", "<unk>")

Format = Literal["words", "classes", "srilm-classes"]
_FIELDS = {
    "words": ("word",),
    "classes": ("word", "class"),
    "srilm-classes": ("class", "probability", "word"),
}


class Membership(NamedTuple):
    group: Hashable
    share: float | None = None
    """In proportion to the word's probability within its class. None takes its training count."""


@dataclass(frozen=True)
class Vocabulary:
    """Lists by word id. Classes are numbered from the most frequent, as an adaptive softmax needs.

    Where every word is alone in its class, the two ids are the same.
    """

    words: list[str]
    counts: list[int]
    classes: list[int]
    probabilities: list[float]
    """Of each word within its class."""

    @classmethod
    def fit(cls, members: Mapping[str, Membership], counts: Mapping[str, int]) -> Self:
        """Adds the special tokens to `members`. Every other word in `counts` is `<unk>`."""
        members = {**{word: Membership((word,)) for word in SPECIAL}, **members}
        known: Counter[str] = Counter()
        for word, count in counts.items():
            known[word if word in members else UNKNOWN] += count
        by_group = defaultdict(list)
        for word in sorted(members):
            by_group[members[word].group].append(word)
        groups = sorted(by_group.values(), key=lambda group: -sum(known[word] for word in group))

        probabilities = []
        for group in groups:
            given = [members[word].share for word in group]
            shares = [known[w] if s is None else s for w, s in zip(group, given, strict=True)]
            total = sum(shares)
            probabilities += [share / total if total else 1 / len(group) for share in shares]
        words = [word for group in groups for word in group]
        classes = [number for number, group in enumerate(groups) for _ in group]
        return cls(words, [known[word] for word in words], classes, probabilities)

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}

    @cached_property
    def fingerprint(self) -> str:
        return name_of(self.words)

    @cached_property
    def possible(self) -> np.ndarray:
        return np.array(self.probabilities) > 0

    @property
    def class_count(self) -> int:
        return self.classes[-1] + 1

    def class_priors(self) -> np.ndarray:
        """Each class's share of the training text. One is added, so that none is impossible."""
        counts = np.bincount(self.classes, self.counts) + 1
        return np.asarray(counts / counts.sum())

    def encode(self, sentence: str) -> list[int]:
        """Word ids between `<s>` and `</s>`, which are added unless they are there."""
        ids, unknown = self.ids, self.ids[UNKNOWN]
        words = split_words(sentence)
        if words[:1] != [START]:
            words.insert(0, START)
        if words[-1] != END:
            words.append(END)
        return [ids.get(word, unknown) for word in words]


def frequent_words(
    counts: Mapping[str, int], max_size: int | None, min_count: int, classes: int | None
) -> dict[str, Membership]:
    """The most frequent words, dealt in turn to `classes` from the rarest up if that is given."""
    words = [word for word, count in counts.items() if count >= min_count and word not in SPECIAL]
    kept = sorted(words, key=lambda word: (-counts[word], word))[:max_size]
    return {word: Membership(i % (classes or len(kept))) for i, word in enumerate(reversed(kept))}


def read_vocabulary(uri: str, format: Format, encoding: str) -> dict[str, Membership]:
    names = _FIELDS[format]
    members: dict[str, Membership] = {}
    first_lines: dict[str, int] = {}
    for number, line in enumerate(read_text(uri, encoding), 1):
        if not (values := split_words(line)):
            continue
        place = f"{uri}, line {number}"
        if len(values) != len(names):
            raise InputError(
                f"{place}: found {len(values)} field(s) where a line in the {format} format is "
                f"'{' '.join(names)}'; is task.vocabulary.format right?"
            )
        fields = dict(zip(names, values, strict=True))
        word = fields["word"]
        if first_lines.setdefault(word, number) != number:
            raise InputError(f"{place}: {word!r} is already on line {first_lines[word]}")
        members[word] = _membership(fields, format, place)
    if not members:
        raise InputError(f"{uri}: the file lists no words")
    return members


def _membership(fields: Mapping[str, str], format: Format, place: str) -> Membership:
    if format == "words":
        return Membership(fields["word"])
    name = "class" if format == "classes" else "probability"
    try:
        if format == "classes":
            return Membership(int(fields[name]))
        if 0 <= (share := float(fields[name])) < math.inf:
            return Membership(fields["class"], share)
    except ValueError:
        pass
    expected = "a whole number" if format == "classes" else "a number such as 0.25"
    raise InputError(f"{place}: expected {expected} as the {name} (got {fields[name][:80]!r})")
