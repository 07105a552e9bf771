"""Whatever is listed in surface.txt has been released: add lines, and never remove one."""

import dataclasses
import inspect
from pathlib import Path

import typer.main

import distsess as ds
from distsess.candidate import Evaluation
from distsess.cli.app import app
from distsess.control import result
from distsess.verify import Check
from docs.generate_configuration import sections


def python_names():
    for name in ds.__all__:
        yield f"python {name}"
        if dataclasses.is_dataclass(value := getattr(ds, name)):
            own = vars(value).get("__annotations__", ())
            yield from (f"python {name}.{field}" for field in own)
    methods = [value for name, value in vars(ds.Task).items() if name[0] != "_" and callable(value)]
    methods += [getattr(ds.metrics, name) for name in ds.metrics.__all__]
    methods += [ds.load, ds.Config.from_yaml, ds.Result.to_dict]
    for method in [*methods, ds.TrainingSession.__init__, ds.TrainingSession.train]:
        arguments = [name for name in inspect.signature(method).parameters if name != "self"]
        yield f"python {method.__qualname__}({', '.join(arguments)})"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {option}" for each in command.params for option in each.opts)


def config_keys():
    for title, entries in sections().items():
        task = title.partition("`")[2].replace("`", " ")
        yield from (f"key {task}{key}" for key, _ in entries)


def json_fields():
    kinds = [kind for kind in vars(result).values() if dataclasses.is_dataclass(kind)]
    for kind in (*kinds, Evaluation, Check):
        yield from (f"json {kind.__name__}.{field.name}" for field in dataclasses.fields(kind))


def surface():
    return sorted([*python_names(), *commands(), *config_keys(), *json_fields()])


def test_the_public_surface_is_the_listed_one():
    assert surface() == (Path(__file__).parent / "surface.txt").read_text().splitlines()
