"""How the model is laid over the ranks, and how a batch's gradient is added and stepped on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any

import torch

from distsess.config.keys import Config
from distsess.control.plan import Plan
from distsess.control.sums import Sums
from distsess.engine.adders import Adder, AllReduce, Shares, Slices
from distsess.engine.buckets import Layout
from distsess.engine.buffers import KeptBuffers
from distsess.engine.exchange import Exchange, one_leaf_each
from distsess.engine.group import Group
from distsess.engine.hook import Hook
from distsess.engine.measurer import Measurer, whole_model
from distsess.engine.optimizers import optimizer_config
from distsess.engine.scoreboard import Score
from distsess.engine.state import TrainState
from distsess.engine.stepper import Gradient, Stepper, total_norm
from distsess.engine.task import Task
from distsess.engine.tree import subtrees
from distsess.feed.cut import DealtBatch, share
from distsess.feed.seeding import generator_states, set_generator_states

Poster = Callable[[DealtBatch, list[Sums]], Score]
"""Puts this rank's sums into a table that has zeros for the others'."""
_COMPRESSIONS = {"fp16": torch.float16, "bf16": torch.bfloat16}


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
    def backward(self, batch: DealtBatch, post: Poster) -> Score:
        """Leaves the whole batch's gradient in `.grad`. Returns the score, with all ranks' rows."""

    def norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Of tensors that are laid out as parameters are. Every rank gets the same bits."""
        return total_norm(tensors)

    @torch.no_grad()
    def mean_gradient(self, batch: DealtBatch, count: torch.Tensor) -> Gradient:
        """After `backward`. `count` is what the whole batch's loss is a mean over."""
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
        self.measurer.zero_grad()
        torch.autograd.backward(loss)  # not `grad`, which reentrant checkpoints refuse
        gradients = [p.grad for p in self.measurer.parameters() if p.grad is not None]
        return float(total_norm(gradients)) if gradients else 0.0

    def _multiplier(self, batch: DealtBatch) -> int:
        """What `.grad` must be multiplied by to be the sum."""
        return 1


def strategy_for(config: Config) -> type[Strategy]:
    if config.cluster.sharding:
        from distsess.engine.sharding.strategy import Sharded  # FSDP takes long to import

        return Sharded
    return FixedTree if config.reproducible else Accumulating


class _Replicated(Strategy):
    """Every rank holds the whole model and takes the whole step, so any can heal another."""

    _layout: Layout | None = None
    _may_overlap: bool | None = None
    """None until a backward pass in this group has shown whether it is regular."""

    def regroup(self, is_new: bool) -> None:
        super().regroup(is_new)
        self._layout = None
        # NCCL connects in a group's first call, which needs every rank.
        self.group.add_up(torch.zeros(1, device=self.measurer.device))

    def _exchange(self, adder: Adder, shares: Shares) -> Exchange:
        """After a forward pass, which may thaw. An idle rank measures too, and so sees that."""
        self.state.adopt_thawed()
        if not self._layout or self._layout.parameters is not self.state.trained:
            model, trained = self.measurer.model, self.state.trained
            self._layout = Layout(model, trained, self._travels_as, self.group.size)
            self._may_overlap = None
        return Exchange(self.group, self._layout.buckets(), adder, shares)

    @abstractmethod
    def _travels_as(self, dtype: torch.dtype) -> torch.dtype: ...

    def _last_backward(self, exchange: Exchange, loss: torch.Tensor, leaf: int) -> None:
        # Waiting for a rank that is in one of the task's own collectives would never end.
        talks = self.group.has_gathered or self.group.has_other_users
        exchange.last_backward(loss, leaf, overlaps=bool(self._may_overlap) and not talks)
        self._may_overlap = self._may_overlap is not False and exchange.is_regular

    def _finish(self, exchange: Exchange, score: Score) -> Score:
        exchange.finish(score.table)
        self.group.broadcast_tensors(self.measurer.stored_buffers().values())
        return score


class Accumulating(_Replicated):
    """A rank adds its micro-batches in `.grad`, and the ranks' sums are then added."""

    def backward(self, batch: DealtBatch, post: Poster) -> Score:
        rows: list[Sums] = [{} for _ in batch.mine]
        for part, sums in zip(batch.mine, rows, strict=True):
            loss = self.measurer(batch, part, sums)
            if batch.idle or self._multiplier(batch) > 1:
                loss = loss * (0 if batch.idle else 1 / self._multiplier(batch))
            if self.group.size == 1 or sums is not rows[-1]:
                torch.autograd.backward(loss)
                self.state.adopt_thawed()
                _unshare_gradients(self.state.trained)
        if self.group.size == 1:
            return post(batch, rows)
        adder = (AllReduce if self.group.is_over_nccl else Slices)(self.group)
        shares = one_leaf_each([rank not in batch.idlers for rank in range(self.group.size)])
        self._last_backward(exchange := self._exchange(adder, shares), loss, 0)
        return self._finish(exchange, post(batch, [] if batch.idle else rows))

    def _travels_as(self, dtype: torch.dtype) -> torch.dtype:
        narrow = _COMPRESSIONS.get(self._config.cluster.compression or "", dtype)
        return dtype if dtype.is_complex else narrow

    def _multiplier(self, batch: DealtBatch) -> int:
        """A sum over a large batch would overflow float16."""
        is_narrow = self._config.cluster.compression == "fp16" and self.group.size > 1
        return batch.size * self.group.size if is_narrow else 1


def _unshare_gradients(parameters: list[torch.Tensor]) -> None:
    """Autograd gives `a.view(n) + b.view(n)` one gradient, which would be changed twice."""
    found = [(p, g) for p in parameters if (g := p.grad) is not None and g.layout == torch.strided]
    taken_to = 0
    for parameter, gradient in sorted(found, key=lambda pair: pair[1].data_ptr()):
        if gradient.data_ptr() < taken_to:
            parameter.grad = gradient.clone()
        else:
            taken_to = gradient.data_ptr() + gradient.nbytes


class FixedTree(_Replicated):
    """Gives the same bits at any number of workers: each micro-batch is a leaf of one `Tree`."""

    def backward(self, batch: DealtBatch, post: Poster) -> Score:
        rows: list[Sums] = [{} for _ in batch.mine]
        ranks = range(self.group.size)
        shares = [subtrees(share(batch.parts, rank, len(ranks))) for rank in ranks]
        # Every micro-batch sees the buffers as the update found them, and only the first one's
        # changes (BatchNorm's statistics, say) are kept: no other rule ignores the deal.
        before, kept = (KeptBuffers(self.measurer.stored_buffers) for _ in range(2))
        before.keep()
        self.measurer.zero_grad()
        for part, sums in zip(batch.mine, rows, strict=True):
            loss = self.measurer(batch, part, sums)
            if sums is rows[0]:
                exchange = self._exchange(Slices(self.group), shares)
            if sums is rows[-1]:
                self._last_backward(exchange, loss, part)
            else:
                torch.autograd.backward(loss)
                exchange.keep(part)
            if sums is rows[0]:
                kept.keep()
            (kept if sums is rows[-1] else before).put_back()
        return self._finish(exchange, post(batch, [] if batch.idle else rows))

    def _travels_as(self, dtype: torch.dtype) -> torch.dtype:
        kinds = {parameter.dtype for parameter in self.state.trained}
        return reduce(torch.promote_types, kinds, torch.float32)
