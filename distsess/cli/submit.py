"""The command that sends a run to a Ray cluster: `submit`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from distsess.cli.options import ConfigFile, Overrides
from distsess.errors import InputError, RunError
from distsess.launch.backstop import INTERRUPTED
from distsess.redaction import redact

_COMMAND_NOT_FOUND = 127
_KILLED_UNDER_A_SHELL = 137


def submit(
    config: ConfigFile,
    address: Annotated[str, typer.Option(metavar="URL", help="Ray's dashboard: http://HEAD:8265.")],
    overrides: Overrides = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's ID and leave it running.")
    ] = False,
    env: Annotated[
        list[str] | None,
        typer.Option("--env", metavar="NAME[=VALUE]", help="A variable for the job. No secrets."),
    ] = None,
    pip: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE_OR_REQUIREMENT", help="Packages to install for the job."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Ray's own log.")] = False,
) -> None:
    """Train CONFIG as a Ray job, in a copy of the current folder. Ctrl-C saves and stops it."""
    from distsess.config.keys import Config
    from distsess.deploy.submission import send_job

    settings = Config.from_yaml(config, overrides or ())
    job = send_job(settings, address, env or (), pip or (), verbose)
    print(job.id, flush=True)
    if detach:
        return
    try:
        status = job.follow(_show)
    except KeyboardInterrupt:
        job.stop()
        _show(f"asked job {job.id} to save and stop; Ctrl-C again leaves without waiting\n")
        status = job.follow(_show)
    _exit_as_the_job_did(job.id, status)


def _show(text: str) -> None:
    print(redact(text), end="", file=sys.stderr, flush=True)


def _killed(job_id: str, signal: int) -> str:
    return f"job {job_id} was killed by signal {signal}; submit it again to resume"


def _exit_as_the_job_did(job_id: str, status: int | None) -> None:
    if status is None:
        _show(f"job {job_id} was stopped; submit it again to resume\n")
        raise typer.Exit(INTERRUPTED)
    if status == _COMMAND_NOT_FOUND:
        raise InputError("distsess is not installed on the cluster, or not on the PATH of its Ray")
    if status < 0:
        raise RunError(_killed(job_id, -status))
    if status == _KILLED_UNDER_A_SHELL:
        _show(f"{_killed(job_id, 9)}\n")
        raise typer.Exit(status)
    ignores = [name for name in (".gitignore", ".rayignore") if Path(name).exists()]
    if ignores and status not in (0, INTERRUPTED):
        _show(f"note: files named in {' and '.join(ignores)} were not sent with the job\n")
    raise typer.Exit(status)
