"""The strategy that shards, on torch's FSDP2."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from distsess.config.keys import Config
from distsess.control.plan import Plan
from distsess.control.sums import Sums
from distsess.engine.buffers import KeptBuffers
from distsess.engine.group import Group
from distsess.engine.hook import Hook
from distsess.engine.measurer import new_model, place
from distsess.engine.optimizers import check_sharded
from distsess.engine.scoreboard import Score
from distsess.engine.sharding.as_whole import AsWhole
from distsess.engine.sharding.blocks import blocks_of, bytes_of
from distsess.engine.sharding.casts import casting_again
from distsess.engine.sharding.exchange import BlockExchange, Route
from distsess.engine.sharding.norm import exact_norm
from distsess.engine.sharding.paging import Pager
from distsess.engine.shards import is_sharded, local, rows_differ
from distsess.engine.strategy import Poster, Strategy
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.feed.cut import DealtBatch

SPARE_BYTES = 2**28
"""What `model()` may take for imports and the like before it is questioned."""
_HINTS = {
    "DTensor": "a block's weights are whole only inside its forward. Give the task a "
    "sharded_blocks(model) method that leaves out any module whose weights are used elsewhere.",
    "storage of size 0": "a block must return all that the loss is made from, an auxiliary loss "
    "too, and not keep it in an attribute.",
}


class Sharded(Strategy):
    """Micro-batch p runs on rank p % n, and gradients are added in that order."""

    in_rounds = True

    def __init__(
        self, plan: Plan, task: Task, hooks: Sequence[Hook], group: Group, device: torch.device
    ) -> None:
        self._gathered: dict[Tensor, tuple[Tensor, int]] = {}
        """The weights of this pass, each with its shard and its version as gathered."""
        self._changed: dict[Tensor, Tensor] = {}
        """By shard, whether a pass since the last update has changed the gathered copy's rows."""
        self._used: set[Tensor] = set()
        super().__init__(plan, task, hooks, group, device)
        check_sharded(self.state.optimizers.members, plan.config.reproducible)
        self.measurer.around = self._through_root

    def build_model(self, task: Task, config: Config, seed: int, device: torch.device) -> Module:
        pager = Pager(self.group)
        with pager.watching() if self.group.size > 1 else nullcontext():
            model = new_model(task, seed, device)
            blocks = blocks_of(task, model)
        if self.group.rank == 0 and self.group.size > 1:
            _question_memory(model, blocks.values(), self.group.size, pager.most_bytes)
        for module in model.modules():
            if isinstance(module, torch.nn.RNNBase):
                # cuDNN's would move the weights out of the memory that each gather fills.
                vars(module)["flatten_parameters"] = lambda: None
        self._root: Any = _Root(model)
        blocks["the model"] = self._root
        self._exchange = BlockExchange(self.group, list(blocks), in_order=config.reproducible)
        mesh = self.group.mesh(device)
        marks = [dict(vars(parameter)) for parameter in model.parameters()]
        for number, (name, block) in enumerate(blocks.items()):
            pager.release(None if block is self._root else [*block.parameters(), *block.buffers()])
            place(block, config, device)
            self._shard(number, name, block, mesh)
        for parameter, attributes in zip(model.parameters(), marks, strict=True):
            vars(parameter).update(attributes)  # an optimiser may choose its groups by these
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        return model

    def _shard(self, number: int, name: str, block: Any, mesh: Any) -> None:
        places = [
            (module, key, parameter)
            for module in block.modules()
            for key, parameter in module._parameters.items()
            if parameter is not None and not is_sharded(parameter)
        ]
        own = {parameter for *_, parameter in places}
        whole = {p for p in own if not p.ndim or p.layout != torch.strided}  # they have no rows
        kinds = {p.dtype for p in own if p.requires_grad and p not in whole}
        if len(kinds) > 1 or any(kind.is_complex for kind in kinds):
            raise InputError(
                f"cluster.sharding: {name} trains weights of the types {sorted(map(str, kinds))}, "
                "and a block must have one real type"
            )
        for parameter in own - whole:
            _retire(parameter, name)
        cut: list[tuple[Module, str, Tensor]] = []
        # Before FSDP's own hook, which frees the gathered weights.
        block.register_forward_hook(partial(self._compare, cut))
        block.register_forward_hook(_without_views)
        fully_shard(block, mesh=mesh, ignored_params=whole)
        cut += [(module, key, getattr(module, key)) for module, key, p in places if p not in whole]
        block.set_gradient_divide_factor(1.0)
        block.set_force_sum_reduction_for_comms(True)
        block.set_reduce_scatter_unused_params(True, recurse=False)
        block.set_custom_all_gather(Route(self._exchange.gather, number))
        block.set_custom_reduce_scatter(Route(self._exchange.scatter, number))
        block.register_forward_pre_hook(partial(self._watch, cut))

    def _watch(self, places: list[tuple[Module, str, Tensor]], *_: Any) -> None:
        """Meets the gathered weights, which FSDP makes once and fills for each pass."""
        for module, key, shard in places:
            weight: Any = module._parameters[key]
            self._gathered[weight] = shard, weight._version
            if weight.requires_grad and not weight._post_accumulate_grad_hooks:
                weight.register_post_accumulate_grad_hook(lambda _, p=shard: self._used.add(p))

    def _compare(self, places: list[tuple[Module, str, Tensor]], *_: Any) -> None:
        """The version misses a change through `.data`, and one in the user's own pre-hook."""
        for module, key, shard in places:
            differs = rows_differ(getattr(module, key), shard)
            self._changed[shard] = differs | self._changed.get(shard, False)

    def _refuse_change(self, shard: Tensor) -> NoReturn:
        raise InputError(
            f"cluster.sharding: measure() changes, freezes or thaws {self._names[shard]}, "
            "which would be lost with the gathered copy. Do that in a ds.Hook."
        )

    def _through_root(self, measure: Callable[[], Tensor]) -> Tensor:
        self._gathered.clear()
        with (
            self._recovering(),
            casting_again() if self._config.precision == "bf16" else nullcontext(),
        ):
            loss: Tensor = self._root(measure)
        for weight, (shard, version) in self._gathered.items():
            if weight._version != version or weight.requires_grad != shard.requires_grad:
                self._refuse_change(shard)
        self._exchange.meet()
        return loss

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for hint in (hint for sign, hint in _HINTS.items() if sign in str(error)):
                error.add_note(f"With cluster.sharding, {hint}")
            self.rest()
            raise

    def rest(self) -> None:
        self._root.reset_iter_state()

    def for_users_code(self) -> AbstractContextManager[Any]:
        return AsWhole()

    def replicated(self) -> dict[str, Tensor]:
        named = self._names.items()
        return {name: p for p, name in named if p.layout == torch.strided and not is_sharded(p)}

    def backward(self, batch: DealtBatch, post: Poster) -> Score:
        rows: list[Sums] = []
        # As in `FixedTree`, only the first micro-batch's changes to buffers can ignore the deal.
        before, kept = (KeptBuffers(self.measurer.stored_buffers) for _ in range(2))
        resets_buffers = self._config.reproducible and len(batch.turns) > 1
        if resets_buffers:
            before.keep()
        with self._adding() as add:
            for number, (part, counts) in enumerate(batch.turns):
                add(
                    self.measurer(batch, part, sums := Sums()),
                    batch.parts - number * self.group.size,
                )
                rows += [sums] if counts else []
                if resets_buffers:
                    if number == 0:
                        kept.keep()
                    (before if number + 1 < len(batch.turns) else kept).put_back()
        self.group.broadcast_tensors(self.measurer.stored_buffers().values())
        self.state.adopt_thawed()
        self.group.add_up((score := post(batch, rows)).table)
        return score

    @contextmanager
    def _adding(self) -> Iterator[Callable[[Tensor, int], None]]:
        """Yields what adds a round, given this rank's loss and how many ranks' losses count."""
        exchange, used = self._exchange, set[Tensor]()
        totals = {
            parameter: torch.zeros_like(parameter) for parameter in self.replicated().values()
        }

        def add(loss: Tensor, senders: int) -> None:
            exchange.senders, counts = senders, self.group.rank < senders
            self._used.clear()
            with self._recovering():
                torch.autograd.backward(loss if counts else loss * 0)
            exchange.meet()
            for weight, (shard, _) in self._gathered.items():
                if weight.grad is not None:  # FSDP has sent only the last call's
                    raise InputError(
                        f"cluster.sharding: the block of {self._names[shard]} runs more than once "
                        "under a reentrant checkpoint. Pass use_reentrant=False."
                    )
            for parameter, total in totals.items():
                if parameter.grad is not None:
                    self._used.add(parameter)
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                exchange.add(total.view(1), gradient.expand(self.group.size, 1))
                parameter.grad = None
            used.update(self._used if counts else ())

        exchange.forget_sums()
        yield add
        exchange.forget_sums()
        mine = [(int(p in used), int(self._changed.pop(p, 0))) for p in self._names]
        counts = self.group.add_up(torch.tensor(mine)).tolist()
        for parameter, (uses, changes) in zip(self._names, counts, strict=True):
            if changes:
                self._refuse_change(parameter)
            # FSDP gives an unused weight zeros, on which it would decay.
            parameter.grad = totals.get(parameter, parameter.grad) if uses else None

    def own_norm(self, loss: Tensor) -> float:
        for parameter in self._names:  # the model has gathered ones in their place
            parameter.grad = None
        with self._adding() as add:
            add(loss, 1)
        gradients = [p.grad for p in self._names if p.grad is not None]
        return float(self.norm(gradients)) if gradients else 0.0

    @torch.no_grad()
    def norm(self, tensors: list[Tensor]) -> Tensor:
        # Rank 0 speaks for what every rank holds whole.
        mine = [
            local(t).reshape(-1)[: None if is_sharded(t) or not self.group.rank else 0]
            for t in tensors
        ]
        if self._config.reproducible:
            return exact_norm(mine, [tensor.numel() for tensor in tensors], self.group)
        return self.group.add_up(super().norm(mine).square()).sqrt()


