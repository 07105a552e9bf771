"""Hugging Face models, and the small files that let a run rebuild one with no hub or folder."""

import hashlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from distsess import cache, files
from distsess.errors import InputError, how_to_install

# Maps bytes to characters one to one, so that a binary tokenizer model fits in JSON too.
_BYTES = "latin-1"
_NAMES_OF_THE_LIMIT = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def installed(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise InputError(
            f"causal_lm needs the {package} package: pip install 'distsess[causal-lm]'"
            + how_to_install()
        ) from None


def library() -> Any:
    transformers = installed("transformers")
    transformers.logging.disable_progress_bar()
    return transformers


def describe(name: str) -> dict[str, str]:
    """The content of a model's configuration and tokenizer files, by file name."""
    hf = library()
    with _loading(name) as source, tempfile.TemporaryDirectory() as folder:
        config = hf.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # An encoder would load too, and learn to copy the token that it is asked to predict.
        encoder = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING
        if encoder and not getattr(config, "is_decoder", False):
            raise ValueError(f"{config.model_type} is not a causal language model")
        tokenizer = hf.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if tokenizer.eos_token_id is None or not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("it needs a tokenizer that has an end-of-text token")
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with suppress(OSError):  # not every model has one
            hf.GenerationConfig.from_pretrained(source).save_pretrained(folder)
        saved = sorted(filter(Path.is_file, Path(folder).iterdir()))
        return {file.name: file.read_bytes().decode(_BYTES) for file in saved}


def identify(name: str) -> dict[str, str | None]:
    """Where a model's weights are, and their revision on the hub or their digest in a folder."""
    with _loading(name) as source:
        if Path(source).exists():
            return {"name": source, "revision": None, "digest": _digest_of_weights(source)}
        snapshot = Path(library().utils.cached_file(source, "config.json")).parent
        return {"name": source, "revision": snapshot.name, "digest": None}


def has_changed(identity: Mapping[str, Any]) -> bool:
    """A folder that is gone may only have moved."""
    is_there = identity["digest"] and Path(identity["name"]).exists()
    return bool(is_there and _digest_of_weights(identity["name"]) != identity["digest"])


def _digest_of_weights(folder: str) -> str:
    paths = sorted([*Path(folder).glob("*.safetensors"), *Path(folder).glob("pytorch_model*.bin")])
    return hashlib.sha256("".join(files.digest(str(path)) for path in paths).encode()).hexdigest()


def load_pretrained(name: str) -> Any:
    with _loading(name) as source:
        kind = library().AutoModelForCausalLM
        return kind.from_pretrained(source, dtype=torch.float32, trust_remote_code=False).train()


def stop_also_at(token: int | None, folder: Path) -> None:
    """A base model's own end of text is seldom what its chat template ends an answer with."""
    if token is not None and (folder / "generation_config.json").exists():
        config = library().GenerationConfig.from_pretrained(folder)
        ends = config.eos_token_id
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        if token not in ends:
            config.eos_token_id = [*ends, token]
            config.save_pretrained(folder)


@contextmanager
def _loading(name: str) -> Iterator[str]:
    source = Path(name).expanduser()
    try:
        yield str(source) if source.exists() else name
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"task.model: {name} cannot be loaded: {cause}") from None


class Description:
    """What `describe` returned, as objects."""

    def __init__(self, contents: Mapping[str, str]) -> None:
        self.contents = contents
        self.folder = cache.cached("model-descriptions", contents, self.write)

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / Path(name).name).write_bytes(content.encode(_BYTES))

    @cached_property
    def config(self) -> Any:
        return library().AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> Any:
        return library().AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def positions(self) -> int:
        """The most tokens that the model can read at once."""
        config = self.config.get_text_config()
        limits = (getattr(config, name, None) or 0 for name in _NAMES_OF_THE_LIMIT)
        return next((limit for limit in limits if limit > 0), sys.maxsize)

    @cached_property
    def is_routed(self) -> bool:
        """Whether transformers adds a loss for the balance of a mixture of experts."""
        return bool(getattr(self.config.get_text_config(), "output_router_logits", False))

    @cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a text."""
        whole: list[int] = self.tokenizer.encode("a")
        return whole[: whole.index(self.tokenizer.encode("a", add_special_tokens=False)[0])]

    @cached_property
    def markers(self) -> tuple[int, int]:
        """The tokens around a text. With no start token, the end of the text before stands in."""
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        return end if start is None else start, end

    def untrained_model(self) -> Any:
        hf = library()
        kind = hf.AutoModelForCausalLM
        model = kind.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        if "generation_config.json" in self.contents:
            model.generation_config = hf.GenerationConfig.from_pretrained(self.folder)
        return model
