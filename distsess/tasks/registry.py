"""Turns names in the configuration into objects."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from distsess.config.keys import Named
from distsess.config.sections import parse_section
from distsess.engine.task import Task
from distsess.errors import InputError, how_to_install, shortened, suggestion

BUILT_IN = {
    "causal_lm": "distsess.tasks.causal_lm:CausalLM",
    "dssm": "distsess.tasks.dssm:Dssm",
    "language_model": "distsess.tasks.language_model:LanguageModel",
    "tabular": "distsess.tasks.tabular:Tabular",
}
_MOST_PACKAGES = 50


def import_object(path: str, key: str) -> Any:
    """The object at `module:name`, with the current folder importable. Errors name `key`."""
    module_name, _, name = path.partition(":")
    if not name or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(
            f"{key}: expected module:name, such as my_task:MyTask (got {shortened(path)!r})"
        )
    if module_name.count(".") >= _MOST_PACKAGES:  # importing recurses once for each
        raise InputError(f"{key}: more than the limit of {_MOST_PACKAGES} nested packages")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        hint = "; leave out the .py" if module_name.endswith(".py") else how_to_install()
        raise InputError(f"{key}: no module {module_name!r} here or installed{hint}") from None
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise InputError(f"{key}: {module_name} has no {name!r}; {suggestion(name, public)}")
    return getattr(module, name)


def _task_class(named: Named) -> Any:
    if ":" not in named.name and named.name not in BUILT_IN:
        hint = suggestion(named.name, BUILT_IN)
        raise InputError(f"task.name: {named.name!r} is not built in, nor module:Class; {hint}")
    return import_object(BUILT_IN.get(named.name, named.name), "task.name")


def check_if_built_in(named: Named) -> None:
    """Checks the arguments alone, for a task whose data and packages are on another machine."""
    if ":" not in named.name:
        options = sys.modules[_task_class(named).__module__].Options
        parse_section(options, named.arguments, "task")


def build_task(named: Named) -> Task:
    kind = _task_class(named)
    if not (inspect.isclass(kind) and issubclass(kind, Task)):
        raise InputError(f"task.name: {named.name} is not a subclass of distsess.Task")
    if inspect.isabstract(kind):
        missing = ", ".join(sorted(kind.__abstractmethods__))
        raise InputError(f"task.name: {named.name} must define {missing}")
    task: Task = call_with(kind, named.arguments, "task")
    return task


def describe_built_in(task: Task) -> dict[str, Any] | None:
    """Its name and every argument, so that a stored run depends on no release's defaults."""
    kind = type(task)
    for name, path in BUILT_IN.items():
        module, _, class_name = path.partition(":")
        if kind.__qualname__ == class_name and kind.__module__.startswith(module):
            return {"name": name, **task.options.model_dump(mode="json")}  # type: ignore[attr-defined]
    return None


def call_with(build: Callable[..., Any], arguments: dict[str, Any], key: str) -> Any:
    """Calls `build`, first refusing arguments that its signature would not take."""
    parameters = inspect.signature(build).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in arguments.keys() - named.keys():
            raise InputError(f"{key}.{shortened(name)}: unknown key; {suggestion(name, named)}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{key}.{name}: this key is required")
    return build(**arguments)