class _Root(Module):
    """Gathers the weights outside the blocks for all of `measure`, however that calls the model."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, measure: Callable[[], Tensor]) -> Tensor:
        return measure()


def _retire(parameter: Tensor, block: str) -> None:
    """FSDP is about to put another object in its place, and what holds this one would not know."""
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        raise InputError(
            f"cluster.sharding: a weight of {block} has a gradient hook, which its shard would lose"
        )

    def refuse(_: Tensor) -> None:
        raise InputError(
            f"cluster.sharding: a weight of {block} is used through a reference that model() kept, "
            "such as a plain list, and would not be trained. Read it from its module each time."
        )

    parameter.data = parameter.data.contiguous()
    if parameter.requires_grad:
        parameter.register_hook(refuse)


def _question_memory(model: Module, blocks: Iterable[Module], ranks: int, grown: int) -> None:
    warn, size = logging.getLogger("distsess").warning, bytes_of(model)
    largest = max((p.numel() * p.element_size() for p in model.parameters()), default=0)
    if grown > size * (1 / ranks + 0.4) + largest + SPARE_BYTES:
        warn(
            f"cluster.sharding: model() took {grown / 1e6:,.0f} MB on each worker, for weights of "
            f"{size / 1e6:,.0f} MB. They are sharded now, but a larger model may not fit. Keep no "
            "second copy of them, and read a file with torch.load(path, mmap=True) or safetensors."
        )
    outside = size - bytes_of(torch.nn.ModuleList(blocks))
    if outside > size / 2 + SPARE_BYTES:
        warn(
            f"cluster.sharding: {outside / 1e6:,.0f} MB of the model's {size / 1e6:,.0f} are in no "
            "block, so every worker gathers them whole. Give the task a sharded_blocks method."
        )


def _without_views(block: Module, inputs: Any, outputs: Any) -> Any:
    """Changing a view in place drops the hook by which FSDP learns of the backward pass."""
    if isinstance(outputs, Tensor | tuple | list):
        return tree_map_only(
            Tensor, lambda t: t.clone() if t.requires_grad and t._is_view() else t, outputs
        )
    return None
