"""The commands that begin and end training: `train` and `stop`."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from distsess.children import importing
from distsess.cli.options import AsJson, ConfigFile, Overrides, Run
from distsess.cli.output import print_json, results_only
from distsess.errors import ExplainedError
from distsess.launch.backstop import INTERRUPTED, backstop
from distsess.launch.interrupts import Abandoned, GivenUp

if TYPE_CHECKING:
    from distsess.config.keys import Config
    from distsess.session import TrainingSession

_LIKE_CTRL_C = (signal.SIGTERM, signal.SIGUSR1)


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and print every key; start no run.")
    ] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Set an old run aside and start again.")
    ] = False,
    amend: Annotated[
        bool, typer.Option("--amend", help="Resume although the data or a fixed key has changed.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a torch profiler trace to the run folder.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Ray's own log.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start a run, or resume it. Ctrl-C saves and stops it.

    The exit status is 0 for finished, 1 for failed, 2 for bad input and 75 for interrupted.
    """
    since = time.monotonic()
    try:
        with _sigterm_as_ctrl_c():
            from distsess.config.keys import Config

            settings = Config.from_yaml(config, overrides or ())
            if dry_run:
                _print_plan(settings, fresh, amend, as_json)
                return
            with results_only(), importing():
                from distsess.session import TrainingSession
            session = TrainingSession(settings)
            session._since = since
            with _printing_failure(session) if as_json else nullcontext(), results_only():
                result = session.train(fresh=fresh, profile=profile, verbose=verbose, amend=amend)
    except Abandoned as why:
        print("Left without saving. The last commit is whole.", file=sys.stderr)
        _leave(INTERRUPTED if isinstance(why, GivenUp) else 128 + signal.SIGINT)
    except KeyboardInterrupt:
        print("Interrupted before training began.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    if as_json and not session._follows:
        print_json(result.to_dict())
    if result.state == "interrupted":
        if result.reason == "stopped":  # with no save, so a thread may still be stuck in one
            _leave(INTERRUPTED)
        raise typer.Exit(INTERRUPTED)


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Until the session takes over the signals there is nothing to save."""
    heard: list[float] = []
    for number in _LIKE_CTRL_C:
        signal.signal(number, signal.default_int_handler)
    try:
        with backstop(
            on_sigterm=lambda: heard.append(time.monotonic()),
            seconds_left=lambda: heard[0] - time.monotonic() if heard else 0.0,
        ):
            yield
    finally:  # torchrun signals every rank once the first has left, and that must spoil no status
        for number in _LIKE_CTRL_C:
            atexit.register(signal.signal, number, signal.SIG_IGN)


def _leave(status: int) -> NoReturn:
    """A normal exit would wait for background threads."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextmanager
def _printing_failure(session: "TrainingSession") -> Iterator[None]:
    """An error that came before the run began has no result to print."""
    from distsess.store.record import read_run

    try:
        yield
    except Exception:
        with suppress(ExplainedError):
            result = read_run(session.config.run_dir).result
            if result.state == "failed" and not session._follows:
                print_json(result.to_dict())
        raise


def _print_plan(config: "Config", fresh: bool, amend: bool, as_json: bool) -> None:
    import yaml

    from distsess.launch.environment.place import find_place

    with importing():
        from distsess.planning.dry_run import try_run

    if (place := find_place(config.cluster)) and place.rank:
        return

    class Readable(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: str, style: str | None = None) -> Any:
            return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    with results_only():
        plan = dict(try_run(config, fresh, amend))
    if as_json:
        print_json(plan)
    else:
        print(yaml.dump(plan, Dumper=Readable, sort_keys=False, allow_unicode=True), end="")


def stop(run: Run) -> None:
    """Ask a live run to save and exit."""
    from distsess.store.folder import Folder
    from distsess.store.lease import ask_to_stop, read_holder
    from distsess.store.record import read_run

    folder = Folder(run)
    holder = read_holder(folder)
    if holder and not holder.released:  # even if it seems dead, since that may be a guess
        ask_to_stop(folder, holder)
    if holder and holder.seems_alive(folder):
        print("Asked the run to save and exit.", file=sys.stderr)
    else:
        print(f"Nothing to stop: the run is {read_run(run).result.state}.", file=sys.stderr)
