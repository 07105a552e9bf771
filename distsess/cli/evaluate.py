"""`distsess evaluate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from distsess.cli.options import AsJson, OwnTask, Run
from distsess.cli.output import print_json, results_only


def evaluate(
    run: Run,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Default: the test split, or else the validation split."),
    ] = None,
    task: OwnTask = None,
    as_json: AsJson = False,
) -> None:
    """Print exact metrics of the candidate."""
    from distsess.candidate import open_candidate

    with results_only():
        evaluation = open_candidate(run, task).evaluate(data)
    if as_json:
        print_json(asdict(evaluation))
        return
    print(f"samples {evaluation.samples:,}")
    for name, value in evaluation.metrics.items():
        count = evaluation.counts.get(name)
        print(f"{name} {value:.6g}" + ("" if count is None else f" (over {count:,})"))
