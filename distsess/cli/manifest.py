"""The command that describes a run to Kubernetes: `manifest`."""

import sys
from pathlib import Path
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
    workers_per_pod: Annotated[
        int, typer.Option(metavar="N", help="How many workers, and so GPUs, share a pod.")
    ] = 1,
    worker_pod: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A pod template to merge into the workers'.")
    ] = None,
    head_pod: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A pod template to merge into the head's.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="The job's namespace.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A label for the job and its pods, or its queue."),
    ] = None,
) -> None:
    """Print a KubeRay RayJob that trains CONFIG."""
    from distsess.config.keys import Config
    from distsess.deploy.rayjob import Pool, as_yaml, ray_job

    settings = Config.from_yaml(config, overrides or ())
    pool = Pool(
        image=image,
        memory=memory,
        secrets=secret or (),
        volumes=volume or (),
        namespace=namespace,
        labels=label or (),
        workers_per_pod=workers_per_pod,
        head_pod=head_pod,
        worker_pod=worker_pod,
    )
    job, notes = ray_job(settings, pool)
    print(as_yaml(job), end="")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
