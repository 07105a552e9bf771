"""The other contenders, each as its own tutorial advises, with progress bars off."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import workloads as w


def _report_rate(watch: w.Stopwatch) -> None:
    work = torch.as_tensor(watch.work).double()
    if dist.is_initialized():
        dist.all_reduce(work)
    if not dist.is_initialized() or dist.get_rank() == 0:
        w.report(rate=float(work) / watch.seconds, seconds=watch.seconds)


def _fit(
    model: Any, step: Any, optimizer: Any, loader: Any, watch: w.Stopwatch, **more: Any
) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any, _: int) -> torch.Tensor:
            loss, self.work = step(self.model, batch)
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            if watch.tick(self.global_step, self.work):
                _report_rate(watch)

        def configure_optimizers(self) -> Any:
            return optimizer(self.parameters())

    trainer = lightning.Trainer(max_steps=watch.last, enable_progress_bar=False, **more)
    trainer.fit(Module(), loader)


def lightning_lstm(
    corpus: str, workers: int, threads: int, warm_up: int, updates: int, **more: Any
) -> None:
    torch.set_num_threads(threads)
    _fit(
        w.PlainLstm(),
        lambda model, batch: (model(*batch), (batch[1] != w.PADDING).sum()),
        lambda parameters: torch.optim.Adagrad(parameters, lr=w.RATE),
        DataLoader(w.pieces(corpus), w.BATCH // workers, shuffle=True, collate_fn=w.padded),
        w.Stopwatch(warm_up, updates),
        devices=workers,
        strategy="ddp" if workers > 1 else "auto",
        gradient_clip_val=w.NORM_LIMIT,
        **more,
    )


def lightning_mlp(warm_up: int, updates: int) -> None:
    torch.set_num_threads(1)
    _fit(
        w.tiny_mlp(),
        lambda model, batch: (F.mse_loss(model(batch[0]), batch[1]), len(batch[1])),
        lambda parameters: torch.optim.AdamW(parameters),
        DataLoader(w.tiny_rows(320_000), w.BATCH, shuffle=True),
        w.Stopwatch(warm_up, updates),
    )


def bare_lstm(corpus: str, warm_up: int, updates: int) -> None:
    arguments = (corpus, warm_up, updates, f"file://{Path.cwd()}/meeting")
    torch.multiprocessing.start_processes(_bare_rank, arguments, nprocs=2, start_method="fork")


def _bare_rank(rank: int, corpus: str, warm_up: int, updates: int, meeting: str) -> None:
    """No logging and no checkpoints, and the same fused optimiser as ours."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    model = DistributedDataParallel(w.PlainLstm(), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=w.RATE, fused=True)
    data, watch = w.pieces(corpus), w.Stopwatch(warm_up, updates)
    loader = DataLoader(data, w.BATCH // 2, sampler=DistributedSampler(data), collate_fn=w.padded)
    for update, (inputs, targets) in enumerate(loader, start=1):
        optimizer.zero_grad()
        model(inputs, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), w.NORM_LIMIT)
        optimizer.step()
        if watch.tick(update, (targets != w.PADDING).sum()):
            _report_rate(watch)
            return


def hugging_face(corpus: str, warm_up: int, updates: int) -> None:
    """The same lines in the same batches as our `causal_lm`."""
    import transformers as hf

    name, watch = "distilbert/distilgpt2", w.Stopwatch(warm_up, updates)
    tokenizer, counts = hf.AutoTokenizer.from_pretrained(name), []
    tokenizer.pad_token = end = tokenizer.eos_token
    lines = Path(corpus).read_text().splitlines()[:5000]
    rows = tokenizer([f"{line.strip()}{end}" for line in lines])["input_ids"]

    def collate(batch: list[list[int]]) -> dict[str, torch.Tensor]:
        inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt")
        counts.append(sum(len(row) - 1 for row in batch))
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, w.PADDING)
        return {**inputs, "labels": labels}

    class Watch(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if watch.tick(state.global_step, counts[state.global_step - 1]):
                _report_rate(watch)

    arguments = hf.TrainingArguments(
        max_steps=watch.last,
        per_device_train_batch_size=8,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
        save_strategy="no",
    )
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    hf.Trainer(model, arguments, collate, rows, callbacks=[Watch()]).train()


def naive_window(validation: str) -> None:
    model, data = w.PlainLstm().eval(), w.pieces(validation)
    with torch.no_grad():
        model(*w.padded(data[: w.BATCH]))  # ours is warm from its updates
        began = time.perf_counter()
        for _ in range(7):
            for batch in DataLoader(data, w.BATCH, collate_fn=w.padded):
                model(*batch, reduction="sum").item()
    w.report(seconds=time.perf_counter() - began)


def blocking_save() -> None:
    """With no fsync, rename or checksum, all of which ours does."""
    state = {str(index): torch.rand(1_250_000) for index in range(100)}
    held = []
    for number in range(w.SAVES):
        began = time.perf_counter()
        torch.save(state, f"state{number}.pt")
        held.append(time.perf_counter() - began)
        Path(f"state{number - 1}.pt").unlink(missing_ok=True)
    w.report_saves(held, paused=held)


def save_small() -> None:
    model, took = w.many_small_tensors(), []
    for _ in range(w.SAVES):
        began = time.perf_counter()
        torch.save(model.state_dict(), "state.pt")
        took.append(time.perf_counter() - began)
    w.report(seconds=median(took))


def memory() -> None:
    for width in (8, 2048):
        before, model = w.peak_megabytes(), w.deep_mlp(width)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.rand(w.BATCH, 16)).sum().backward()
            optimizer.step()
            torch.save([model.state_dict(), optimizer.state_dict()], "state.pt")
    w.report_growth(before)


def matrix_product(threads: int) -> None:
    """In tokens a second that this arithmetic rate would give."""
    torch.set_num_threads(threads)
    a, b, out = (torch.rand(2048, 2048) for _ in range(3))
    torch.mm(a, b, out=out)
    began = time.perf_counter()
    for _ in range(15):
        torch.mm(a, b, out=out)
    flops = 15 * 2 * 2048**3 / (time.perf_counter() - began)
    w.report(rate=flops / w.FLOPS_PER_TOKEN, gigaflops=flops / 1e9)
