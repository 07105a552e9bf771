"""The commands that show a run: `status` in words, and `report` as a picture."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from distsess.cli.options import AsJson, Run
from distsess.cli.output import print_json
from distsess.errors import InputError

if TYPE_CHECKING:
    from distsess.store.record import RunRecord

_LATEST = 20
_REASONS = {
    "annealing-count": "the plateau outlasted stop.max_annealings",
    "no-improvement": "a lower rate brought no better candidate",
    "killed": "its process is gone",
}


def status(run: Run, as_json: AsJson = False) -> None:
    """Show where a run stood when it last saved. It says why it decided what it did."""
    from distsess.store.record import read_run

    record = read_run(run)
    for problem in record.problems:
        print(f"warning: showing an older commit: {problem}", file=sys.stderr)
    if as_json:
        print_json(record.result.to_dict())
    else:
        print("\n".join(_lines(record)))


def _lines(record: "RunRecord") -> list[str]:
    from distsess.control.events import Amended, RolledBack, Skipped, Validated
    from distsess.store.trains import newest_log
    from distsess.tracking.console_lines import conclusion, counted, describe
    from distsess.tracking.destinations import tensorboard_folder

    result, at, validation = (
        record.result,
        record.manifest.state.progress,
        record.config["validation"],
    )
    decisions = [
        event
        for event in record.history()
        if isinstance(event, Validated | RolledBack | Amended)
        or (isinstance(event, Skipped) and not event.known)
    ]
    lines = [f"({len(decisions) - _LATEST} earlier decisions)"] * (len(decisions) > _LATEST)
    lines += [str(describe(event)) for event in decisions[-_LATEST:]]
    if result.validations:
        patience, readings = validation["patience"], counted(validation["readings"], "reading")
        lines.append(
            f"A value is the {validation['statistic']} of up to {readings} "
            f"and must beat the candidate by {validation['min_improvement']:.2%}; "
            + ("no miss rolls back." if patience is None else f"miss {patience + 1} rolls back.")
        )
    if decisions:
        lines.append("")
    headline, *rest = conclusion(result)
    lines.append(headline + (f": {_REASONS[result.reason]}" if result.reason in _REASONS else ""))
    lines.append(f"At epoch {at.epoch}, update {at.update}, with lr {result.learning_rate:.3g}")
    if result.job:
        lines.append(f"Job: {result.job}")
    if result.tracking:
        lines.append(
            f"MLflow: {result.tracking.uri}, run {result.tracking.run_id or 'not sent yet'}"
        )
    if root := record.config["tracking"].get("tensorboard"):
        lines.append(f"TensorBoard: {tensorboard_folder(root, record.run_id, record.folder.place)}")
    if log := newest_log(record.folder):
        lines.append(f"Log: {record.folder.display(log)}")
    return lines + rest + _time_lines(record)


def _time_lines(record: "RunRecord") -> list[str]:
    from distsess.tracking.console_lines import describe_incident, describe_straggler, time_parts

    if not record.account:
        return []
    incidents = record.result.incidents or []
    lines = ["", f"Time: {time_parts(record.result)}"]
    lines += [f"({len(incidents) - _LATEST} earlier incidents)"] * (len(incidents) > _LATEST)
    lines += map(describe_incident, incidents[-_LATEST:])
    return lines + [describe_straggler(slow) for _, slow in record.account.stragglers]


def report(
    run: Run,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .png or .svg file. The default is NAME.png here."),
    ] = None,
) -> None:
    """Draw a run's validation, roll-backs, loss, rate and speed."""
    if output and output.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--output: expected a name that ends in .png or .svg (got {output})")

    from distsess.store.record import read_run
    from distsess.tracking.names import run_name
    from distsess.tracking.picture import draw

    record, name = read_run(run), run_name(run)
    output = output or Path(f"{name}.png")
    figure = draw(name, record.history(), record.result, record.account)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}") from None
    print(output)
