"""`distsess predict`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import typer

from distsess.cli.options import OwnTask, Run
from distsess.cli.output import results_only
from distsess.errors import InputError, suggestion


def predict(
    run: Run,
    data: Annotated[str, typer.Option(metavar="FILE", help="The samples; they need no target.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, not to standard output.")
    ] = None,
    select: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Write only this output; repeatable.")
    ] = None,
    format: Annotated[
        Literal["csv", "real", "category", "sparse"],
        typer.Option(help="CSV, or one of CNTK's text formats."),
    ] = "csv",
    layout: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For CNTK's formats, such as precision=.3."),
    ] = None,
    task: OwnTask = None,
) -> None:
    """Write the candidate's outputs for each sample of a file, in input order."""
    from distsess.candidate import open_candidate
    from distsess.config.sections import parse_section
    from distsess.formats.cntk_writer import Layout, write_cntk
    from distsess.formats.predictions import write_csv

    if layout and format == "csv":
        raise InputError("--layout: needs --format real, category or sparse")
    style = parse_section(Layout, dict(map(_key_and_value, layout or [])), "--layout")
    if output and output.exists() and Path(data).exists() and output.samefile(data):
        raise InputError(f"--output: {output} is the file to predict on")
    with _destination(output) as file:
        with results_only():
            loaded = open_candidate(run, task)
        batches = _selected(_quietly(loaded.predict(data)), select)
        if format == "csv":
            write_csv(batches, file)
        else:
            write_cntk(batches, file, format, style)


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--layout: expected KEY=VALUE (got {text!r})")
    return key, value


def _quietly(batches: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A task may print while it works, and standard output is open only between batches."""
    while True:
        with results_only():
            outputs = next(batches, None)
        if outputs is None:
            return
        yield outputs


def _selected(
    batches: Iterable[dict[str, Any]], names: list[str] | None
) -> Iterator[dict[str, Any]]:
    for outputs in batches:
        for name in names or ():
            if name not in outputs:
                raise InputError(f"--select: no output {name!r}; {suggestion(name, outputs)}")
        yield {name: outputs[name] for name in names or outputs}


@contextmanager
def _destination(output: Path | None) -> Iterator[TextIO]:
    """A file is replaced only once all of it is written."""
    if output is None:
        yield sys.stdout
        return
    from distsess.files import written_whole

    target = output.resolve()
    with ExitStack() as stack:
        try:
            if target.exists() and not target.is_file():
                problem = "is not a file; leave it out for standard output"
                raise InputError(f"--output: {output} {problem}")
            partial = stack.enter_context(written_whole(target))
        except OSError as error:
            raise InputError(f"--output: cannot write {output}: {error.strerror}") from None
        yield stack.enter_context(partial.open("w", encoding="utf-8", newline=""))
