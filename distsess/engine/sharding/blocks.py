"""The blocks of a sharded model: the modules whose weights are gathered, and freed, together."""

from collections import Counter
from collections.abc import Iterator

from torch.nn import Module, ModuleList, Sequential

from distsess.engine.task import Task
from distsess.errors import InputError

_LEAST_SHARE = 1 / 500
"""Of the model's bytes. A smaller block saves less than its collectives cost."""


def blocks_of(task: Task, model: Module) -> dict[str, Module]:
    """By name, each before any that holds it. What is in no block is gathered for a whole pass."""
    names = {module: name for name, module in model.named_modules()}
    given = task.sharded_blocks(model)
    chosen = set(_repeated(model, bytes_of(model)) if given is None else given)
    if strays := [each for each in chosen if each not in names or not _runs(each)]:
        raise InputError(
            "sharded_blocks() must return modules of the model that have a forward method, and "
            f"a {type(strays[0]).__name__} that it returns is not one"
        )
    chosen.discard(model)
    for compiled in filter(_is_compiled, names):
        if any(each in chosen for each in compiled.modules() if each is not compiled):
            raise InputError(
                f"cluster.sharding: {names[compiled] or 'the model'} is compiled, and a block "
                "cannot be gathered from inside that. Wrap each block in torch.compile instead."
            )
    blocks = [module for module in reversed(names) if module in chosen]
    return {names[block]: block for block in _without_ties(model, blocks)}


def _repeated(module: Module, whole: int) -> Iterator[Module]:
    """The outermost entries of lists. Those inside, such as experts, may not run on every rank."""
    for child in module.children():
        size, listed = bytes_of(child), isinstance(module, ModuleList | Sequential)
        inner = [] if listed and _is_compiled(child) else list(_repeated(child, whole))
        if listed and _runs(child) and not (inner and 2 * size > whole):
            yield from [child] if size >= _LEAST_SHARE * whole else []
        else:
            yield from inner


def _without_ties(model: Module, blocks: list[Module]) -> Iterator[Module]:
    """A weight that is also used outside a block must be there when the block is not."""
    owners = Counter(p for module in model.modules() for p in set(module.parameters(False)))
    parents = Counter(child for module in model.modules() for child in module.children())
    for block in blocks:
        own = Counter(p for module in block.modules() for p in set(module.parameters(False)))
        children = Counter(child for module in block.modules() for child in module.children())
        if all(owners[p] == count for p, count in own.items()) and all(
            parents[child] == count for child, count in children.items() if bytes_of(child)
        ):
            yield block


def _is_compiled(module: Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def _runs(module: Module) -> bool:
    return type(module).forward is not Module.forward


def bytes_of(module: Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in module.parameters())
