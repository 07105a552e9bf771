"""The commands that use a run's candidate: `evaluate`, `sample`, `export` and `predict`."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import typer

from distsess.children import importing
from distsess.cli.options import AsJson, OwnTask, Run
from distsess.cli.output import print_json, results_only
from distsess.errors import InputError, suggestion


def evaluate(
    run: Run,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Default: the test split, or else the validation split."),
    ] = None,
    task: OwnTask = None,
    as_json: AsJson = False,
) -> None:
    """Print the metrics of a run's best model."""
    with importing():
        from distsess.candidate import open_candidate
        from distsess.tracking.console import Console

    with results_only():
        loaded = open_candidate(run, task)
        with Console():  # for the progress of tokenising
            evaluation = loaded.evaluate(data)
    if as_json:
        print_json(asdict(evaluation))
        return
    print(f"samples {evaluation.samples:,}")
    for name, value in evaluation.metrics.items():
        count = evaluation.counts.get(name)
        print(f"{name} {value:.6g}" + ("" if count is None else f" (over {count:,})"))


def sample(
    run: Run,
    prefix: Annotated[str, typer.Option(help="The text to go on from.")] = "",
    count: Annotated[int, typer.Option(min=1, help="How many texts to write.")] = 10,
    max_length: Annotated[int, typer.Option(min=1, help="The most tokens to add to each.")] = 30,
    temperature: Annotated[
        float, typer.Option(min=0, help="Below 1 is more predictable; 0 takes the likeliest token.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Decides the draws.")] = 1,
    task: OwnTask = None,
    prompt: Annotated[
        str | None, typer.Option(help="A user's message for a chat model to answer.")
    ] = None,
) -> None:
    """Write text, or answer a prompt, with a run's best model."""
    if prefix and prompt is not None:
        raise InputError("give --prefix or --prompt, not both")
    if not math.isfinite(temperature):
        raise InputError(f"--temperature: expected a finite number (got {temperature})")

    with importing():
        import torch

        from distsess.candidate import open_candidate
        from distsess.tasks.protocols import AnswersPrompts, ContinuesText

    loaded = open_candidate(run, task)
    kind = type(loaded.task).__name__
    if prompt is not None:
        if not isinstance(loaded.task, AnswersPrompts):
            raise InputError(f"--prompt: {kind} has no answer_prompt method; use --prefix")
        write: Callable[[Any, str, float, int], str]
        write, given = loaded.task.answer_prompt, prompt
    elif isinstance(loaded.task, ContinuesText):
        write, given = loaded.task.continue_text, prefix
    else:
        raise InputError(
            f"{run}: sample needs a language_model or causal_lm run, not {kind}, "
            "which has no continue_text method"
        )
    torch.manual_seed(seed)
    for _ in range(count):
        print(write(loaded.model, given, temperature, max_length), flush=True)


def export(
    run: Run,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    format: Annotated[
        Literal["safetensors", "mlflow", "huggingface", "peft"],
        typer.Option(
            help="safetensors is the bare weights, mlflow a model to serve, huggingface a folder "
            "for from_pretrained, and peft a LoRA adapter alone."
        ),
    ] = "safetensors",
    task: OwnTask = None,
) -> None:
    """Write a run's best model in a form that other tools load."""
    with importing():
        from distsess.export.formats import export_run
        from distsess.files import is_remote

    if is_remote(out):
        raise InputError(f"{out}: export to a local folder, then copy it")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with results_only():
        export_run(run, Path(out), format, task)
    print(out)


def predict(
    run: Run,
    data: Annotated[str, typer.Option(metavar="FILE", help="The samples; they need no target.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, not to standard output.")
    ] = None,
    select: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Write only this output; repeatable.")
    ] = None,
    format: Annotated[
        Literal["csv", "real", "category", "sparse"],
        typer.Option(help="CSV, or one of CNTK's text formats."),
    ] = "csv",
    layout: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For CNTK's formats, such as precision=.3."),
    ] = None,
    task: OwnTask = None,
) -> None:
    """Write the best model's outputs for a file, in its order."""
    with importing():
        from distsess.candidate import open_candidate
        from distsess.config.sections import parse_section
        from distsess.formats.cntk_writer import Layout, write_cntk
        from distsess.formats.predictions import write_csv
        from distsess.tracking.console import Console

    if layout and format == "csv":
        raise InputError("--layout: needs --format real, category or sparse")
    style = parse_section(Layout, dict(map(_key_and_value, layout or [])), "--layout")
    if output and output.exists() and any(map(output.samefile, _local_files(data))):
        raise InputError(f"--output: {output} is the file to predict on")
    with _destination(output) as file:
        with results_only():
            loaded = open_candidate(run, task)
        batches = _selected(_quietly(loaded.predict(data)), select)
        with Console():
            if format == "csv":
                write_csv(batches, file)
            else:
                write_cntk(batches, file, format, style)


def _local_files(data: str) -> list[str]:
    from distsess.files import absolute, is_remote
    from distsess.formats.shards import list_shards

    with suppress(InputError):  # the task will judge the name, which need not be a path
        return [] if is_remote(data) else [absolute(shard.uri) for shard in list_shards(data)]
    return [data] if os.path.exists(data) else []  # noqa: PTH110  # unlike Path's, it never raises


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--layout: expected KEY=VALUE (got {text!r})")
    return key, value


def _quietly(batches: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A task may print while it works, and standard output is open only between batches."""
    while True:
        with results_only():
            outputs = next(batches, None)
        if outputs is None:
            return
        yield outputs


def _selected(
    batches: Iterable[dict[str, Any]], names: list[str] | None
) -> Iterator[dict[str, Any]]:
    for outputs in batches:
        for name in names or ():
            if name not in outputs:
                raise InputError(f"--select: no output {name!r}; {suggestion(name, outputs)}")
        yield {name: outputs[name] for name in names or outputs}


@contextmanager
def _destination(output: Path | None) -> Iterator[TextIO]:
    """A file is replaced only once all of it is written."""
    if output is None:
        yield sys.stdout
        return
    from distsess.files import written_whole

    target = output.resolve()
    with ExitStack() as stack:
        try:
            if target.exists() and not target.is_file():
                problem = "is not a file; leave it out for standard output"
                raise InputError(f"--output: {output} {problem}")
            partial = stack.enter_context(written_whole(target))
        except OSError as error:
            raise InputError(f"--output: cannot write {output}: {error.strerror}") from None
        yield stack.enter_context(partial.open("w", encoding="utf-8", newline=""))
