"""`distsess export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from distsess.cli.options import OwnTask, Run
from distsess.cli.output import results_only
from distsess.errors import InputError


def export(
    run: Run,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    format: Annotated[
        Literal["safetensors", "mlflow", "huggingface"],
        typer.Option(help="Weights with the task's assets, or a model that this tool loads."),
    ] = "safetensors",
    task: OwnTask = None,
) -> None:
    """Write the candidate in a form that other tools load."""
    from distsess.export.formats import export_run
    from distsess.files import is_remote

    if is_remote(out):
        raise InputError(f"{out}: export to a local folder, then copy it")
    with results_only():
        export_run(run, Path(out), format, task)
    print(out)
