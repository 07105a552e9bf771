"""How the model is laid over the ranks, and how a batch's gradient is added and stepped on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from distsess.config.keys import Config
from distsess.control.plan import Plan
from distsess.control.sums import Sums
from distsess.engine.buffers import KeptBuffers
from distsess.engine.group import Group
from distsess.engine.hook import Hook
from distsess.engine.measurer import Measurer, whole_model
from distsess.engine.optimizers import optimizer_config
from distsess.engine.state import TrainState
from distsess.engine.stepper import Gradient, Stepper, total_norm
from distsess.engine.task import Task
from distsess.engine.transport import naming_lost_peers
from distsess.engine.tree import Tree, add_over_ranks
from distsess.feed.cut import DealtBatch
from distsess.feed.seeding import generator_states, set_generator_states


class Strategy(ABC):
    """The defaults are for a model that every rank holds whole.

    One that spreads it overrides `build_model`, `replicated` and `norm` as well as `backward`.
    """

    in_rounds = False
    """No rank can run the model without the others."""

    def __init__(
        self, plan: Plan, task: Task, hooks: Sequence[Hook], group: Group, device: torch.device
    ) -> None:
        self._config, self.group = plan.config, group
        self.measurer = Measurer(task, plan.config, plan.seed, device, group, self.build_model)
        optimizer, averages = optimizer_config(plan.config), plan.config.validation.average
        self.state = TrainState(task, self.measurer.model, optimizer, hooks, averages)
        self._stepper = Stepper(self.state.optimizers, plan.config.optimizer)

    def regroup(self, is_new: bool) -> None:
        """Before the first command in each group. If the model `is_new`, rank 0's is the one."""
        if is_new:
            self.group.broadcast_tensors(self.replicated().values())
            self.group.broadcast_tensors(self.measurer.stored_buffers().values())

    def build_model(
        self, task: Task, config: Config, seed: int, device: torch.device
    ) -> torch.nn.Module:
        return whole_model(task, config, seed, device)

    def replicated(self) -> dict[str, torch.Tensor]:
        """The parameters that must be the same on every rank."""
        named = self.measurer.model.named_parameters()
        return {name: parameter for name, parameter in named if parameter.layout == torch.strided}

    @abstractmethod
    def backward(self, batch: DealtBatch) -> list[Sums]:
        """Returns this rank's sums. `exchange` must follow."""

    def exchange(self, batch: DealtBatch, table: torch.Tensor) -> None:
        """Leaves the whole batch's gradient in `.grad`, if `backward` has not.

        `table` has a row for each micro-batch. It fills in the other ranks', which come as zeros.
        """
        self.group.add_up(table)

    def norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Of tensors that are laid out as parameters are. Every rank gets the same bits."""
        return total_norm(tensors)

    @torch.no_grad()
    def mean_gradient(self, batch: DealtBatch, count: torch.Tensor) -> Gradient:
        """After `exchange`. `count` is what the whole batch's loss is a mean over."""
        used = [p for p in self.state.optimizers.parameters if p.grad is not None]
        gradients: list[Any] = [parameter.grad for parameter in used]
        divisor = (count + (count == 0)) / self._multiplier(batch)
        norm = self.norm(gradients) / divisor if used else torch.zeros_like(count)
        return Gradient(used, divisor, norm)

    def step(
        self,
        batch: DealtBatch,
        mean: Gradient,
        rate_factor: float,
        idle: torch.Tensor,
        runs_ahead: bool,
    ) -> None:
        """Changes nothing if `idle` is set."""
        if self.state.optimizers.is_foreign and self.group.size > 1:
            # Every rank's step then draws what one worker's would, after the last micro-batch.
            device = self.measurer.device
            states = self.group.broadcast(generator_states(device), source=batch.holders[-1])
            set_generator_states(states, device)
        with self.for_users_code() if self.state.optimizers.is_foreign else nullcontext():
            self._stepper.step(mean, batch.size, rate_factor, idle, runs_ahead, self.norm)

    def for_users_code(self) -> AbstractContextManager[Any]:
        """Around hooks and optimisers, which expect whole weights."""
        return nullcontext()

    def rest(self) -> None:  # noqa: B027
        """After passes that no backward pass follows."""

    def own_norm(self, loss: torch.Tensor) -> float:
        """Of the gradient of a loss that this rank alone has measured, or in rounds all alike."""
        gradients = self._unshared(loss)
        return float(total_norm(gradients)) if gradients else 0.0

    def _multiplier(self, batch: DealtBatch) -> int:
        """What `.grad` must be multiplied by to be the sum."""
        return 1

    def _unshared(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """By `backward`, which reentrant checkpoints need."""
        self.measurer.zero_grad()
        torch.autograd.backward(loss)
        return [p.grad for p in self.measurer.parameters() if p.grad is not None]


def strategy_for(config: Config) -> type[Strategy]:
    if config.cluster.sharding:
        from distsess.engine.sharding.strategy import Sharded  # FSDP takes long to import

        return Sharded
    return FixedTree if config.reproducible else AllReduce


class AllReduce(Strategy):
    """DistributedDataParallel, which overlaps the exchange with the backward pass.

    One rank alone has nothing to exchange, and no `_module`.
    """

    _module: Any = None

    @property
    def _narrow(self) -> bool:
        return self._config.cluster.compression == "fp16" and self.group.size > 1

    def regroup(self, is_new: bool) -> None:
        super().regroup(is_new)
        self._wrap()

    def _wrap(self) -> None:
        """DDP exchanges what is trainable as it is made, so thawing calls for a new one."""
        if self._module:
            self._module._remove_autograd_hooks()
            self._module = None
        if self.group.size == 1:
            return
        measurer, self._wrapped = self.measurer, self.state.trained
        flags = [parameter.requires_grad for parameter in self._wrapped]
        for parameter in self._wrapped:
            parameter.requires_grad_(True)
        ignore = DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
        ignore(measurer, [*dict(measurer.named_buffers(remove_duplicate=False))])  # type: ignore[no-untyped-call]
        self._module = self.group.data_parallel(measurer, self._config.cluster.compression)
        for parameter, flag in zip(self._wrapped, flags, strict=True):
            parameter.requires_grad_(flag)

    def backward(self, batch: DealtBatch) -> list[Sums]:
        return self._together(batch) if self._module else self._alone(batch)

    def _alone(self, batch: DealtBatch) -> list[Sums]:
        rows: list[Sums] = [{} for _ in batch.mine]
        for part, sums in zip(batch.mine, rows, strict=True):
            torch.autograd.backward(self.measurer(batch, part, sums))
        self.state.adopt_thawed()
        return rows

    def _together(self, batch: DealtBatch) -> list[Sums]:
        self.state.adopt_thawed()
        if list(map(id, self.state.trained)) != list(map(id, self._wrapped)):
            self._wrap()
        rows: list[Sums] = []
        for part in batch.mine:
            rows.append({})
            is_last = len(rows) == len(batch.mine)
            with naming_lost_peers(), nullcontext() if is_last else self._module.no_sync():
                loss = self._module(batch, part, rows[-1])
                if self._narrow:  # a sum over a large batch would overflow float16
                    loss = loss / batch.size
                _backward(loss * 0 if batch.idle else loss)
        for parameter in self.state.adopt_thawed():  # by the forward pass, so DDP knew nothing
            self._average(parameter)
        # DDP would send them as the next update begins, which rank 0 may not live to see.
        self.group.broadcast_tensors(self.measurer.stored_buffers().values())
        return [] if batch.idle else rows

    def _average(self, parameter: torch.Tensor) -> None:
        if self.group.add_up(torch.tensor(int(parameter.grad is not None))):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            total = self.group.add_up(gradient.contiguous())
            parameter.grad = gradient.copy_(total).div_(self.group.size)

    def _multiplier(self, batch: DealtBatch) -> int:
        """DDP averages over the ranks."""
        return self.group.size * (batch.size if self._narrow else 1)

    def _unshared(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """After `backward`, DDP would count them as used."""
        if not self._module:
            return super()._unshared(loss)
        parameters = [p for p in self.measurer.parameters() if p.requires_grad]
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
        return [gradient for gradient in found if gradient is not None]


def _backward(loss: torch.Tensor) -> None:
    try:
        torch.autograd.backward(loss)
    except RuntimeError as error:
        if "ready only once" in str(error):
            error.add_note("On several workers, gradient checkpointing needs use_reentrant=False.")
        raise


class FixedTree(Strategy):
    """Gives the same bits at any number of workers, by adding micro-batches in a `Tree`."""

    _mine: Tree
    """From `backward` to `exchange`."""

    def backward(self, batch: DealtBatch) -> list[Sums]:
        # An idle rank measures too, so that it sees what a forward pass thaws or resizes.
        rows = self._add_my_leaves(batch)
        self.group.broadcast_tensors(self.measurer.stored_buffers().values())
        return [] if batch.idle else rows

    def exchange(self, batch: DealtBatch, table: torch.Tensor) -> None:
        mine, self._mine = self._mine, Tree()
        self._set_gradients(add_over_ranks(self.group, mine, batch.parts, table))

    def _add_my_leaves(self, batch: DealtBatch) -> list[Sums]:
        rows: list[Sums] = []
        self._mine = Tree()
        # Every micro-batch sees the buffers as the update found them, and only the first one's
        # changes (BatchNorm's statistics, say) are kept: no other rule ignores the deal.
        before, kept = (KeptBuffers(self.measurer.stored_buffers) for _ in range(2))
        before.keep()
        for part in batch.mine:
            rows.append({})
            self.measurer.zero_grad()
            self.measurer(batch, part, rows[-1]).backward()
            if len(rows) == 1:
                kept.keep()
                self._lay_out()
            self._mine.push_leaf(part, self._flat_gradients())
            (before if len(rows) < len(batch.mine) else kept).put_back()
        return rows

    def _lay_out(self) -> None:
        self.state.adopt_thawed()
        self._parameters = self.state.trained
        self._sizes = [parameter.numel() for parameter in self._parameters]
        kinds = {parameter.dtype for parameter in self._parameters}
        self._dtype = reduce(torch.promote_types, kinds, torch.float32)

    def _flat_gradients(self) -> list[torch.Tensor]:
        """All gradients, then for each parameter whether it was used."""
        gradients = [p.new_zeros(p.numel()) if p.grad is None else p.grad for p in self._parameters]
        used = torch.tensor([p.grad is not None for p in self._parameters], dtype=self._dtype)
        return [*(g.reshape(-1) for g in gradients), used.to(self.measurer.device)]

    def _set_gradients(self, total: torch.Tensor) -> None:
        *pieces, uses = total.split([*self._sizes, len(self._sizes)])
        for parameter, piece, used in zip(self._parameters, pieces, uses.tolist(), strict=True):
            gradient = (piece if parameter.is_complex() else piece.real).view(parameter.shape)
            if gradient.dtype != parameter.dtype or gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if used else None
