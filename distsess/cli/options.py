"""Arguments that several commands share. Commands import anything heavy inside their bodies."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A YAML file, such as `distsess demo` writes.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides, such as cluster.workers=2."),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The run_dir: a folder or s3:// URI.")]
OwnTask = Annotated[
    str | None,
    typer.Option("--task", metavar="MODULE:CLASS", help="Your own task, if the run used one."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
