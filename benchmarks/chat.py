"""LoRA on ragged chats, with `causal_lm` and with TRL's SFTTrainer."""

import json
import random
from pathlib import Path
from typing import Any

import torch

import distsess as ds
from benchmarks import workloads as w
from distsess.feed.seeding import seed_generators
from distsess.tasks.causal_lm import CausalLM

MODEL, LENGTH, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 2e-4
# The model's own template, with the marks that TRL needs around each answer and its end token.
_ANSWER = "message['content'] + '<|im_end|>' + '\n'}}"
_MARKED = (
    "'' }}{% if message['role'] == 'assistant' %}{% generation %}{{ message['content'] + "
    "'<|im_end|>' }}{% endgeneration %}{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}"
    "{{ '\n' }}"
)


def write_chats(corpus: str, chats_to_train_on: int) -> None:
    """One to three exchanges of consecutive sentences. A message has 8 to 120 words."""
    words, draw = iter(Path(corpus).read_text().split()), random.Random(0)

    def message(role: str, middle: float) -> dict[str, str]:
        count = min(max(round(middle * draw.lognormvariate(0, 0.7)), 8), 120)
        return {"role": role, "content": " ".join(next(words) for _ in range(count))}

    for name, count in (("validation", 32), ("train", chats_to_train_on)):
        chats: list[list[dict[str, str]]] = []
        while len(chats) < count:
            turns = range(draw.choice([1, 1, 2, 3]))
            chat = [m for _ in turns for m in (message("user", 20), message("assistant", 40))]
            chats += [chat] if sum(len(m["content"].split()) for m in chat) < 270 else []
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))


def _task(**more: Any) -> dict[str, Any]:
    return {"model": MODEL, "train": "train.jsonl", "lora": {}, "sequence_length": LENGTH, **more}


def _config(task: dict[str, Any], size: int, updates: int) -> ds.Config:
    return ds.Config(
        run_dir="run",
        task={"name": "causal_lm", **task},
        batch={"size": size, "shuffle": False},
        optimizer={"lr": RATE, "weight_decay": 0.0},
        stop={"max_updates": updates},
        checkpoint={"every": f"{updates // 2} updates"},
        tracking={"enabled": False},
    )


def speed(corpus: str, chats: int, rows: int) -> None:
    """Times one epoch's batches after one of warm-up. The base is written meanwhile."""
    write_chats(corpus, chats)
    (task := CausalLM(**(arguments := _task(pack=True)))).prepare()
    data = task.dataset("train")
    watch, written = w.Stopwatch(1, -(-len(data) // rows)), dict[Path, int]()
    commits: list[int] = []

    def follow(event: ds.Event) -> None:
        if isinstance(event, ds.Trained):
            watch.tick(event.spent.updates, event.count)
        if isinstance(event, ds.Committed):
            new = {p: p.stat().st_size for p in Path("run").glob("*/*") if p not in written}
            commits.append(sum(new.values()))
            written.update(new)

    follow.every = "1 updates"  # type: ignore[attr-defined]
    ds.TrainingSession(_config(arguments, rows, watch.last), callbacks=[follow]).train()
    peak = w.peak_megabytes()
    adapter = sum(p.nbytes for p in task.model().parameters() if p.requires_grad)
    w.report(
        rate=float(watch.work) / watch.seconds,
        megabytes=peak,
        full=100 * task.explain_data({"train": data})["train"]["full"],
        adapters=max(commits[commits.index(max(commits)) + 1 :]) / adapter,
    )


def quality(corpus: str, updates: int, size: int) -> None:
    write_chats(corpus, updates * size)
    config = _config(_task(validation="validation.jsonl"), size, updates)
    result = ds.TrainingSession(config.updated({"validation": {"metric": "loss"}})).train()
    w.report(millinats=1000 * result.validations[-1].value)


def trl_speed(corpus: str, chats: int, **settings: Any) -> None:
    import transformers as hf

    trainer, counts = _trl(corpus, chats, **settings), list[int]()
    watch = w.Stopwatch(1, len(trainer.get_train_dataloader()))
    trainer.args.max_steps = watch.last
    step = trainer.training_step

    def counting(model: Any, inputs: Any, *rest: Any) -> Any:
        counts.append(int((inputs["labels"][:, 1:] != w.PADDING).sum()))
        return step(model, inputs, *rest)

    class Watch(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            watch.tick(state.global_step, counts[-1])

    trainer.training_step = counting
    trainer.add_callback(Watch())
    trainer.train()
    w.report(rate=float(watch.work) / watch.seconds, megabytes=w.peak_megabytes())


def trl_quality(corpus: str, updates: int, size: int) -> None:
    trainer = _trl(corpus, updates * size, per_device_train_batch_size=size, max_steps=updates)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    w.report(millinats=1000 * trainer.evaluate()["eval_loss"], before=1000 * before)


def _trl(corpus: str, chats: int, **settings: Any) -> Any:
    """From the very adapter that our run starts with."""
    import datasets
    import trl

    write_chats(corpus, chats)
    (task := CausalLM(**_task())).prepare()
    seed_generators("model", 1, device=torch.device("cpu"))
    model, tokenizer = task.model(), task.tokenizer
    assert _ANSWER in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(_ANSWER, _MARKED)
    ours = {
        "train_sampling_strategy": "sequential",
        "max_length": LENGTH,
        "assistant_only_loss": True,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "per_device_eval_batch_size": 32,  # one batch, since it takes a mean of batches' means
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    train, validation = (
        datasets.Dataset.from_list([*map(json.loads, Path(name).read_text().splitlines())])
        for name in ("train.jsonl", "validation.jsonl")
    )
    arguments = trl.SFTConfig(**ours | settings)
    return trl.SFTTrainer(model, arguments, None, train, validation, processing_class=tokenizer)
