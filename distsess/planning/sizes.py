"""The memory and the disk that a run's state will take, found without building that state."""

import math
import signal
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TypedDict

import torch
from rich.filesize import decimal
from torch import Tensor

from distsess.children import Child, GoneError, Parent
from distsess.config.keys import ClusterConfig
from distsess.control.plan import Plan
from distsess.engine.devices import local_gpus
from distsess.engine.isolation import isolate
from distsess.engine.measurer import whole_model
from distsess.engine.optimizer_set import OptimizerSet
from distsess.engine.optimizers import check_sharded, optimizer_config
from distsess.engine.outline import NoOutlineError, outline_model, shrink_weights
from distsess.engine.sharding.blocks import blocks_of
from distsess.engine.task import Task
from distsess.errors import InputError, RunError, one_line
from distsess.formats.memory import free_memory, free_to_share


class Memory(TypedDict):
    """Bytes of state on each worker. Activations and imports come on top."""

    weights: int
    gradients: int
    optimizer: int
    average: int
    """With the training weights, which are kept aside while it is evaluated."""
    gathered: int
    host_copy: int
    total: int


class Disk(TypedDict):
    snapshot: int
    most: int | None
    """None if every commit is kept."""


@dataclass(frozen=True)
class Sizes:
    """Of the whole model. All but `parameters` are bytes."""

    parameters: int
    trained: int
    frozen: int
    buffers: int
    optimizer: int
    gathered: int
    """What a sharded worker holds whole during a pass."""

    @property
    def replica(self) -> int:
        """What one unsharded update needs."""
        return 2 * self.trained + self.frozen + self.buffers + self.optimizer

    def memory(self, plan: Plan) -> Memory:
        """With the fewest workers that the run may have."""
        config = plan.config
        shares, copies = config.cluster.fewest if config.cluster.sharding else 1, 1
        if config.reproducible and not config.cluster.sharding:  # one for each level of the tree
            largest = max(size for _, size in config.batch.schedule)
            copies = 1 + (-(-largest // (config.batch.micro_size or largest))).bit_length()
        elif not config.cluster.sharding and config.cluster.most > 1 and _on_cpus(config.cluster):
            copies = 2  # the workers' sum arrives beside this worker's own gradient
        weights = (self.trained + self.frozen) // shares + self.buffers
        gradients, optimizer = copies * self.trained // shares, self.optimizer // shares
        average = config.validation.average * self.trained // shares
        return Memory(
            weights=weights,
            gradients=gradients,
            optimizer=optimizer,
            average=2 * average,
            gathered=self.gathered,
            host_copy=weights + optimizer + average,
            total=2 * (weights + optimizer) + 3 * average + gradients + self.gathered,
        )

    def disk(self, plan: Plan) -> Disk:
        keep, changing = plan.config.checkpoint.keep, self.trained + self.buffers + self.optimizer
        changing += plan.config.validation.average * self.trained
        most = None
        if keep != "all":  # besides the kept states: one being written, a candidate and a centre
            most = self.frozen + changing * (keep + (3 if plan.validates else 1))
        return Disk(snapshot=self.frozen + changing, most=most)


def _on_cpus(cluster: ClusterConfig) -> bool:
    """A Ray cluster's nodes are not known, so `auto` may mean CPUs there."""
    return cluster.device != "cuda" if cluster.address else not local_gpus(cluster.device)


def measure_sizes(plan: Plan, task: Task) -> Sizes | str:
    """Or why they cannot be known.

    In a fork, since this spoils the model, and a task may hand out the same one again.
    """

    def main(parent: Parent) -> None:
        try:
            if sys.platform == "linux":
                isolate(parent.fileno())
            parent.send(_sizes(plan, task))
        except NoOutlineError as error:
            parent.send(str(error))
        except Exception as error:
            is_refusal = isinstance(error, InputError) and plan.config.cluster.sharding
            parent.send(InputError(str(error)) if is_refusal else one_line(error))

    with closing(Child.fork(main)) as child:
        try:
            found: Sizes | InputError | str = child.receive()
        except GoneError as error:
            if error.status == -signal.SIGKILL:
                raise RunError("model() was killed, most likely for lack of memory") from None
            return f"building the model failed: {error}"
    if isinstance(found, InputError):
        raise found
    return found


def _sizes(plan: Plan, task: Task) -> Sizes:
    config, gathered = plan.config, 0
    try:
        model = outline_model(task, config, plan.seed)
    except NoOutlineError:
        if config.cluster.sharding:
            raise
        model = whole_model(task, config, plan.seed, torch.device("cpu"))
    weights = list(model.parameters())
    if config.cluster.sharding:
        blocks = [set(block.parameters()) for block in blocks_of(task, model).values()]
        outside = set(weights).difference(*blocks)
        # One block runs while the next is gathered. A gradient is whole, and copied, until sent.
        gathered = _with_gradients(outside) + max(map(_with_gradients, blocks), default=0)
    originals = shrink_weights(model)
    trained: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    optimizers = OptimizerSet(task, model, optimizer_config(config), trained)
    if config.cluster.sharding:
        check_sharded(optimizers.members, config.reproducible)
    return Sizes(
        parameters=sum(weight.numel() for weight in weights),
        trained=_bytes(weight for weight in weights if weight.requires_grad),
        frozen=_bytes(weight for weight in weights if not weight.requires_grad),
        buffers=_bytes(model.buffers()),
        optimizer=_state_bytes(optimizers, trained, originals),
        gathered=gathered,
    )


def _state_bytes(
    optimizers: OptimizerSet, trained: list[Tensor], originals: dict[Tensor, Tensor]
) -> int:
    """After a step on tiny weights, state of a weight's shape counts at that weight's real size."""
    for weight in trained:
        weight.grad = torch.ones_like(weight)
    size = 0
    for optimizer in optimizers.members:
        optimizer.step()
        for weight, original in originals.items():
            kept = getattr(optimizer, "state", {}).get(weight, {}).values()
            alike = (each for each in kept if getattr(each, "shape", None) == weight.shape)
            size += original.numel() * sum(each.itemsize for each in alike)
    return size


def _with_gradients(weights: Iterable[Tensor]) -> int:
    return sum(_bytes([weight]) * (4 if weight.requires_grad else 2) for weight in weights)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def shortage(plan: Plan, memory: Memory) -> str | None:
    """What this machine lacks for the workers, which must be its own."""
    cluster = plan.config.cluster
    workers = cluster.fewest if cluster.sharding else cluster.most
    on_host = memory["total"]
    if gpus := local_gpus(cluster.device):
        on_host = memory["host_copy"]
        need = (memory["total"] - on_host) * math.ceil(workers / gpus)
        free = min(free_on(torch.device("cuda", at)) for at in range(min(gpus, workers)))
        if need > free:
            return f"a GPU needs {decimal(need)}, and has {decimal(free)} free"
    if workers * on_host > (free := free_to_share()):
        return f"this machine needs {decimal(workers * on_host)}, and has {decimal(free)} free"
    if on_host > (free := free_memory()):
        return f"a worker needs {decimal(on_host)}, and `ulimit -v` leaves it {decimal(free)}"
    return None


def free_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
