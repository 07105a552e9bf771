"""One rank's copy of the model, and what it does for each command."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from distsess.control.commands import Diagnose, Diagnosis, Evaluate, Leg, Omit, Step, Train
from distsess.control.plan import Plan
from distsess.control.spikes import batch_weight
from distsess.control.sums import Sums, added
from distsess.control.timeline import Progress
from distsess.control.weights import Weights
from distsess.engine.agreement import Agreement
from distsess.engine.buffers import KeptBuffers
from distsess.engine.datasets import Data, source_of
from distsess.engine.diagnoser import Diagnoser
from distsess.engine.group import Group
from distsess.engine.guard import Guard
from distsess.engine.hook import Hook
from distsess.engine.measurer import on_host, whole_batch
from distsess.engine.strategy import strategy_for
from distsess.engine.task import Task
from distsess.engine.weights import check_storable
from distsess.feed.cut import Dealer, DealtBatch
from distsess.feed.loader import TrainingBatches
from distsess.feed.seeding import seed_generators
from distsess.feed.source import Epoch, StreamSource
from distsess.feed.stream_reader import Rank

T = TypeVar("T")


class Replica:
    def __init__(
        self,
        plan: Plan,
        task: Task,
        datasets: Mapping[str, Data],
        group: Group,
        device: torch.device,
        hooks: Sequence[Hook] = (),
        still_alive: Callable[[], None] = lambda: None,
    ) -> None:
        config, self._plan, self.group = plan.config, plan, group
        self._strategy = strategy_for(config, group.size)(plan, task, hooks, group, device)
        self.measurer, self.state = self._strategy.measurer, self._strategy.state
        self.model = self.measurer.model
        self._forget_buffers()
        self.agreement = Agreement(self._strategy.replicated, group, must_hold=config.reproducible)
        self._is_storable = False

        epoch = Epoch(datasets["train"], plan.seed)
        rank = Rank(
            group.rank,
            group.each_ranks,
            still_alive,
            lambda state: check_storable({"state": state}),
        )
        # In training, BatchNorm refuses a micro-batch of one sample.
        normalised = any(isinstance(module, _BatchNorm) for module in self.model.modules())

        def dealer(split: str, purpose: Literal["train", "evaluate"]) -> Dealer:
            training = purpose == "train"
            shuffle = plan.seed if training and config.batch.shuffle else None
            told = epoch if split == "train" else None
            source = source_of(task, datasets[split], plan.seed, shuffle, training, told, rank)
            if isinstance(source, StreamSource) and (training or split == config.validation.split):
                self.state.streams[purpose] = source.reader
            smallest = 2 if training and normalised else 1
            share = group.rank, group.size, smallest, self._strategy.in_rounds
            return Dealer(source, purpose, config.batch.micro_size, *share)

        self._training = dealer("train", "train")
        self._batches = TrainingBatches(
            self._training,
            plan.training,
            config.batch,
            device.type == "cuda",
            config.cluster.max_restarts,
        )
        self._evaluation = {split: dealer(split, "evaluate") for split in datasets}

    def train(self, command: Train) -> Leg:
        self.measurer.train()
        guard = Guard(self._buffers, self.measurer.device, command.peaks, bool(self.state.hooks))
        sizes, rows, data_seconds = [], [], 0.0
        asked = time.perf_counter()
        for batch in self._batches.take(command.start, command.sample_budget, command.updates):
            data_seconds += time.perf_counter() - asked
            weight = batch_weight(self._plan.training, batch.start, batch.size)
            rows.append(self._update(batch, command.scale, guard, weight))
            sizes.append((batch.size, weight, batch.ends_stream))
            if not guard.runs_ahead and guard.halted:
                break
            asked = time.perf_counter()
        if not sizes:
            return Leg([], ends_stream=True)
        taken, halted = guard.finish()
        done = sum(size for size, *_ in sizes[: len(taken)])
        self._training.source.settle(command.start.position + done)
        if taken and not self._is_storable:  # now, and not after minutes of work
            self.state.check_storable()
            self._is_storable = True
        mine = [list(map(on_host, parts)) for parts in rows[: len(taken)]]
        totals = map(added, self._by_batch(mine))
        steps = [
            Step(size, sums, norm, (loss * weight, norm * weight))
            for (size, weight, _), sums, (loss, norm) in zip(sizes, totals, taken, strict=False)
        ]
        size, _, ends_stream = sizes[len(taken) if halted else -1]
        return Leg(steps, data_seconds, halted, size if halted else None, ends_stream)

    def _update(self, batch: DealtBatch, scale: float, guard: Guard, weight: float) -> list[Sums]:
        """One whole update. Returns this rank's sums."""
        self.model.zero_grad()
        self._run_hooks("before_update", batch.start)
        guard.before_update()
        rows = self._strategy.backward(batch)
        loss, count = self._whole_loss(batch, rows)
        mean = self._strategy.mean_gradient(batch, count)
        idle = guard.halts(loss, count, mean.norm, weight) | (count == 0)
        rate_factor = self._plan.rates.factor(batch.start) * scale
        self._strategy.step(batch, mean, rate_factor, idle, guard.runs_ahead)
        if self.state.hooks and not guard.halted:
            self._run_hooks("after_update", batch.start.after(batch.size))
        return rows

    def omit(self, command: Omit) -> None:
        self._run_hooks("before_update", command.start)

    def _run_hooks(self, moment: str, progress: Progress) -> None:
        if self.state.hooks:
            self.measurer.train()  # each time, so that where a leg begins cannot matter
            seed_generators(moment, self._plan.seed, progress.updates, device=self.measurer.device)
            with self._strategy.for_users_code():
                for hook in self.state.hooks:
                    getattr(hook, moment)(self.model, progress)

    def _whole_loss(self, batch: DealtBatch, rows: list[Sums]) -> tuple[torch.Tensor, ...]:
        # A row for each micro-batch: adding zeros is exact, so the deal cannot change the sum.
        table = torch.zeros(batch.parts, 2, dtype=torch.float64, device=self.measurer.device)
        for part, sums in zip(batch.mine, rows, strict=False):
            table[part, 0].fill_(sums["loss"].total)  # assigning a number would wait for a GPU
            table[part, 1].fill_(sums["loss"].count)
        return self.group.add_up(table).sum(0).unbind()

    def diagnose(self, command: Diagnose, still_alive: Callable[[], None]) -> Diagnosis:
        with self.state.keeping_flags():
            return Diagnoser(
                command, self._strategy, self._training.source, still_alive
            ).diagnosis()

    def evaluate(self, command: Evaluate) -> Leg:
        if command.start.updates == 0:
            self.group.broadcast_tensors(self.measurer.stored_buffers().values())
        timeline, dealer = self._plan.evaluation(command.split), self._evaluation[command.split]
        ends_stream = True  # also if no batch is left

        def batches() -> Iterator[DealtBatch]:
            nonlocal ends_stream
            for batch in dealer.read(timeline, command.start, None, command.batches):
                ends_stream = batch.ends_stream
                yield batch

        with self.state.evaluating():
            mine = self.measurer.evaluate(batches())
            self._strategy.rest()
        return Leg(list(map(whole_batch, self._by_batch(mine))), ends_stream=ends_stream)

    def _by_batch(self, mine: list[list[T]]) -> list[list[T]]:
        """Each batch's micro-batches from all ranks, on rank 0. Other ranks get nothing."""
        by_batch = zip(*self.group.gather(mine), strict=True)
        return [[part for parts in ranks for part in parts] for ranks in by_batch]

    def restore(self, weights: Weights, amended: bool) -> None:
        self.state.restore(weights, amended)
        self._forget_buffers()

    def _forget_buffers(self) -> None:
        """Or a load would make every constant look as if training wrote to it."""
        self._buffers = KeptBuffers(self.measurer.stored_buffers, spare_constants=True)

    def close(self) -> None:
        self._batches.close()
