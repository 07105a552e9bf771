"""The arguments of `causal_lm`."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from distsess.config.resuming import Free
from distsess.config.sections import Count
from distsess.formats.source import MAX_NAME
from distsess.tasks.causal_lm.lora import Lora
from distsess.tasks.language_model.text_task import File, TextOptions


class Options(TextOptions):
    model: File
    """A name on the Hugging Face hub, or a folder that `save_pretrained` wrote."""
    field: Annotated[str, Field(min_length=1, max_length=MAX_NAME)] = "text"
    """The key or column that holds the text in JSON Lines and Parquet."""
    sequence_length: Count = 512
    """The most tokens that the model reads at once, or its own limit if that is lower."""
    lora: Lora | None = None
    """Train an adapter and leave the model's own weights as they are. `true` takes the defaults."""
    pack: bool = False
    """Fill each sample to `sequence_length` with documents, which do not attend to each other."""
    gradient_checkpointing: Free[bool] = False
    """Compute each layer's activations again in the backward pass, to save memory. It changes no
    result, and may change on resume."""
    from_scratch: bool = False
    """Take the model's configuration and tokenizer, with fresh weights."""

    @field_validator("lora", mode="before")
    @classmethod
    def _accept_a_flag(cls, lora: Any) -> Any:
        return {True: {}, False: None}[lora] if isinstance(lora, bool) else lora

    @model_validator(mode="after")
    def _has_something_to_adapt(self) -> Self:
        if self.lora and self.from_scratch:
            raise ValueError("lora adapts trained weights, and from_scratch leaves none; drop one")
        return self
