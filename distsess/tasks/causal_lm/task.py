"""Joins files of texts or chats and a Hugging Face model into a Task."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from distsess.config.sections import parse_section
from distsess.control.sums import Sum
from distsess.engine.outline import outline, with_stand_ins
from distsess.errors import InputError
from distsess.formats.text import read_rows
from distsess.formats.text_mixture import Mixture, Sample
from distsess.tasks.assets import FromAsset
from distsess.tasks.causal_lm.attention import attend_by_document
from distsess.tasks.causal_lm.batch import PaddedTexts, lay_out
from distsess.tasks.causal_lm.lora import merged, with_adapter
from distsess.tasks.causal_lm.loss import Losses, losses_of
from distsess.tasks.causal_lm.options import Options
from distsess.tasks.causal_lm.packing import check_keeps_apart, packed
from distsess.tasks.causal_lm.pretrained import (
    Description,
    describe,
    has_changed,
    identify,
    installed,
    load_pretrained,
    stop_also_at,
)
from distsess.tasks.causal_lm.rows import CHAT_COLUMNS
from distsess.tasks.causal_lm.samples import Encoder
from distsess.tasks.language_model.text_task import TextTask, Use

logger = logging.getLogger("distsess")

_COUNTS = ("texts", "chats", "cut", "answer_tokens_cut", "no_answer")


class CausalLM(TextTask):
    options: Options
    _description = FromAsset("description", Description)

    def __init__(self, **arguments: Any) -> None:
        self.options = parse_section(Options, arguments, "task")
        self.serving_packages = ("transformers", "peft") if self.options.lora else ("transformers",)
        self._spares_frozen_weights = type(self) is CausalLM  # a subclass may do anything
        self._prepared = False
        self._mentioned: set[str] = set()
        for package in self.serving_packages:
            installed(package)

    @property
    def tokenizer(self) -> Any:
        return self._description.tokenizer

    def prepare(self) -> None:
        self._prepared = True
        name = self.options.model
        if "description" not in self.assets:
            self.assets |= {"description": describe(name), "rules": 2}
            self.assets |= {"base": identify(name)} if self.options.lora else {}
        elif (base := self.assets.get("base")) and Path(base["name"]) != Path(name).expanduser():
            logger.warning(
                "task.model gives only the model's shape: its tokenizer, and the base that the "
                f"adapter belongs to, stay those of {base['name']}"
            )
        if self.options.pack:
            model = with_stand_ins(outline(self._description.untrained_model), torch.device("cpu"))
            attend_by_document(model)
            check_keeps_apart(model, self._encoder.window)

    def defaults(self) -> Mapping[str, Any]:
        rate = 2e-4 if self.options.lora else 5e-4 if self.options.from_scratch else 5e-5
        return {
            "batch": {"size": 8},
            "optimizer": {"name": "adamw", "lr": rate, "clip_norm": 1.0},
            "validation": {"metric": "perplexity", "readings": 1, "patience": 0},
            "stop": {"max_epochs": 3},
        }

    def _one_epoch_defaults(self, train: Any) -> Mapping[str, Any]:
        """Data that is read once cannot be overfitted, so a worse reading is only noise."""
        has_chats = isinstance(train, Mixture) and train.counts["chats"]
        wanted = has_chats or self.options.lora or self.options.pack
        return {"validation": {"patience": None}} if wanted else {}

    def model(self) -> Any:
        """A run that is being loaded is not prepared, and brings its own weights."""
        options, training = self.options, self._prepared
        if training and not options.from_scratch:
            model = load_pretrained(options.model)
        else:
            model = self._description.untrained_model()
        if training and options.pack:
            attend_by_document(model)
        if training and options.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                kind = model.config.model_type
                raise InputError(f"task.gradient_checkpointing: {kind} has none; set it to false")
            enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        if not options.lora:
            return model
        base = self.assets.get("base") or {"name": options.model, "revision": None}
        return with_adapter(model, options.lora, base, training)

    def dataset(self, split: str) -> Mixture | None:
        dataset = super().dataset(split)
        if dataset and split not in self._mentioned:  # workers get the task after the driver has
            self._mentioned.add(split)
            _mention_losses(split, dataset.counts, self._encoder.window)
        return dataset

    def sequences(self, path: str, use: Use, counts: Counter[str]) -> Iterator[Any]:
        options, encoder = self.options, self._encoder
        rows = read_rows(path, options.encoding, [options.field, *CHAT_COLUMNS])
        samples = encoder.samples(rows, options.field, use, counts, self.encode)
        is_packed = options.pack and use == "train"
        return packed(samples, encoder.window, counts) if is_packed else samples

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._encoder.texts(texts)

    def cache_key(self, path: str) -> Any:
        options, model = self.options, self._description.folder.name
        libraries = [installed(name).__version__ for name in ("transformers", "tokenizers")]
        rules = [self._is_format_1, options.field, self._encoder.window, options.pack]
        return [model, *libraries, *rules]

    def explain_data(self, datasets: Mapping[str, Any]) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for split, dataset in datasets.items():
            if not isinstance(dataset, Mixture):  # a subclass's own
                continue
            if split == "train":
                facts["example"] = self._encoder.marked(dataset[0].tokens)
            counts = dataset.counts
            facts[split] = {key: counts[key] for key in (_COUNTS if counts["chats"] else ["texts"])}
            if counts["positions"]:
                facts[split]["full"] = round(counts["positions_used"] / counts["positions"], 4)
        return facts

    def collate(self, samples: Sequence[Sample]) -> PaddedTexts:
        return lay_out(samples, self._encoder.cut, reads_last=self._is_routed)

    def measure(self, model: Any, batch: PaddedTexts) -> dict[str, Sum]:
        losses, total, router = self._losses(model, batch)
        tokens = Sum(sum(batch.row_lengths), len(batch.lengths))
        sums = {"loss": Sum(total, len(losses)), "tokens": tokens}
        if router is not None:
            sums["router_loss"] = Sum(router * batch.weights.sum(), len(losses))
            sums["loss"] = Sum(total + sums["router_loss"].total, len(losses))
        return sums

    def summarize(self, sums: Mapping[str, Sum]) -> dict[str, float]:
        """The router's loss is no part of the perplexity."""
        if "router_loss" not in sums:
            return super().summarize(sums)
        loss, router = sums["loss"], sums["router_loss"]
        of_text = super().summarize({"loss": Sum(loss.total - router.total, loss.count)})
        return of_text | {"loss": loss.mean, "router_loss": router.mean}

    def predict(self, model: Any, batch: PaddedTexts) -> dict[str, Any]:
        """Natural logarithms, the end token included."""
        by_token = (-self._losses(model, batch).tokens).detach().double().cpu().split(batch.lengths)
        return {
            "log_probability": [float(text.sum()) for text in by_token],
            "targets": batch.lengths,
            "token_log_probabilities": [text.tolist() for text in by_token],
        }

    def continue_text(self, model: Any, prefix: str, temperature: float, max_length: int) -> str:
        ids, ends = self._encoder.prefix(prefix), [self.tokenizer.eos_token_id]
        drawn = self._drawn(model, "--prefix", ids, ends, temperature, max_length)
        return str(self.tokenizer.decode(ids + drawn, skip_special_tokens=True))

    def answer_prompt(self, model: Any, prompt: str, temperature: float, max_length: int) -> str:
        drawn = self._drawn(
            model, "--prompt", *self._encoder.prompt(prompt), temperature, max_length
        )
        return str(self.tokenizer.decode(drawn, skip_special_tokens=True))

    def _drawn(
        self, model: Any, flag: str, ids: list[int], ends: list[int], temperature: float, most: int
    ) -> list[int]:
        positions = self._description.positions
        if (room := positions - len(ids)) < 1:
            raise InputError(f"{flag}: it fills the model's {positions} positions")
        drawing = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        inputs = torch.tensor([ids], device=model.device)
        [whole] = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(most, room),
            eos_token_id=ends,
            pad_token_id=ends[0],
            do_sample=bool(temperature),
            **drawing,
        )
        return [token for token in whole[len(ids) :].tolist() if token not in ends]

    def export_huggingface(self, model: Any, folder: Path, weights: Any = None) -> None:
        """Writes what `from_pretrained` loads, for the model and for its tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        self._description.write(folder)
        if self.options.lora:
            model, weights = merged(model, weights)
        model.save_pretrained(folder, state_dict=weights)
        if not self._is_format_1:
            stop_also_at(self._encoder.end_of_answers, folder)

    def export_peft(self, model: Any, folder: Path, weights: Mapping[str, Any]) -> None:
        if not self.options.lora:
            raise InputError("--format peft: this run has no task.lora; use --format huggingface")
        if not (base := self.assets.get("base")) or has_changed(base):
            raise InputError(
                "--format peft: task.model does not hold the weights that this adapter was "
                "trained on. --format huggingface merges it with those, which the run has."
            )
        self.tokenizer.save_pretrained(folder)
        adapter = {name: weights[name] for name in weights if ".lora_" in name}
        # By default peft asks the hub whether the vocabulary has grown.
        model.save_pretrained(folder, state_dict=adapter, save_embedding_layers=False)

    def _losses(self, model: Any, batch: PaddedTexts) -> Losses:
        plain = model.get_base_model() if self.options.lora else model
        return losses_of(plain, batch, self._is_routed, whole=self._is_format_1)

    @property
    def _is_format_1(self) -> bool:
        """Such a run keeps its start and end tokens and its loss, to the bit."""
        return "rules" not in self.assets

    @property
    def _is_routed(self) -> bool:
        return self._description.is_routed and not self._is_format_1

    @property
    def _encoder(self) -> Encoder:
        window = min(self.options.sequence_length, self._description.positions)
        return Encoder(self._description, window, always_marks=self._is_format_1)


def _mention_losses(split: str, counts: Counter[str], window: int) -> None:
    warn, chats = logger.warning, f"{counts['chats']:,} {split} chats"
    if counts["chats_as_text"]:
        warn(
            f"{counts['chats_as_text']:,} {split} rows hold a chat as well as task.field, so all "
            "of that text is trained on. To train on answers alone, set task.field to another name."
        )
    if counts["cut"]:
        warn(
            f"{counts['cut']:,} of {chats} are cut at {window:,} tokens, which loses "
            f"{counts['answer_tokens_cut']:,} tokens of answers. Raise task.sequence_length."
        )
    if counts["no_answer"]:
        warn(
            f"{counts['no_answer']:,} of {chats} are left out, since no message with the role "
            f"'assistant' begins in their first {window:,} tokens"
        )
