"""The arguments of the `language_model` task."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from distsess.config.sections import STORED_IF_SET, Count, Fraction, Positive, Section, Unused
from distsess.formats.vocabulary import Format
from distsess.tasks.language_model.text_task import File, TextOptions
from distsess.tasks.limits import MAX_LAYERS, Width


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
    embedding: Width = 100
    """The size of a word's vector."""
    hidden: Width = 256
    """The width of each layer."""
    layers: Annotated[Count, Field(le=MAX_LAYERS)] = 1
    """How many layers."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0.0
    """Applied to the embedding and to each layer's output."""
    word_dropout: Annotated[Fraction, Field(lt=1), STORED_IF_SET] = 0.0
    """The share of the vocabulary whose embeddings each micro-batch reads as zeros."""
    recurrent_dropout: Annotated[Fraction, Field(lt=1), STORED_IF_SET] = 0.0
    """The share of an LSTM's or GRU's hidden-to-hidden weights that each micro-batch leaves out."""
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

    def without_effect(self) -> Unused:
        if self.type != "transformer":
            yield ("heads", "context"), f"the model's type is {self.type}"
        else:
            yield ("recurrent_dropout",), "the model's type is transformer"


class Options(TextOptions):
    sequence_length: Annotated[Count, Field(ge=2)] | None = 100
    """Cut training sentences into pieces of this many tokens, markers included. Null never cuts."""
    exclude_unk: bool = False
    """Leave `<unk>` targets out of the loss and the perplexity."""
    vocabulary: VocabularyOptions = Field(default_factory=VocabularyOptions)
    model: ModelOptions = Field(default_factory=ModelOptions)
