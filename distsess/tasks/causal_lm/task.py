"""Joins text files and a Hugging Face model into a Task."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field

from distsess.config.sections import Count, parse_section
from distsess.control.sums import Sum
from distsess.errors import InputError
from distsess.formats.source import MAX_NAME
from distsess.formats.text import composed, read_rows
from distsess.formats.text_mixture import Sample
from distsess.tasks.assets import FromAsset
from distsess.tasks.causal_lm.batch import PaddedTexts, lay_out, token_losses
from distsess.tasks.causal_lm.pretrained import Description, describe, library, load_pretrained
from distsess.tasks.causal_lm.rows import text_in
from distsess.tasks.language_model.text_task import File, TextOptions, TextTask, Use, in_batches


class Options(TextOptions):
    model: File
    """A name on the Hugging Face hub, or a folder that `save_pretrained` wrote."""
    field: Annotated[str, Field(min_length=1, max_length=MAX_NAME)] = "text"
    """The key that holds the text in files named `.jsonl`, `.ndjson` or `.json`."""
    sequence_length: Count = 512
    """The most tokens that the model reads at once, or its own limit if that is lower."""


class CausalLM(TextTask):
    options: Options
    serving_packages = ("transformers",)
    _description = FromAsset("description", Description)

    def __init__(self, **arguments: Any) -> None:
        self.options = parse_section(Options, arguments, "task")
        self._prepared = False
        library()

    @property
    def tokenizer(self) -> Any:
        return self._description.tokenizer

    def prepare(self) -> None:
        self._prepared = True
        if "description" not in self.assets:
            self.assets["description"] = describe(self.options.model)

    def defaults(self) -> Mapping[str, Any]:
        return {
            "batch": {"size": 8},
            "optimizer": {"name": "adamw", "lr": 5e-5, "clip_norm": 1.0},
            "validation": {"metric": "perplexity", "readings": 1, "patience": 0},
            "stop": {"max_epochs": 3},
        }

    def model(self) -> Any:
        """A run that is being loaded is not prepared, and brings its own weights."""
        if self._prepared:
            return load_pretrained(self.options.model)
        return self._description.untrained_model()

    def sequences(self, path: str, use: Use, counts: Counter[str]) -> Iterator[Sequence[int]]:
        texts = (text for text in self.texts(path) if text or use == "predict")
        for some in in_batches(texts, len):
            for ids in self.encode(some):
                yield from self.cut(ids) if use == "train" else [ids]

    def texts(self, path: str) -> Iterator[str]:
        field = self.options.field
        return (text_in(row, field) for row in read_rows(path, self.options.encoding, [field]))

    def encode(self, texts: list[str]) -> list[list[int]]:
        start, end = self._description.markers
        found = self.tokenizer(list(map(composed, texts)), add_special_tokens=False, verbose=False)
        return [[start, *ids, end] for ids in found["input_ids"]]

    def cut(self, ids: Sequence[int]) -> list[Sequence[int]]:
        """A piece starts with the last token of the one before, so each is a target just once."""
        window = self._window
        return [ids[start : start + window + 1] for start in range(0, len(ids) - 1, window)]

    def cache_key(self, path: str) -> Any:
        return [self._description.folder.name, self.options.field, self._window]

    def collate(self, samples: Sequence[Sample]) -> PaddedTexts:
        return lay_out(samples, self.cut)

    def measure(self, model: Any, batch: PaddedTexts) -> dict[str, Sum]:
        losses = token_losses(model, batch)
        return {"loss": Sum((losses * batch.weights).sum(), len(losses))}

    def predict(self, model: Any, batch: PaddedTexts) -> dict[str, Any]:
        """Natural logarithms, the end-of-text token included."""
        by_token = (-token_losses(model, batch)).detach().double().cpu().split(batch.lengths)
        return {
            "log_probability": [float(text.sum()) for text in by_token],
            "targets": batch.lengths,
            "token_log_probabilities": [text.tolist() for text in by_token],
        }

    def continue_text(self, model: Any, prefix: str, temperature: float, max_length: int) -> str:
        ids = torch.tensor(self.encode([prefix]), device=model.device)[:, :-1]
        positions = self._description.positions
        if (room := positions - ids.shape[1]) < 1:
            raise InputError(f"--prefix: it fills the model's {positions} positions")
        drawing = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        [drawn] = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(max_length, room),
            eos_token_id=self.tokenizer.eos_token_id,
            pad_token_id=self.tokenizer.eos_token_id,
            do_sample=bool(temperature),
            **drawing,
        )
        return str(self.tokenizer.decode(drawn, skip_special_tokens=True))

    def export_huggingface(self, model: Any, folder: Path, weights: Any = None) -> None:
        """Writes what `from_pretrained` loads, for the model and for its tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        self._description.write(folder)
        model.save_pretrained(folder, state_dict=weights)

    @property
    def _window(self) -> int:
        return min(self.options.sequence_length, self._description.positions)
