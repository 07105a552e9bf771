"""One rank's copy of the model, and what it does for each command."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from distsess.control.commands import Diagnose, Diagnosis, Evaluate, Leg, Omit, Step, Train
from distsess.control.plan import Plan
from distsess.control.spikes import batch_weight
from distsess.control.timeline import Progress
from distsess.control.weights import Weights
from distsess.engine.agreement import Agreement
from distsess.engine.buffers import KeptBuffers
from distsess.engine.datasets import Data, source_of
from distsess.engine.diagnoser import Diagnoser
from distsess.engine.group import Group
from distsess.engine.guard import Guard
from distsess.engine.hook import Hook
from distsess.engine.measurer import whole_batch
from distsess.engine.scoreboard import Score, Scoreboard
from distsess.engine.strategy import strategy_for
from distsess.engine.task import Task
from distsess.engine.transport import LostPeerError
from distsess.engine.undo import Undo
from distsess.engine.weights import check_storable, digest_of
from distsess.feed.cut import Dealer, DealtBatch
from distsess.feed.loader import TrainingBatches
from distsess.feed.seeding import seed_generators
from distsess.feed.source import Epoch, StreamSource
from distsess.feed.stream_reader import Rank


class _Update(NamedTuple):
    size: int
    weight: float
    ends_stream: bool
    score: Score


@dataclass
class _OpenLeg:
    """A leg of training as far as it has got."""

    start: Progress
    guard: Guard
    updates: list[_Update] = field(default_factory=list)
    last: DealtBatch | None = None
    is_in_update: bool = False
    seconds: float = 0.0
    data_seconds: float = 0.0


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
        self._strategy = strategy_for(config)(plan, task, hooks, group, device)
        self.measurer, self.state = self._strategy.measurer, self._strategy.state
        self.model = self.measurer.model
        self._forget_buffers()
        self.agreement = Agreement(self._strategy.replicated, group, must_hold=config.reproducible)
        self._scoreboard, self._undo = Scoreboard(group, device), Undo(self.state, self.measurer)
        self._is_storable = self._is_in_hooks = False
        self._leg: _OpenLeg | None = None
        self.is_uneven = False
        """Evaluation has written to buffers, as a quantiser does, so only rank 0's count."""

        epoch = Epoch(datasets["train"], plan.seed)
        rank = Rank(
            lambda: group.rank,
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
        self._evaluation = {split: dealer(split, "evaluate") for split in datasets}
        self._batches = TrainingBatches(
            self._training,
            plan.training,
            config.batch,
            device.type == "cuda",
            config.cluster.max_restarts,
        )

    def regroup(self, source: int | None = None) -> None:
        """Fits it to its group as that now is. `source` is the rank whose state all have taken."""
        group = self.group
        share: dict[str, Any] = {"rank": group.rank, "workers": group.size}
        self._training = replace(self._training, **share)
        self._evaluation = {split: replace(d, **share) for split, d in self._evaluation.items()}
        self._batches.deal_by(self._training)
        self._scoreboard.names = group.broadcast(self._scoreboard.names, source or 0)
        self._strategy.regroup(is_new=source is None)

    def description(self) -> dict[str, Any]:
        """As `Started` has it."""
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        frozen = parameters - sum(parameter.numel() for parameter in self.state.trained)
        return {"device": self.measurer.device.type, "parameters": parameters, "frozen": frozen}

    def train(self, command: Train) -> Leg:
        self._even_out()
        self.measurer.train()
        is_cut = self.group.is_cut if self.group.size > 1 else None
        hooked = bool(self.state.hooks)
        guard = Guard(self._buffers, self.measurer.device, command.peaks, hooked, is_cut)
        self._leg = leg = _OpenLeg(command.start, guard)
        began = asked = time.perf_counter()
        for batch in self._batches.take(command.start, command.sample_budget, command.updates):
            leg.data_seconds += time.perf_counter() - asked
            leg.last, leg.is_in_update = batch, True
            leg.updates.append(self._update(batch, command.scale, guard))
            asked = time.perf_counter()
            leg.is_in_update, leg.seconds = False, asked - began
            if not guard.runs_ahead and guard.halted:
                break
        if not leg.updates:
            self._leg = None
            return Leg([], ends_stream=True)
        taken, halted = guard.finish()
        self.group.check()
        if taken and not self._is_storable:  # now, and not after minutes of work
            self.state.check_storable()
            self._is_storable = True
        steps, self._leg = self._steps(leg, taken), None
        last = leg.updates[len(taken) if halted else -1]
        return Leg(steps, leg.data_seconds, halted, last.size if halted else None, last.ends_stream)

    def _update(self, batch: DealtBatch, scale: float, guard: Guard) -> _Update:
        """One whole update. No collective follows its step, so it is taken whole or not at all."""
        self.model.zero_grad()
        with self._undo.around_hooks() if self._plan.config.cluster.most > 1 else nullcontext():
            self._run_hooks("before_update", batch.start)
        guard.before_update()
        score = self._strategy.backward(batch, self._scoreboard.post)
        loss, count = score.loss
        mean = self._strategy.mean_gradient(batch, count)
        weight = batch_weight(self._plan.training, batch.start, batch.size)
        idle = guard.halts(loss, count, mean.norm, weight) | (count == 0)
        rate_factor = self._plan.rates.factor(batch.start) * scale
        self._strategy.step(batch, mean, rate_factor, idle, guard.runs_ahead)
        if self.state.hooks and not guard.halted:
            self._run_hooks("after_update", batch.start.after(batch.size))
        self.state.note_update(batch.start.updates + 1, idle, guard.runs_ahead)
        return _Update(batch.size, weight, batch.ends_stream, score)

    def _steps(self, leg: _OpenLeg, taken: list[list[float]]) -> list[Step]:
        updates = leg.updates[: len(taken)]
        totals = self._scoreboard.totals([update.score for update in updates])
        self._training.source.settle(leg.start.position + sum(each.size for each in updates))
        return [
            Step(update.size, sums, norm, (loss * update.weight, norm * update.weight))
            for update, sums, (loss, norm) in zip(updates, totals, taken, strict=True)
        ]

    def salvage(self) -> tuple[Leg, float] | None:
        """After a lost peer: goes back to the last whole update, unless that is in doubt.

        Returns what a leg of training had done by then, and in how many seconds.
        """
        leg, self._leg = self._leg, None
        if self._is_in_hooks:
            return None
        if not (leg and leg.last):
            return Leg([]), 0.0
        taken = leg.guard.abandon(len(leg.updates), leg.is_in_update)
        self.model.zero_grad()
        if leg.is_in_update or len(taken) < len(leg.updates):
            hooks = partial(self._run_hooks, "before_update", leg.last.start)
            if not (self._buffers.are_as_kept() and self._undo.succeeds(leg.last, hooks)):
                return None
        try:
            steps = self._steps(leg, taken)
        except LostPeerError:  # a sum with a new name, of which the lost rank had its part
            return None
        ends_stream = bool(taken) and leg.updates[len(taken) - 1].ends_stream
        return Leg(steps, min(leg.data_seconds, leg.seconds), ends_stream=ends_stream), leg.seconds

    def omit(self, command: Omit) -> None:
        self._run_hooks("before_update", command.start)

    def _run_hooks(self, moment: str, progress: Progress) -> None:
        if self.state.hooks:
            self.measurer.train()  # each time, so that where a leg begins cannot matter
            seed_generators(moment, self._plan.seed, progress.updates, device=self.measurer.device)
            self._is_in_hooks = True
            with self._strategy.for_users_code():
                for hook in self.state.hooks:
                    getattr(hook, moment)(self.model, progress)
            self._is_in_hooks = False

    def diagnose(self, command: Diagnose, still_alive: Callable[[], None]) -> Diagnosis:
        with self.state.keeping_flags():
            return Diagnoser(
                command, self._strategy, self._training.source, still_alive
            ).diagnosis()

    def evaluate(self, command: Evaluate) -> Leg:
        if command.start.updates == 0:
            self._even_out()
        split = self._plan.data_of(command.split)
        timeline, dealer = self._plan.evaluation(split), self._evaluation[split]
        ends_stream = True  # also if no batch is left

        def batches() -> Iterator[DealtBatch]:
            nonlocal ends_stream
            for batch in dealer.read(timeline, command.start, None, command.batches):
                ends_stream = batch.ends_stream
                yield batch

        with self._noting_writes(), self.state.evaluating(averaged=split == command.split):
            mine = self.measurer.evaluate(batches())
            self._strategy.rest()
            if self._plan.config.validation.average:  # `eval` may have merged what is to be swapped
                self.measurer.train()
        by_batch = zip(*self.group.gather(mine), strict=True)  # on rank 0, and elsewhere nothing
        steps = [whole_batch([part for parts in ranks for part in parts]) for ranks in by_batch]
        return Leg(steps, ends_stream=ends_stream)

    @contextmanager
    def _noting_writes(self) -> Iterator[None]:
        if self.group.size == 1 or not self.measurer.has_stored_buffers:
            yield
            return
        before = digest_of(self.measurer.stored_buffers())
        try:
            yield
        finally:
            self.is_uneven |= digest_of(self.measurer.stored_buffers()) != before
        self.is_uneven = any(self.group.each_ranks(int(self.is_uneven)))

    def _even_out(self) -> None:
        if self.is_uneven:
            self.group.broadcast_tensors(self.measurer.stored_buffers().values())
            if self.measurer.device.type == "cuda":
                torch.cuda.synchronize()
            self.group.check()
            self.is_uneven = False

    def restore(self, weights: Weights, amended: bool) -> None:
        self.state.restore(weights, amended)
        self._forget_buffers()

    def _forget_buffers(self) -> None:
        """Or a load would make every constant look as if training wrote to it."""
        self._buffers = KeptBuffers(self.measurer.stored_buffers, spare_constants=True)

    def close(self) -> None:
        self._batches.close()
