"""Tiny Hugging Face models with a byte-level tokenizer and a chat template, and chats for them."""

import json
import random

import pytest
import torch

from distsess.tasks.causal_lm import CausalLM

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TURNS = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<stop>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 16,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}


def byte_tokenizer(template=TURNS, adds_start=False):
    """A token for each byte, so that a test can count a text's tokens by hand."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {byte: number for number, byte in enumerate(sorted(bytewise.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<eos>", "<start>", "<stop>"])
    if adds_start:
        processing = tokenizers.processors.TemplateProcessing
        tokenizer.post_processor = processing("<bos> $A", special_tokens=[("<bos>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def save_chat_model(folder, kind="llama", template=TURNS, adds_start=False, **sizes):
    byte_tokenizer(template, adds_start).save_pretrained(folder)
    known = transformers.AutoConfig.for_model(kind)
    settable = (key for key in SIZES if not isinstance(getattr(type(known), key, 0), property))
    sizes = {key: SIZES[key] for key in settable if hasattr(known, key)} | sizes
    marks = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, vocab_size=260, **marks | sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def ragged_chats(count, seed=0):
    draw = random.Random(seed)

    def words(most):
        return " ".join(draw.choices(["ab", "cd", "é"], k=draw.randint(1, most)))

    exchanges = ([words(4), words(9)] * draw.choice([1, 1, 2]) for _ in range(count))
    return [{"messages": chat(*turns)} for turns in exchanges]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def prepared_on(tmp_path, rows, model=None, **arguments):
    model = model or save_chat_model(tmp_path / "model")
    task = CausalLM(model=model, train=write_rows(tmp_path / "rows.jsonl", rows), **arguments)
    task.prepare()
    return task


def labelled(tokenizer, messages):
    """Ids and labels for transformers, put together turn by turn as `TURNS` would write them."""
    ids, labels = [], []
    for message in messages:
        header = tokenizer.encode(f"<start>{message['role']}\n")
        body = tokenizer.encode(f"{message['content']}<stop>")
        ids += [*header, *body, *tokenizer.encode("\n")]
        targets = body if message["role"] == "assistant" else [-100] * len(body)
        labels += [*[-100] * len(header), *targets, -100]
    return torch.tensor(ids[:-1]), torch.tensor(labels[:-1])


def library_loss(model, tokenizer, rows):
    """transformers' own mean loss on these chats as one padded batch, and its number of targets."""
    ids, labels = zip(*(labelled(tokenizer, row["messages"]) for row in rows), strict=True)
    pad = torch.nn.utils.rnn.pad_sequence
    labels, mask = pad(labels, True, -100), pad([torch.ones_like(each) for each in ids], True)
    output = model(input_ids=pad(ids, True), attention_mask=mask, labels=labels, use_cache=False)
    return output.loss, int((labels != -100).sum())
