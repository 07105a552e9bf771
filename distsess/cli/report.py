"""`distsess report`."""

from pathlib import Path
from typing import Annotated

import typer

from distsess.cli.options import Run
from distsess.errors import InputError


def report(
    run: Run,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .png or .svg file. The default is NAME.png here."),
    ] = None,
) -> None:
    """Draw a run: its readings, candidates, roll-backs, training loss and rate."""
    if output and output.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--output: expected a name that ends in .png or .svg (got {output})")

    from distsess.store.record import read_run
    from distsess.tracking.names import run_name
    from distsess.tracking.picture import draw

    record, name = read_run(run), run_name(run)
    output = output or Path(f"{name}.png")
    figure = draw(name, record.history(), record.result)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None
    print(output)
