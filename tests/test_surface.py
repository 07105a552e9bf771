"""Whatever is listed in surface.txt has been released: add lines, and never remove one."""

import dataclasses
import inspect
from pathlib import Path

import typer.main

import distsess as ds
from distsess.candidate import Evaluation
from distsess.cli.app import app
from distsess.control import result
from distsess.formats.cntk_writer import Layout
from distsess.formats.vocabulary import Vocabulary
from distsess.planning.dry_run import FirstWindow, Rehearsal
from distsess.planning.sizes import Disk, Memory
from distsess.tasks import protocols
from distsess.verify import Check, Verification
from docs.generate_configuration import choices_of, sections

LISTED = Path(__file__).parent / "surface.txt"
FIRST_RELEASE = LISTED.with_name("surface-0.1.txt")


def python_names():
    for name in ds.__all__:
        yield f"python {name}"
        if dataclasses.is_dataclass(value := getattr(ds, name)):
            own = vars(value).get("__annotations__", ())
            yield from (f"python {name}.{field}" for field in own)
    for kind in (ds.Task, ds.Sum):
        plain = (name for name, value in vars(kind).items() if not callable(value))
        names = {name for name in plain if name[0] != "_"} - set(getattr(kind, "__slots__", ()))
        yield from (f"python {kind.__name__}.{name}" for name in names)
    methods = [value for name, value in vars(ds.Task).items() if name[0] != "_" and callable(value)]
    methods += [ds.load, ds.Config.from_yaml, ds.Result.to_dict, Vocabulary.encode]
    methods += [ds.TrainingSession.__init__, ds.TrainingSession.train]
    yield from (f"python {call(method)}" for method in methods)
    for kind in vars(protocols).values():
        if inspect.isclass(kind) and kind.__module__ == protocols.__name__:
            optional = (value for name, value in vars(kind).items() if name[0] != "_")
            yield from (f"method {call(method).partition('.')[2]}" for method in optional)
    yield from (f"python metrics.{call(getattr(ds.metrics, name))}" for name in ds.metrics.__all__)


def call(function):
    arguments = [name for name in inspect.signature(function).parameters if name != "self"]
    return f"{function.__qualname__}({', '.join(arguments)})"


def with_choices(line, choices):
    return [line, *(f"{line}={choice}" for choice in choices)]


def commands():
    root = typer.main.get_command(app)
    for name, command in {"distsess": root, **root.commands}.items():
        for each in command.params:
            for option in each.opts:
                choices = choices_of(each.type_descriptor)
                yield from with_choices(f"command {name} {option}", choices)
    yield from (f"command predict --layout {key}" for key in Layout.model_fields)


def config_keys():
    for title, entries in sections().items():
        task = title.partition("`")[2].replace("`", " ")
        for key, field in entries:
            yield from with_choices(f"key {task}{key}", choices_of(field))


def json_fields():
    kinds = [kind for kind in vars(result).values() if dataclasses.is_dataclass(kind)]
    for kind in (*kinds, Evaluation, Check, Rehearsal, FirstWindow, Memory, Disk, Verification):
        yield from (f"json {kind.__name__}.{field}" for field in kind.__annotations__)


def surface():
    return sorted([*python_names(), *commands(), *config_keys(), *json_fields()])


def holds(line, now):
    """A function that has gained arguments keeps its earlier line too."""
    has_grown = line.endswith(")") and any(new.startswith(f"{line[:-1]}, ") for new in now)
    return line in now or has_grown


def listed(path=LISTED):
    return path.read_text().splitlines()


def test_every_listed_line_still_holds():
    now = surface()
    assert [line for line in listed() if not holds(line, now)] == []


def test_every_public_name_is_listed():
    assert sorted({*surface(), *listed()}) == listed()


def test_no_line_of_the_first_release_has_left_the_list():
    assert {*listed(FIRST_RELEASE)} <= {*listed()}


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted({*surface(), *listed()})))
