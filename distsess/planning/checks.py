"""What the configuration alone cannot show: faults in the task, and in the sizes of its data."""

from collections.abc import Mapping, Sequence

import torch

from distsess.config.durations import Duration
from distsess.config.keys import Config
from distsess.control.criterion import check_pairs
from distsess.control.order import STREAM_HEAD
from distsess.control.plan import Plan
from distsess.control.timeline import Progress
from distsess.engine.datasets import Data, for_a_trial
from distsess.engine.hook import Hook
from distsess.engine.optimizers import build_optimizer, check_sharded, optimizer_config
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.feed.fingerprint import fingerprint
from distsess.feed.stream import Stream
from distsess.feed.stream_reader import SEED_IT, UNREPEATABLE

NO_LENGTH = "needs the length of the training data, which a stream does not tell"


def check_methods(task: Task) -> None:
    """`self.model = ...` is a habit from other trainers, and here it hides a method.

    `sharded_blocks` is newer than users' tasks, which may have that name for something else.
    """
    for name in (name for name, value in vars(Task).items() if callable(value)):
        value = getattr(task, name)
        if name != "sharded_blocks" and (not callable(value) or isinstance(value, torch.nn.Module)):
            raise InputError(
                f"task: {type(task).__name__}.{name} is a {type(value).__name__}, which hides the "
                f"method Task.{name}(). Give that attribute another name."
            )


def check_hooks(hooks: Sequence[object]) -> None:
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise InputError(f"hooks: expected instances of distsess.Hook (got {hook!r})")


def check_sharding(config: Config, task: Task) -> None:
    """The workers check the optimisers that they build. This is what can be known before."""
    if not config.cluster.sharding:
        return
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 13):
        raise InputError(
            f"cluster.sharding: needs torch 2.13 or later, and this is {torch.__version__}"
        )
    if type(task).optimizer is Task.optimizer:
        weight = torch.nn.Parameter(torch.zeros(1, 1))
        check_sharded([build_optimizer(optimizer_config(config), [weight])], config.reproducible)


def check_sizes(plan: Plan) -> None:
    config, samples = plan.config, plan.samples
    if "train" not in samples:
        raise InputError('the task has no training data: dataset("train") returned None')
    largest = max(size for _, size in config.batch.schedule)
    if config.batch.drop_last and largest > plan.training.samples:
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
        check_pairs(validation, plan.evaluation(validation.split).epoch_end(Progress()).updates)


def check_stream(plan: Plan) -> None:
    """Refuses what would need an epoch's length before the epoch has ended."""
    if plan.training.has_length:
        return
    validation, schedule = plan.config.validation, plan.config.optimizer.schedule
    if plan.validates and validation.per_epoch > 1:
        raise InputError(
            f"validation.per_epoch: {validation.per_epoch} {NO_LENGTH}. Set validation.every "
            "instead, such as '500 updates'."
        )
    spans = {"warmup": schedule.warmup, "over": schedule.over}
    spans["every"] = schedule.every if schedule.type == "exponential" else None
    for key, span in spans.items():
        if isinstance(span, Duration) and span.unit == "epochs":
            raise InputError(
                f"optimizer.schedule.{key}: {span} {NO_LENGTH}. Set it in updates or samples."
            )


def try_streams(plan: Plan, datasets: Mapping[str, Data]) -> None:
    """Those for evaluation, which would otherwise first be read after hours of training."""
    for split, data in datasets.items():
        if isinstance(data, Stream) and split != "train":
            count = min(STREAM_HEAD, plan.evaluation(split).samples)
            first, again = (fingerprint(for_a_trial(data, count, plan.seed)) for _ in range(2))
            if first != again:
                raise InputError(
                    f"{data.name} {UNREPEATABLE}: it begins otherwise each time. {SEED_IT}"
                )
