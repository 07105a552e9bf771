"""The optimisers that step on a task's loss, whoever made them, and their state."""

import copy
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distsess.config.keys import OptimizerConfig
from distsess.engine.optimizers import build_optimizer, state_keys
from distsess.engine.task import Task
from distsess.engine.weights import own_copy
from distsess.errors import InputError

logger = logging.getLogger("distsess")
_HOW_TO_RUN = ("params", "param_names", "lr", "fused", "foreach", "capturable")


class OptimizerSet:
    def __init__(
        self, task: Task, model: torch.nn.Module, config: OptimizerConfig, trained: list[Tensor]
    ) -> None:
        self._task, self._model, self._config, self._trained = task, model, config, trained
        self._names: dict[Any, str] = {p: name for name, p in model.named_parameters()}
        self._warned = False
        self._build()

    def _build(self) -> None:
        given: Any = self._task.optimizer(self._model)
        chosen = list(given) if isinstance(given, Iterable) else [given] if given else []
        self.is_own = any(hasattr(each, "param_groups") for each in chosen)
        self._follows_model = not chosen
        if self.is_own and not all(hasattr(each, "param_groups") for each in chosen):
            raise InputError(
                "optimizer() must return optimisers or parameter groups, and nothing beside them. "
                "A rate's schedule goes under optimizer.schedule."
            )
        if not self.is_own:
            chosen = [build_optimizer(self._config, chosen or self._trained)]
        self.members: list[Any] = chosen
        held = [parameter for group in self.groups for parameter in group["params"]]
        self.places = len(held)
        self.parameters: list[Tensor] = list(dict.fromkeys(held))  # two may hold a tied weight
        if not all(parameter in self._names for parameter in self.parameters):
            raise InputError("optimizer() holds a parameter that is not in the model")
        self.base_rates = [float(group["lr"]) for group in self.groups]
        # A fused kernel can divide the gradient, and skip a step, with no pass or wait of ours.
        # Not by getattr: a wrapper may forward the question, and would keep the divisor.
        fused = len(chosen) == 1 and vars(chosen[0]).get("_step_supports_amp_scaling", False)
        self.kernel_scales = fused and all(p.dtype == torch.float32 for p in self.parameters)
        self.has_stepped = False
        self.is_foreign = any(type(each).__module__.split(".")[0] != "torch" for each in chosen)
        """Not one of torch's classes, so its step may draw, count or keep copies of the weights."""
        self.with_modes = [each for each in chosen if _has_modes(each)]
        """Those that, like the schedule-free ones, evaluate other weights than they train."""
        for optimizer in self.with_modes:
            optimizer.train()
        # Tells what the user has changed from what an optimiser changes by itself.
        self._options_as_built = [_options(group) for group in self.groups]
        self._kinds = [type(each).__name__ for each in chosen]

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Never kept, since loading a state may replace them."""
        return [group for optimizer in self.members for group in optimizer.param_groups]

    def cover(self, trained: list[Tensor]) -> None:
        """The configured optimiser takes in whatever is thawed. A task's own stays as it is."""
        changed = list(map(id, trained)) != list(map(id, self._trained))
        self._trained = trained
        if changed and self._follows_model:
            old = self.members[0].state
            self._build()
            self.members[0].state.update({p: old[p] for p in self.parameters if old.get(p)})
        elif changed and (left_out := set(trained) - set(self.parameters)):
            names = sorted(self._names[parameter] for parameter in left_out)
            logger.warning("No optimiser holds %s, so thawing does not train it", names[0])

    def follow_new_weights(self) -> None:
        """After `init_from`, for an optimiser that copied the weights as it was built."""
        if self.is_foreign:
            self._build()

    def state_dict(self) -> dict[str, Any]:
        first, *others = map(self._state_of, self.members)
        as_built = {"kinds": self._kinds, "groups": list(map(_described, self._options_as_built))}
        return first | {"others": others, "as_built": as_built}

    def load_state_dict(self, stored: dict[str, Any], amended: bool = False) -> None:
        if amended:
            self._build()
            if not self._can_take(stored):
                logger.info("The amended optimiser keeps other state, so it starts anew")
                return
        states = [stored, *stored.get("others", ())]
        if len(states) != len(self.members):
            raise InputError(
                f"optimizer() returns {len(self.members)} optimisers, and the run has the state "
                f"of {len(states)}. Put it back, or start a new run from this one with init_from."
            )
        for optimizer, state in zip(self.members, states, strict=True):
            self._load_into(optimizer, state)
        self.has_stepped = False
        self._reconcile(stored, amended)

    def _reconcile(self, stored: dict[str, Any], amended: bool) -> None:
        """An amendment's options replace the stored ones. Any other edit is only pointed out."""
        if "as_built" in stored:
            before = stored["as_built"]["groups"]
        else:  # format 1 has only what they have become
            before = list(map(_described, stored["groups"])) if amended else []
            amended &= not self.is_own  # whose own counters would pass for edits
        edited = set()
        for group, old, new in zip(self.groups, before, self._options_as_built, strict=False):
            changed = {key for key, text in _described(new).items() if old.get(key) != text}
            edited |= changed & old.keys()
            if amended:
                group.update({key: copy.deepcopy(new[key]) for key in changed})
        if edited and not (amended or self._follows_model or self._warned):
            self._warned = True
            logger.warning(
                "optimizer() sets another %s than the run has stored. The stored value stays.",
                " and ".join(sorted(edited)),
            )

    def _can_take(self, stored: dict[str, Any]) -> bool:
        as_built = stored.get("as_built") or {"kinds": self._kinds, "groups": stored["groups"]}
        if len(as_built["groups"]) != len(self.groups):
            return False
        if self.is_own:
            pairs = zip(as_built["groups"], map(_described, self._options_as_built), strict=True)
            # A switch such as `amsgrad` decides what state there is.
            switched = any(
                {old.get(key), text} == {"True", "False"}
                for old, new in pairs
                for key, text in new.items()
            )
            return as_built["kinds"] == self._kinds and not switched
        needed, states = cache(partial(state_keys, self._config)), stored.get("state", {})
        kept = [(p, states[self._names[p]]) for p in self.parameters if self._names[p] in states]
        return bool(kept) and all(state.keys() == needed(p.ndim) for p, state in kept)

    def _state_of(self, optimizer: Any) -> dict[str, Any]:
        """By parameter name if it can be, and without options that only say how to run here."""
        if _keeps_own_state(optimizer):
            return {"own": optimizer.state_dict()}
        groups, state = optimizer.param_groups, optimizer.state
        parameters = [parameter for group in groups for parameter in group["params"]]
        if not all(parameter in self._names for parameter in parameters):  # master weights, say
            return {"own": optimizer.state_dict(), "copies": parameters}
        return {
            "state": {self._names[p]: state[p] for p in parameters if state.get(p)},
            "groups": [_options(group) for group in groups],
            "shared": {key: value for key, value in state.items() if not isinstance(key, Tensor)},
            "inner": {name: self._state_of(each) for name, each in _inside(optimizer).items()},
        }

    def _load_into(self, optimizer: Any, stored: dict[str, Any]) -> None:
        """torch's own loading would alias the snapshot, and cast to each parameter's type."""
        if "own" in stored:
            optimizer.load_state_dict(own_copy(stored["own"], self.parameters[0].device))
            _undo_casts(optimizer.state_dict(), stored["own"])
            _match_strides(optimizer)
            held = (p for group in optimizer.param_groups for p in group["params"])
            for parameter, value in zip(held, stored.get("copies", ()), strict=False):
                parameter.detach().copy_(value)
            return
        optimizer.state.clear()
        optimizer.state.update(own_copy(stored.get("shared", {}), self.parameters[0].device))
        for group, options in zip(optimizer.param_groups, stored["groups"], strict=True):
            group.update(copy.deepcopy(options))
            counts_on_device = bool(group.get("fused") or group.get("capturable"))
            for parameter in group["params"]:
                for key, value in stored["state"].get(self._names[parameter], {}).items():
                    on_host = key in ("step", "mu_product") and not counts_on_device
                    optimizer.state[parameter][key] = _copy_for(parameter, value, on_host)
        for name, inner in _inside(optimizer).items():
            if name in stored.get("inner", ()):
                self._load_into(inner, stored["inner"][name])


