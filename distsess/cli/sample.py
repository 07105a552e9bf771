"""`distsess sample`."""

import math
from typing import Annotated

import typer

from distsess.cli.options import OwnTask, Run
from distsess.errors import InputError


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
) -> None:
    """Write text with a language model's candidate."""
    if not math.isfinite(temperature):
        raise InputError(f"--temperature: expected a finite number (got {temperature})")

    import torch

    from distsess.candidate import open_candidate
    from distsess.tasks.language_model.text_task import TextTask

    loaded = open_candidate(run, task)
    if not isinstance(loaded.task, TextTask):
        kind = type(loaded.task).__name__
        raise InputError(f"{run}: sample needs a language_model or causal_lm run, not {kind}")
    torch.manual_seed(seed)
    for _ in range(count):
        print(loaded.task.sample(loaded.model, prefix, temperature, max_length), flush=True)
