import sys
from typing import Annotated

import typer

from distsess.cli.options import ConfigFile, Overrides


def manifest(
    config: ConfigFile,
    image: Annotated[str, typer.Option(help="An image that holds distsess and your task's code.")],
    overrides: Overrides = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A Secret whose keys become environment variables."),
    ] = None,
    volume: Annotated[
        list[str] | None,
        typer.Option(metavar="CLAIM:/PATH", help="A ReadWriteMany claim to mount in every pod."),
    ] = None,
    memory: Annotated[str, typer.Option(help="Memory of the head and of each worker.")] = "8Gi",
) -> None:
    """Print a KubeRay RayJob that trains CONFIG."""
    from distsess.config.keys import Config
    from distsess.deploy.rayjob import as_yaml, ray_job

    settings = Config.from_yaml(config, overrides or ())
    job, notes = ray_job(settings, image, memory, secret or (), volume or ())
    print(as_yaml(job), end="")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
