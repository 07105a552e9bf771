"""One rank's copy of the model, and what it does for each command."""

import time
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from distsess.control.commands import Diagnose, Diagnosis, Evaluate, Leg, Step, Train
from distsess.control.order import Order
from distsess.control.plan import Plan
from distsess.control.spikes import batch_weight
from distsess.control.sums import Sums, added
from distsess.control.weights import Weights
from distsess.engine.diagnoser import Diagnoser
from distsess.engine.gradients import AllReduce, FixedTree
from distsess.engine.group import Group
from distsess.engine.guard import Guard
from distsess.engine.loader import Batch, Epoch, SplitReader, TrainingBatches
from distsess.engine.measurer import Measurer, on_host
from distsess.engine.stepper import Stepper
from distsess.engine.task import Dataset, Task
from distsess.engine.weights import Capturer, load_model, unpacked


class Replica:
    def __init__(
        self,
        plan: Plan,
        task: Task,
        datasets: Mapping[str, Dataset],
        group: Group,
        device: torch.device,
    ) -> None:
        config, self._plan, self.group = plan.config, plan, group
        self.measurer = Measurer(task, config, plan.seed, device)
        self.model = self.measurer.model
        self.stepper = Stepper(task, self.model, config.optimizer)
        self._capturer = Capturer()
        self._gradients = (
            FixedTree(self.measurer, group)
            if config.reproducible
            else AllReduce(self.measurer, group, config.cluster.compression)
        )

        epoch = Epoch(datasets["train"])
        # In training, BatchNorm refuses a micro-batch of one sample.
        normalised = any(isinstance(module, _BatchNorm) for module in self.model.modules())

        def reader(split: str, purpose: Literal["train", "evaluate"]) -> SplitReader:
            training = purpose == "train"
            return SplitReader(
                task,
                datasets[split],
                Order(
                    plan.samples[split], plan.seed if training and config.batch.shuffle else None
                ),
                plan.seed,
                config.batch.micro_size,
                group,
                purpose,
                smallest_part=2 if training and normalised else 1,
                epoch=epoch if split == "train" else None,
            )

        self._training = reader("train", "train")
        self._batches = TrainingBatches(
            self._training,
            plan.training,
            config.batch,
            device.type == "cuda",
            config.cluster.max_restarts,
        )
        self._evaluation = {split: reader(split, "evaluate") for split in datasets}

    def train(self, command: Train) -> Leg:
        self.measurer.train()
        guard = Guard(self.measurer.stored_buffers, self.measurer.device, command.peaks)
        sizes, rows, data_seconds = [], [], 0.0
        asked = time.perf_counter()
        for batch in self._batches.take(command.start, command.sample_budget, command.updates):
            data_seconds += time.perf_counter() - asked
            weight = batch_weight(self._plan.training, batch.start, batch.size)
            rows.append(self._update(batch, command.scale, guard, weight))
            sizes.append((batch.size, weight))
            if not guard.runs_ahead and guard.halted:
                break
            asked = time.perf_counter()
        taken, halted = guard.finish()
        totals = self._add(on_host(rows[: len(taken)]))
        steps = [
            Step(size, sums, norm, (loss * weight, norm * weight))
            for (size, weight), sums, (loss, norm) in zip(sizes, totals, taken, strict=False)
        ]
        return Leg(steps, data_seconds, halted)

    def _update(self, batch: Batch, scale: float, guard: Guard, weight: float) -> list[Sums]:
        """Returns this rank's sums."""
        self.model.zero_grad()
        guard.before_update()
        rows = self._gradients.backward(batch)
        loss, count = self._whole_loss(batch, rows)
        guard.measured(loss, count, weight)
        factor = self._plan.rates.factor(batch.start) * scale
        self.stepper.step(count, self._gradients.multiplier(batch), batch.size, factor, guard)
        return rows

    def _whole_loss(self, batch: Batch, rows: list[Sums]) -> tuple[torch.Tensor, ...]:
        # A row for each micro-batch: adding zeros is exact, so the deal cannot change the sum.
        table = torch.zeros(batch.parts, 2, dtype=torch.float64, device=self.measurer.device)
        for part, sums in zip(batch.mine, rows, strict=False):
            table[part, 0].fill_(sums["loss"].total)  # assigning a number would wait for a GPU
            table[part, 1].fill_(sums["loss"].count)
        if self.group.size > 1:
            dist.all_reduce(table)
        return table.sum(0).unbind()

    def diagnose(self, command: Diagnose, still_alive: Callable[[], None]) -> Diagnosis:
        gradients = self._gradients.unshared
        return Diagnoser(command, self.measurer, self._training, gradients, still_alive).diagnosis()

    def evaluate(self, command: Evaluate) -> Leg:
        if command.start.updates == 0:
            self.group.broadcast_tensors(self.measurer.stored_buffers())
        timeline, reader = self._plan.evaluation(command.split), self._evaluation[command.split]
        places = list(islice(timeline.batches(command.start), command.batches))
        sums = self._add(self.measurer.evaluate(map(reader.__getitem__, places)))
        return Leg([Step(size, each) for (_, size), each in zip(places, sums, strict=False)])

    def _add(self, rows: list[list[Sums]]) -> list[Sums]:
        """Each batch's sums over all ranks, on rank 0. Other ranks get nothing."""
        by_batch = zip(*self.group.gather(rows), strict=True)
        return [added(sums for parts in ranks for sums in parts) for ranks in by_batch]

    def capture(self) -> Weights | None:
        """A copy of the state, or None if it is not finite. A buffer may hold infinite masks."""
        with torch.no_grad():
            sums = [_wide_sum(parameter) for parameter in self.model.parameters()]
            broken = [buffer.isnan().any() for buffer in self.measurer.stored_buffers()]
        if not all(total.isfinite() for total in sums) or any(broken):
            return None
        state = {"model": self.model.state_dict(), "optimizer": self.stepper.state_dict()}
        return self._capturer.capture(state)

    def restore(self, weights: Weights, amended: bool = False) -> None:
        load_model(self.model, weights)
        self.stepper.load_state_dict(unpacked(weights, "optimizer"), amended)

    def close(self) -> None:
        self._batches.close()


def _wide_sum(tensor: Any) -> torch.Tensor:
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))  # type: ignore[no-any-return]
