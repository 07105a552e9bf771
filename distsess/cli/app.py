"""The `distsess` command: its subcommands, and what each kind of failure looks like."""

import sys
from typing import Annotated

import typer

from distsess import __version__
from distsess.cli.cache import cache
from distsess.cli.candidate import evaluate, export, predict, sample
from distsess.cli.demo import demo
from distsess.cli.manifest import manifest
from distsess.cli.status import report, status
from distsess.cli.submit import submit
from distsess.cli.train import stop, train
from distsess.cli.verify import verify
from distsess.errors import InputError, RunError, users_traceback

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # with it, a flag is shown as if it took a value
)
for _command in (
    *(demo, train, status, stop),
    *(evaluate, predict, sample, export, report),
    *(verify, submit, manifest, cache),
):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"distsess {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train a PyTorch model. Kill it anywhere or resize it, and the same run comes out.

    A run lives in one folder. Its result is its candidate: the best state that validation saw.

    To begin, try `distsess demo`.
    """


def main() -> None:
    # A file's name need not be UTF-8, and must not keep a result from being printed.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="distsess")
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        print(users_traceback(error), file=sys.stderr)
        sys.exit(1)
