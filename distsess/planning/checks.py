"""What the configuration alone cannot show: faults in the task, and in the sizes of its data."""

import logging
from collections.abc import Sequence

import torch

from distsess.config.durations import Duration
from distsess.control.judge import next_window
from distsess.control.plan import Plan
from distsess.control.result import Spent
from distsess.control.state import State
from distsess.control.timeline import Progress
from distsess.engine.hook import Hook
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.feed.cut import count_parts
from distsess.redaction import hidden_keys

logger = logging.getLogger("distsess")


def check_methods(task: Task) -> None:
    """`self.model = ...` is a habit from other trainers, and here it hides a method."""
    for name in (name for name, value in vars(Task).items() if callable(value)):
        value = getattr(task, name)
        if not callable(value) or isinstance(value, torch.nn.Module):
            raise InputError(
                f"task: {type(task).__name__}.{name} is a {type(value).__name__}, which hides the "
                f"method Task.{name}(). Give that attribute another name."
            )


def check_hooks(hooks: Sequence[object]) -> None:
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise InputError(f"hooks: expected instances of distsess.Hook (got {hook!r})")


def check_sizes(plan: Plan) -> None:
    config, samples = plan.config, plan.samples
    if "train" not in samples:
        raise InputError('the task has no training data: dataset("train") returned None')
    largest = max(size for _, size in config.batch.schedule)
    if config.batch.drop_last and largest > samples["train"]:
        raise InputError(
            f"batch.size: {largest} is more than the {samples['train']} training samples, so "
            "drop_last would leave none"
        )
    validation = config.validation
    named = [("monitor", split) for split in validation.monitor] + [("split", validation.split)]
    for key, split in named:
        if split not in samples and (key, split) != ("split", "validation"):
            raise InputError(f"validation.{key}: the task has no {split!r} data")
    if validation.confidence and plan.validates:
        batches = plan.evaluation(validation.split).epoch_end(Progress()).updates
        if batches < 2:
            raise InputError(
                "validation.confidence: a paired test needs several batches; "
                "lower validation.batch_size"
            )


def mention_surprises(plan: Plan) -> None:
    config = plan.config
    if hidden := hidden_keys(config.given()):
        logger.info("Taken for secrets, so neither stored nor compared: %s", ", ".join(hidden))
    if not plan.validates:
        logger.info("No validation: the state at the end of each epoch becomes the candidate.")
    elif (fits := _shortest_early_window(plan)) < config.validation.readings:
        logger.info(
            "Validation points are only %d updates apart, so windows shrink from %d readings.",
            fits,
            config.validation.readings,
        )
    workers = config.cluster.most
    parts = count_parts(max(s for _, s in config.batch.schedule), config.batch.micro_size, workers)
    if parts < workers:
        logger.warning(
            "A batch has only %d micro-batches, so %d of %d workers will idle. Raise batch.size "
            "or lower batch.micro_size.",
            parts,
            workers - parts,
            workers,
        )


def _shortest_early_window(plan: Plan) -> int:
    """Gaps differ by at most one update, so the first two show whether any is short."""
    state, lengths = State(), [plan.config.validation.readings]
    for _ in range(2):
        window = next_window(plan, state)
        if window.closing:
            break
        lengths.append(window.last - window.first + 1)
        end = plan.training.until(state.progress, Duration(window.last, "updates"))
        state = State(progress=end, spent=Spent(end.updates, end.samples), settled=end)
    return min(lengths)
