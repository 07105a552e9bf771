"""One output in CNTK's text layouts: `real`, `category` or `sparse`."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TextIO

import numpy as np
from pydantic import Field

from distsess.config.sections import Section
from distsess.errors import InputError
from distsess.formats.lines import read_lines
from distsess.formats.predictions import Outputs, on_host

Kind = Literal["real", "category", "sparse"]
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\s": " "}
log = logging.getLogger("distsess")


class Layout(Section):
    labels: Annotated[str, Field(min_length=1)] | None = None
    """A file with one label on each line, in index order. Null takes the output's own, if any."""
    transpose: bool = True
    """One row for each step. False gives one for each dimension."""
    precision: Annotated[str, Field(pattern=r"^-?[0-9]{0,2}(\.[0-9]{1,2})?$")] = ""
    """What stands between `%` and `f` in a printf format, such as `.3`."""
    prologue: str = ""
    epilogue: str = ""
    sequence_separator: str = ""
    sequence_prologue: str = ""
    sequence_epilogue: str = "\n"
    element_separator: str = " "
    sample_separator: str = "\n"


def write_cntk(batches: Iterable[Outputs], file: TextIO, kind: Kind, layout: Layout) -> None:
    """A sample's output is a sequence: one step if it is a number or vector, else one a row."""
    given = _read_labels(layout.labels) if layout.labels else None
    file.write(layout.prologue)
    position = 0
    for number, outputs in enumerate(batches):
        name = _only_numeric(outputs)
        for sample in on_host(outputs[name]):
            steps = _steps(sample)
            if given is not None and len(given) != steps.shape[1]:
                problem = f"{len(given)} labels for {steps.shape[1]} dimensions, so none are used"
                log.warning("%s: %s", layout.labels, problem)
                given = None
            labels = given or (list(sample) if isinstance(sample, Mapping) else None)
            common = _ESCAPES | {"%s": name, "%n": str(number)}
            own = common | {"%d": str(position), "%x": f"{steps.shape[1]} {len(steps)}"}
            between = _expand(layout.element_separator, common)
            rows = [between.join(row) for row in _rows(steps, kind, layout, labels)]
            file.write(_expand(layout.sequence_separator, common) if position else "")
            file.write(_expand(layout.sequence_prologue, own))
            file.write(_expand(layout.sample_separator, own).join(rows))
            file.write(_expand(layout.sequence_epilogue, common))
            position += 1
    file.write(layout.epilogue)


def _read_labels(path: str) -> list[str]:
    lines = read_lines(path, "utf-8", "save it as UTF-8")
    return [label for line in lines if (label := line.strip())]


def _only_numeric(outputs: Outputs) -> str:
    def is_numeric(values: Any) -> bool:
        try:
            _steps(values[0])
        except (TypeError, ValueError):
            return False
        return True

    names = [name for name, values in outputs.items() if is_numeric(values)]
    if len(names) != 1:
        choices = f"--select one of {', '.join(names)}" if names else "there is none"
        raise InputError(f"--format: this format writes one numeric output; {choices}")
    return names[0]


def _steps(sample: Any) -> Any:
    values = list(sample.values()) if isinstance(sample, Mapping) else on_host(sample)
    steps = np.atleast_2d(values).astype(np.float64, casting="same_kind")
    return steps.reshape(len(steps), -1) + 0.0  # which turns negative zero into zero


def _expand(text: str, meanings: Mapping[str, str]) -> str:
    return re.sub(r"\\.|%.", lambda found: meanings.get(found[0], found[0]), text)


def _rows(steps: Any, kind: Kind, layout: Layout, labels: list[str] | None) -> list[list[str]]:
    real = f"%{layout.precision}f"
    if kind == "sparse":
        return _sparse_rows(steps, real, layout.transpose, labels)
    if kind == "real":
        rows = [[real % value for value in step] for step in steps.tolist()]
    else:  # as in CNTK, the last of equal maxima wins
        best = steps.shape[1] - 1 - steps[:, ::-1].argmax(1) if steps.size else []
        style = f"%{layout.precision}{'s' if labels else 'd'}"
        rows = [[style % (labels[index] if labels else index)] for index in best]
    return rows if layout.transpose else [list(row) for row in zip(*rows, strict=True)]


def _sparse_rows(
    steps: Any, real: str, by_index: bool, labels: list[str] | None
) -> list[list[str]]:
    places = np.argwhere(steps.T)[:, ::-1] if by_index else np.argwhere(steps)
    entries = []
    for step, index in places:
        value = "" if steps[step, index] == 1 else real % steps[step, index]
        label = f"={labels[index]}" if labels else ""
        entries.append(f"{value}[{index}{label}{f';{step}' if len(steps) > 1 else ''}]")
    return [[entry] for entry in entries] if by_index else [entries]
