"""`distsess train`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from distsess.cli.options import AsJson, ConfigFile, Overrides
from distsess.cli.output import print_json, results_only
from distsess.errors import ExplainedError
from distsess.launch.interrupts import Abandoned

if TYPE_CHECKING:
    from distsess.control.config import Config

INTERRUPTED = 75


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything, print the plan and write nothing.")
    ] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Set an old run aside and start again.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a torch profiler trace to the run folder.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Ray's own log.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start a run, or resume it."""
    # Until the session takes over both signals there is nothing to save.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from distsess.control.config import Config

        settings = Config.from_yaml(config, overrides or ())
        if dry_run:
            _print_plan(settings, fresh, as_json)
            return
        with _printing_failure(settings.run_dir) if as_json else nullcontext(), results_only():
            from distsess.session import TrainingSession

            result = TrainingSession(settings).train(fresh=fresh, profile=profile, verbose=verbose)
    except Abandoned:
        print("Left without saving. The last commit is whole.", file=sys.stderr, flush=True)
        os._exit(128 + signal.SIGINT)  # a normal exit would wait for background threads
    except KeyboardInterrupt:
        print("Interrupted before training began.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    if as_json:
        print_json(result.to_dict())
    if result.state == "interrupted":
        raise typer.Exit(INTERRUPTED)


@contextmanager
def _printing_failure(run_dir: str) -> Iterator[None]:
    """An error that came before the run began has no result to print."""
    from distsess.store.record import read_run

    try:
        yield
    except Exception:
        with suppress(ExplainedError):
            if (result := read_run(run_dir).result).state == "failed":
                print_json(result.to_dict())
        raise


def _print_plan(config: "Config", fresh: bool, as_json: bool) -> None:
    import yaml

    from distsess.planning.rehearse import rehearse

    with results_only():
        plan = dict(rehearse(config, fresh))
    if as_json:
        print_json(plan)
    else:
        print(yaml.safe_dump(plan, sort_keys=False, allow_unicode=True), end="")
