"""The arguments of the `language_model` task."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from distsess.control.sections import Count, Fraction, NonNegative, Positive, Section
from distsess.data.text import Encoding
from distsess.data.vocabulary import Format


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


File = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]


class TrainingFile(Section):
    path: File
    """A text file, gzipped if its name ends in `.gz`."""
    fraction: Annotated[NonNegative, Field(le=1000)] = 1.0
    """The share of its sequences that each epoch draws afresh. More than 1 repeats them."""
    weight: Positive = 1.0
    """Multiplies the training loss of its words."""


class VocabularyOptions(Section):
    path: File | None = None
    """A file that lists the words. Null takes them from the training text."""
    format: Format = "words"
    """A line of that file is `word`, `word class-number` or `class-name probability word`."""
    max_size: Count | None = None
    """Keep only this many of the most frequent words, beside `<s>`, `</s>` and `<unk>`."""
    min_count: Count = 1
    """Keep only words that occur at least this often."""
    classes: Count | None = None
    """Deal the words to this many classes by frequency, and predict the class."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.path and (self.max_size or self.classes or self.min_count > 1):
            raise ValueError("max_size, min_count and classes do not apply to a file's words")
        if not self.path and self.format != "words":
            raise ValueError("format describes a file, so give its path too")
        return self


class ModelOptions(Section):
    type: Literal["lstm", "gru", "transformer"] = "lstm"
    """The layers between the embedding and the output."""
    embedding: Count = 100
    """The size of a word's vector."""
    hidden: Count = 256
    """The width of each layer."""
    layers: Count = 1
    """How many layers."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0.0
    """Applied to the embedding and to each layer's output."""
    tie_weights: bool = False
    """Use the embedding as the output layer, after a projection if `hidden` is another size."""
    heads: Count = 4
    """A transformer's attention heads."""
    context: Count = 128
    """How many tokens each layer of a transformer attends to."""
    adaptive_cutoffs: list[Count] = Field(default_factory=list)
    """Use an adaptive softmax whose clusters begin at these ranks, such as `[2000, 10000]`."""
    init_std: Positive | None = None
    """Draw every initial matrix from a normal distribution this wide, with zero biases."""

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        cutoffs = self.adaptive_cutoffs
        if self.type == "transformer" and self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        if cutoffs != sorted(set(cutoffs)):
            raise ValueError("adaptive_cutoffs must rise")
        if cutoffs and self.tie_weights:
            raise ValueError("an adaptive softmax has no output matrix for tie_weights to share")
        if self.hidden < 4 ** len(cutoffs):
            raise ValueError("each adaptive cluster is 4 times narrower: raise hidden or use fewer")
        return self


class Options(Section):
    train: Annotated[list[TrainingFile], Field(min_length=1)]
    """A text file with one sentence a line, or a list of paths and `{path, fraction, weight}`."""
    validation: File | None = None
    """The text that picks the candidate. It is cut as the training text is."""
    test: File | None = None
    """The text that the candidate is scored on at the end, in whole sentences."""
    encoding: Encoding = "utf-8"
    """The encoding of every text and vocabulary file."""
    sequence_length: Annotated[Count, Field(ge=2)] | None = 100
    """Cut training sentences into pieces of this many tokens, markers included. Null never cuts."""
    exclude_unk: bool = False
    """Leave `<unk>` targets out of the loss and the perplexity."""
    vocabulary: VocabularyOptions = Field(default_factory=VocabularyOptions)
    model: ModelOptions = Field(default_factory=ModelOptions)

    @field_validator("train", mode="before")
    @classmethod
    def _accept_bare_paths(cls, train: Any) -> Any:
        entries = train if isinstance(train, list | tuple) else [train]
        return [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]