def _inside(wrapper: Any) -> dict[str, Optimizer]:
    """The optimisers that it drives, which torch's `state_dict` knows nothing of."""
    return {
        f"{name}.{at}": each
        for name, value in vars(wrapper).items()
        for at, each in enumerate(value if isinstance(value, list | tuple) else [value])
        if isinstance(each, Optimizer) and each is not wrapper
    }


def _match_strides(optimizer: Any) -> None:
    """A fused kernel silently takes its state to be laid out as the parameter is."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if isinstance(parameter, Tensor) else ():
            alike = isinstance(value, Tensor) and value.shape == parameter.shape
            if alike and value.stride() != parameter.stride():
                state[key] = _copy_for(parameter, value, on_host=False)
    for inner in _inside(optimizer).values():
        _match_strides(inner)


def _has_modes(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def _keeps_own_state(optimizer: Any) -> bool:
    if not isinstance(optimizer, Optimizer):
        return hasattr(optimizer, "state_dict")
    hooked = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    return bool(hooked) or type(optimizer).state_dict is not Optimizer.state_dict


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.copy(value) for key, value in group.items() if key not in _HOW_TO_RUN}


def _described(options: Mapping[str, Any]) -> dict[str, str]:
    """As text, since an option may be any object. Its address is no part of it."""
    return {key: re.sub(r" at 0x\w+", "", repr(value)) for key, value in options.items()}


def _copy_for(parameter: Tensor, value: Any, on_host: bool) -> Any:
    if isinstance(value, list):
        return [_copy_for(parameter, entry, on_host) for entry in value]
    if isinstance(value, dict):
        return {key: _copy_for(parameter, entry, on_host) for key, entry in value.items()}
    if not isinstance(value, Tensor):
        return own_copy(value, parameter.device)
    if value.shape == parameter.shape and not on_host:  # fused kernels need the same strides too
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value.to("cpu" if on_host else parameter.device, copy=True)


def _undo_casts(loaded: Any, stored: Any) -> None:
    """A `state_dict` shares its innermost dictionaries with the optimiser, so this reaches it."""
    if isinstance(loaded, dict) and isinstance(stored, dict):
        for key in loaded.keys() & stored.keys():
            now, then = loaded[key], stored[key]
            if isinstance(now, Tensor) and isinstance(then, Tensor) and now.dtype != then.dtype:
                loaded[key] = then.to(now.device, copy=True)
            else:
                _undo_casts(now, then)
    elif isinstance(loaded, Sequence) and isinstance(stored, list | tuple):
        for pair in zip(loaded, stored, strict=False):
            _undo_casts(*pair)
