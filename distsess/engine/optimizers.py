"""Builds any torch optimiser by name."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from distsess.config.keys import Config, OptimizerConfig
from distsess.errors import InputError, suggestion

_UNSUPPORTED = {"lbfgs": "it needs a closure", "sparseadam": "gradients are dense here; use adam"}
_KINDS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
}
_ELEMENTWISE = (
    *("adadelta", "adagrad", "adam", "adamax", "adamw", "asgd", "nadam", "radam", "rmsprop"),
    *("rprop", "sgd"),
)


def optimizer_config(config: Config) -> OptimizerConfig:
    """With no fused kernel where sharding cannot use one."""
    optimizer = config.optimizer
    fusable = optimizer.name.lower() in ("adam", "adamw") and not config.reproducible
    if not config.cluster.sharding or fusable or "fused" in optimizer.arguments:
        return optimizer
    # Naming `foreach` leaves the choice of kernel to torch, which takes no fused one unasked.
    return optimizer.model_copy(update={"foreach": optimizer.arguments.get("foreach")})


def check_sharded(optimizers: Sequence[Any], reproducible: bool) -> None:
    for optimizer in optimizers:
        kind, groups = type(optimizer), optimizer.param_groups
        known = any(kind is _KINDS[name] for name in _ELEMENTWISE)
        if kind is torch.optim.Adafactor:
            raise InputError("cluster.sharding: Adafactor's state cannot be cut by rows")
        fused = any(group.get("fused") for group in groups)
        if fused and "betas" not in groups[0]:
            raise InputError("cluster.sharding: torch has fused kernels only for Adam's shards")
        if not reproducible:
            continue
        types = {parameter.dtype for group in groups for parameter in group["params"]}
        if not known:
            why = f"{kind.__name__} is not known to work element by element"
        elif fused:
            why = "a fused optimiser rounds by the size of a shard"
        elif narrow := types - {torch.float32, torch.float64}:
            why = f"weights of {narrow.pop()} are rounded by the size of a shard"
        else:
            continue
        raise InputError(f"reproducible cannot hold with cluster.sharding, since {why}")


def check_optimizer(config: OptimizerConfig) -> None:
    """Refuses a wrong name, key or value before any worker starts."""
    name = config.name.lower()
    if name in _UNSUPPORTED:
        raise InputError(f"optimizer.name: {config.name} cannot be used: {_UNSUPPORTED[name]}")
    if name not in _KINDS:
        hint = suggestion(name, _KINDS.keys() - _UNSUPPORTED.keys())
        raise InputError(f"optimizer.name: torch has no {config.name!r}; {hint}")
    known = inspect.signature(_KINDS[name]).parameters.keys() - {"params"}
    for key in config.arguments.keys() - known:
        hint = suggestion(key, known | OptimizerConfig.model_fields.keys())
        raise InputError(f"optimizer.{key}: unknown key for {config.name}; {hint}")
    if config.momentum_time_constant and not (name == "sgd" or "betas" in known):
        raise InputError(f"optimizer.momentum_time_constant: {config.name} has no such momentum")
    build_optimizer(config, [torch.nn.Parameter(torch.zeros(1, 1))])


def state_keys(config: OptimizerConfig, dimensions: int) -> set[str]:
    """What this optimiser keeps for a parameter, found by stepping a tiny one."""
    parameter = torch.nn.Parameter(torch.ones([2] * dimensions))
    parameter.grad = torch.ones_like(parameter)
    optimizer = build_optimizer(config, [parameter])
    optimizer.step()
    return set(optimizer.state[parameter])


def build_optimizer(config: OptimizerConfig, chosen: Sequence[Any]) -> torch.optim.Optimizer:
    """`chosen` holds parameters, or groups of them as torch takes those."""
    name = config.name.lower()
    groups = _as_groups(chosen)
    parameters = [parameter for group in groups for parameter in group["params"]]
    if not parameters:
        raise InputError("optimizer() returned groups with no parameter in them")
    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in config.arguments.items()
    }
    # From zero, SGD's first step is as torch's own unless it is dampened.
    from_zero = name == "sgd" and not arguments.get("dampening")
    fusable = from_zero or name in ("adam", "adamw") or (name == "adagrad" and parameters[0].is_cpu)
    if fusable and "foreach" not in arguments and all(p.is_floating_point() for p in parameters):
        arguments.setdefault("fused", True)
    if name == "sgd" and config.momentum_time_constant:
        arguments["momentum"] = 0.5  # any above zero: each step sets the real one
    try:
        optimizer: torch.optim.Optimizer = _KINDS[name](groups, lr=config.lr, **arguments)  # type: ignore[call-arg]
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"optimizer: {config.name} refuses {config.arguments}: {error}") from None
    for group in optimizer.param_groups if from_zero else ():
        for parameter in group["params"] if group["momentum"] and not group["dampening"] else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _as_groups(chosen: Sequence[Any]) -> list[dict[str, Any]]:
    if all(isinstance(each, torch.Tensor) for each in chosen):
        return [{"params": list(chosen)}]
    if not all(isinstance(each, dict) and "params" in each for each in chosen):
        raise InputError(
            "optimizer() must return None, an optimiser, a list of them, or parameter groups such "
            f'as [{{"params": ..., "lr": 0.1}}] (got a {type(chosen[0]).__name__})'
        )
    given = [group["params"] for group in chosen]
    lists = [[each] if isinstance(each, torch.Tensor) else list(each) for each in given]
    return [group | {"params": each} for group, each in zip(chosen, lists, strict=True)]
