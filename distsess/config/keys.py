"""Every configuration key. docs/configuration.md is generated from this file."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from distsess.config.batch_sizes import BatchSize, Schedule, as_schedule, checked_size
from distsess.config.durations import (
    DataPeriod,
    DataPeriodOrShare,
    Duration,
    Period,
    Share,
    WallTime,
)
from distsess.config.resuming import Fixed, Free, FreeUnlessPaired, FreeUnlessReproducible, Keeps
from distsess.config.sections import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    Unused,
)
from distsess.config.text import MAX_BYTES, check_size, flattened, merged, parse_yaml, with_override
from distsess.errors import InputError, shortened
from distsess.redaction import redact, redact_tree

Size = Annotated[BatchSize, BeforeValidator(checked_size)]
Goal = Literal["min", "max"]

# Each is beyond any real use. They turn a slip of the keyboard into a refusal.
MAX_WORKERS = 100_000
MAX_THREADS = 1024
MAX_NAME = 500  # MLflow's limit for an experiment
_LONGEST_TAG = 5000  # what every store of MLflow takes
_LONGEST_FILE_NAME, _LONGEST_PATH, _LONGEST_S3_KEY = 255, 4096, 1024
_ROOM_FOR_A_RUNS_FILES = 64
_LONGEST_WAIT = 1e9  # timers count nanoseconds in 63 bits, and some wait a few times this long

Workers = Annotated[Count, Field(le=MAX_WORKERS)]
Name = Annotated[str, Field(max_length=MAX_NAME)]
Address = Annotated[str, Field(max_length=2 * _LONGEST_PATH)]


def _checked_folder(place: str) -> str:
    if "\0" in place:
        raise ValueError("a folder's name cannot hold a NUL character")
    remote = "://" in place
    path = redact(place).partition("?")[0].split("/", 3)[-1] if remote else place
    longest = (_LONGEST_S3_KEY if remote else _LONGEST_PATH) - _ROOM_FOR_A_RUNS_FILES
    if len(os.fsencode(path)) > longest:
        raise ValueError(f"longer than the limit of {longest:,} bytes")
    if not remote and max(map(len, os.fsencode(path).split(b"/"))) > _LONGEST_FILE_NAME:
        raise ValueError(f"a name in it is longer than the limit of {_LONGEST_FILE_NAME} bytes")
    return place


def _path_as_text(place: Any) -> Any:
    return str(place) if isinstance(place, Path) else place


Folder = Annotated[Address, AfterValidator(_checked_folder), BeforeValidator(_path_as_text)]


class Named(Section):
    """Something to build by name. Every other key is one of its arguments."""

    model_config = ConfigDict(extra="allow")
    name: Name

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class BatchConfig(Section):
    """The keys under `batch`: the size and order of training batches."""

    size: Fixed[Size] = 32
    """Samples in one update, over all workers. Or a schedule: `{0 epochs: 32, 2 epochs: 64}`,
    or a list of sizes and `[repeats, size]` pairs that each last `epoch_size` samples."""
    epoch_size: Fixed[Count | None] = None
    """How many samples each entry lasts when `size` is a list."""
    micro_size: FreeUnlessReproducible[Count | None] = None
    """Samples in one forward pass. Null is a quarter of the batch with `reproducible`,
    and otherwise a worker's share at the most workers."""
    shuffle: Fixed[bool] = True
    """Visit the samples in a new seeded order each epoch."""
    drop_last: Fixed[bool] = False
    """Leave out the short batch at the end of an epoch."""
    loader_workers: Free[Annotated[Natural, Field(le=MAX_THREADS)]] = 0
    """Processes that load training batches ahead, for each worker."""

    @property
    def schedule(self) -> Schedule:
        return as_schedule(self.size, self.epoch_size)

    @model_validator(mode="after")
    def _has_a_schedule(self) -> Self:
        as_schedule(self.size, self.epoch_size)
        return self

    def without_effect(self) -> Unused:
        if not isinstance(self.size, list):
            yield ("epoch_size",), "size is not a list"


class ScheduleConfig(Section):
    """The keys under `optimizer.schedule`: how the learning rate follows progress."""

    type: Fixed[Literal["constant", "linear", "cosine", "step", "exponential"]] = "constant"
    """How the rate falls after the warm-up. Annealing multiplies it."""
    warmup: Fixed[DataPeriodOrShare | None] = None
    """The rate rises linearly over this much. A share such as `3%` is of the updates in `over`,
    rounded up."""
    over: Fixed[DataPeriod | None] = None
    """Where `linear` and `cosine` end, and what a `warmup` in per cent is a share of. Null fixes it
    at the budget that the run starts with."""
    every: Fixed[DataPeriod] = Duration(1, "epochs")
    """`step` and `exponential` multiply the rate by `factor` over each such period."""
    factor: Fixed[Annotated[Positive, Field(le=1)]] = 0.5
    """See `every`."""
    floor: Fixed[Fraction] = 0.0
    """The share of `lr` that the schedule ends at, or never falls below."""

    @property
    def ends(self) -> bool:
        return self.type in ("linear", "cosine")

    @property
    def needs_over(self) -> bool:
        return self.ends or isinstance(self.warmup, Share)

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        ending, periodic = ("linear", "cosine"), ("step", "exponential")
        uses = {"over": ending, "every": periodic, "factor": periodic, "floor": ending + periodic}
        if self.needs_over:
            del uses["over"]
        for key, types in uses.items():
            if (
                self.type not in types
                and getattr(self, key) != type(self).model_fields[key].default
            ):
                raise ValueError(f"{key} needs the type {' or '.join(types)}, not {self.type}")
        return self


class OptimizerConfig(Named):
    """The keys under `optimizer`. Any other key is an argument of the optimiser."""

    name: Fixed[Name] = "adamw"
    """A class in `torch.optim`, in any case. Keys not listed here are its arguments."""
    lr: Fixed[NonNegative] = 1e-3
    """The learning rate before the schedule and annealing, for the mean gradient."""
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    clip_norm: Fixed[Positive | None] = None
    """Limit on the norm of the mean gradient."""
    clip_step: Fixed[Positive | None] = None
    """Limit on the norm of the optimiser's step, after adaptive scaling and before the rate."""
    l1: Fixed[NonNegative] = 0.0
    """After each step, shrink every weight towards zero by `rate * l1`."""
    l2: Fixed[NonNegative] = 0.0
    """Add `l2 * weight` to the gradient."""
    momentum_time_constant: Fixed[Positive | None] = None
    """Momentum in samples: it is `exp(-batch / this)`. For SGD and the Adam family."""
    skip_spikes: Fixed[bool] = False
    """Skip an update whose loss or gradient norm is far above the recent ones. False warns."""


class TestConfig(Section):
    """The keys under `test`: the one pass over the test split at the end."""

    __test__ = False  # pytest would collect it from users' test modules

    batch_size: Free[Size | None] = None
    """Samples in one batch, over all workers, or a schedule by samples read. Null uses the first
    training size."""
    epoch_size: Free[Count | None] = None
    """How many samples each entry lasts when `batch_size` is a list."""
    max_samples: Free[Count | None] = None
    """Read only this many, from the start."""

    @model_validator(mode="after")
    def _has_a_schedule(self) -> Self:
        as_schedule(self.batch_size or 1, self.epoch_size)
        return self

    def without_effect(self) -> Unused:
        if not isinstance(self.batch_size, list):
            yield ("epoch_size",), "batch_size is not a list"


class ValidationConfig(TestConfig):
    """The keys under `validation`: when readings are taken, and what they decide."""

    batch_size: FreeUnlessPaired[Size | None] = None
    """Samples in one batch, over all workers, or a schedule by samples read. Null uses the first
    training size. A schedule that is written as a mapping is always fixed."""
    epoch_size: FreeUnlessPaired[Count | None] = None
    """How many samples each entry lasts when `batch_size` is a list."""
    max_samples: Fixed[Count | None] = None
    """Read only this many, from the start."""
    per_epoch: Fixed[Natural] = 1
    """Validation points in each epoch. 0 turns validation off."""
    every: Fixed[DataPeriod | None] = None
    """The distance between validation points, in place of `per_epoch`."""
    readings: Fixed[Count] = 7
    """Readings in a window, one for each update up to the point."""
    average: Fixed[bool] = False
    """Keep a running average of the weights. Readings, the candidate and the test use it."""
    statistic: Fixed[Name | Callable[[list[float]], float]] = "median"
    """Combines the readings: `median`, `mean`, `min`, `max`, `module:function` or a callable."""
    metric: Fixed[Name] = "loss"
    """The metric that picks the candidate. A task may name its own default."""
    goal: Fixed[Goal | None] = None
    """Whether less or more is better. Needed for a metric whose direction is not known."""
    min_improvement: Fixed[NonNegative] = 0.001
    """A new candidate must beat the old one by more than this share of its magnitude."""
    confidence: Fixed[Annotated[float, Field(ge=0.5, lt=1)] | None] = None
    """It must also win a one-sided paired t-test over the validation batches at this level."""
    require_train: Fixed[bool] = False
    """It must also be better on the whole training set."""
    patience: Free[Natural | None] = 2
    """Windows without improvement to sit out; the next one rolls back. Null sits out all."""
    anneal_factor: Fixed[Annotated[Positive, Field(le=1)]] = 0.5
    """What a roll-back multiplies the rate by."""
    split: Fixed[Name] = "validation"
    """The split that readings are taken on."""
    monitor: Free[list[Name]] = Field(default_factory=list)
    """Further splits, such as `train`, to evaluate at each window's centre and report."""

    @model_validator(mode="after")
    def _has_one_cadence(self) -> Self:
        if self.every and self.per_epoch != 1:
            raise ValueError("give per_epoch or every, not both")
        return self


class StopConfig(Section):
    """The keys under `stop`: the budgets, and the rule that may end a run sooner."""

    rule: Free[Literal["annealing-count", "epoch-count", "no-improvement"]] = "annealing-count"
    """What ends the run before its budget does."""
    max_annealings: Free[Natural] = 3
    """`annealing-count` stops at the plateau after this many."""
    max_rollbacks: Free[Natural] = 30
    """A hard cap under every rule, divergence included."""
    max_skips: Free[Natural] = 10
    """How many updates that are not finite may be skipped before the run fails."""
    min_epochs: Free[Natural] = 1
    """No rule stops the run within these epochs."""
    max_epochs: Free[Count | None] = 100
    """Epochs of progress; a roll-back rewinds them."""
    max_samples: Free[Count | None] = None
    """Samples spent, met exactly."""
    max_updates: Free[Count | None] = None
    """Updates spent."""
    max_time: Free[WallTime | None] = None
    """Time spent, over all restarts."""

    def without_effect(self) -> Unused:
        if self.rule != "annealing-count":
            yield ("max_annealings",), f"stop.rule is {self.rule}"
        if self.rule == "epoch-count":
            yield ("min_epochs",), f"stop.rule is {self.rule}"


class CheckpointConfig(Section):
    """The keys under `checkpoint`: how often to commit, and what to keep."""

    every: Free[Period | None] = Duration(600, "seconds")
    """How often to commit, beside each verdict and the end."""
    keep: Free[Count | Literal["all"]] = 2
    """How many recent states to keep, or `all`. The candidate is always kept."""
    restore: Free[bool] = True
    """False sets an old run aside at each start, as `--fresh` does."""


class ClusterConfig(Section):
    """The keys under `cluster`: how many workers train, and where."""

    workers: Free[Workers | tuple[Workers, Workers]] = 1
    """Replicas of the model, or `[min, max]` for an elastic run."""
    address: Free[Address | None] = None
    """A Ray cluster to join. Null takes `RAY_ADDRESS`, or else uses this machine."""
    launcher: Free[Literal["auto", "slurm", "none"]] = "auto"
    """Under torchrun, its processes are the workers, whatever `workers` and `address` say. `slurm`
    does the same for the tasks of `srun`. With `none`, each process trains a run of its own."""
    device: Free[Literal["auto", "cpu", "cuda"]] = "auto"
    """`auto` takes GPUs where there are any."""
    threads: FreeUnlessReproducible[Annotated[Count, Field(le=MAX_THREADS)] | Literal["auto"]] = (
        "auto"
    )
    """Threads for each worker. `auto` shares out this machine's cores, takes a Slurm task's
    CPUs, or is 1 on a Ray cluster."""
    max_restarts: Free[Natural] = 10
    """How many lost or stuck workers or nodes to recover from in one `train`, which needs Ray
    workers. Each worker may also restart its loader processes this often."""
    timeout: Free[WallTime] = Duration(600, "seconds")
    """How long one of several workers may spend on a step, save or stage of start-up before it
    counts as lost. Waiting for a cluster to find room does not count. If set, a step also has this
    long to finish after SIGTERM, in place of 20 seconds."""
    compression: Free[Literal["fp16", "bf16"] | None] = None
    """Send gradients at half precision."""
    sharding: FreeUnlessReproducible[Literal["full"] | None] = None
    """`full` spreads parameters, gradients and optimiser state over the workers."""

    @property
    def fewest(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def most(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]

    @field_validator("workers")
    @classmethod
    def _is_a_range(cls, workers: int | tuple[int, int]) -> int | tuple[int, int]:
        if isinstance(workers, tuple) and workers[0] > workers[1]:
            raise ValueError("expected [min, max] with min no larger than max")
        return workers

    @model_validator(mode="after")
    def _can_be_waited_for(self) -> Self:
        if self.timeout.amount > _LONGEST_WAIT and (self.most > 1 or self.address):
            raise ValueError(f"timeout: expected at most the limit of {_LONGEST_WAIT:g} seconds")
        return self

    def without_effect(self) -> Unused:
        if self.most == 1:
            yield ("compression",), "one worker sends no gradients"


def _checked_tags(tags: Any) -> Any:
    """A dotted name comes nested from the command line, and stays so for secrets to be found."""
    if not isinstance(tags, Mapping):
        return {} if tags is None else tags
    for name, value in flattened(tags).items():
        tag = repr(shortened(redact(name)))
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"{tag} must be text, a number or null")
        if name.lower().startswith("distsess."):
            raise ValueError(f"{tag} begins with 'distsess.', which is kept for finding the run")
        if len(text := str(value)) > _LONGEST_TAG or re.search("[\0\ud800-\udfff]", name + text):
            raise ValueError(f"{tag} must be at most {_LONGEST_TAG:,} characters of UTF-8, no NUL")
    return {str(name): value for name, value in tags.items()}


Tags = Annotated[dict[str, Any], BeforeValidator(_checked_tags)]


class TrackingConfig(Section):
    """The keys under `tracking`: MLflow, TensorBoard and how often to report."""

    enabled: Free[bool] = True
    """Mirror the run to MLflow."""
    uri: Free[Address | None] = None
    """Null takes `MLFLOW_TRACKING_URI`, or else `mlflow.db` beside the run folder."""
    experiment: Free[Annotated[Name, Field(min_length=1)]] = "distsess"
    """The MLflow experiment. If this is not set, a run keeps the one that it has, and a new run
    takes `MLFLOW_EXPERIMENT_NAME` before the default."""
    tags: Free[Tags] = Field(default_factory=dict)
    """Tags for the MLflow run, such as `{team: search}`. A null value removes one."""
    tensorboard: Free[Annotated[Folder, Field(min_length=1)] | None] = None
    """A folder or an `s3://` URI, in which the run gets a folder of TensorBoard's event files.
    It does not depend on `enabled`."""
    every: Free[Period | None] = None
    """How often to record training progress. Null is about 50 times an epoch, and 10 to 500
    updates apart."""


class Origin(Section):
    run: Annotated[Folder, Field(min_length=1)]
    """The other run's folder. `init_from: RUN` is short for this."""
    strict: bool = True
    """False takes the tensors that fit and lists the rest, as for a model with a new head."""


class Config(Section):
    """A run's settings, which cannot be changed once made. Only `run_dir` is required.

    It takes the keys of a YAML file as keyword arguments, with a dictionary or the section's class
    for each section: `Config(run_dir="runs/one", batch={"size": 64})`.

    Raises:
        InputError: A key is unknown or its value is wrong. The message has a line for each.
    """

    run_dir: Free[Annotated[Folder, Field(min_length=1)]]
    """A folder or an `s3://` URI that holds the run's whole state."""
    seed: Fixed[Natural | Literal["random"]] = 1
    """Decides initial weights, data order and dropout. `random` draws one and records it."""
    reproducible: Annotated[Fixed[bool], Keeps.CANDIDATES_VALUE] = False
    """The same bits at any number of workers."""
    precision: Fixed[Literal["float32", "float64", "bf16"] | None] = None
    """Cast the model and its inputs, or with `bf16` use autocast. Null leaves them as they are."""
    compile: Free[bool] = False
    """Run the training step through `torch.compile`."""
    init_from: Annotated[Fixed[Folder | Origin | None], Keeps.CANDIDATES_VALUE] = None
    """Start from another run's candidate, or its newest state if it has none: its weights and the
    task's fitted assets."""
    task: Fixed[Named | None] = None
    """`name` is a built-in task or `module:Class`; every other key is an argument of the task."""
    callbacks: Free[list[Named]] = Field(default_factory=list)
    """Each is `module:function`, or `{name: module:Class, ...}` with arguments."""
    hooks: Fixed[list[Named]] = Field(default_factory=list)
    """Each is a `ds.Hook` as `module:Class`, or `{name: module:Class, ...}` with arguments."""
    batch: Annotated[BatchConfig, Keeps.CANDIDATES_VALUE] = Field(default_factory=BatchConfig)
    optimizer: Annotated[OptimizerConfig, Keeps.OPEN_WINDOW] = Field(
        default_factory=OptimizerConfig
    )
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    test: TestConfig = Field(default_factory=TestConfig)
    stop: StopConfig = Field(default_factory=StopConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    cluster: Annotated[ClusterConfig, Keeps.CANDIDATES_VALUE] = Field(default_factory=ClusterConfig)
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)

    if TYPE_CHECKING:  # a plain dictionary does for any section

        def __init__(self, /, **data: Any) -> None: ...

    @classmethod
    def from_yaml(cls, path: str | Path, overrides: Sequence[str] = ()) -> Self:
        """Reads a configuration as `distsess train` does.

        Args:
            path: A YAML file.
            overrides: Changes such as `"cluster.workers=2"`, with a dotted key and a YAML value.

        Raises:
            InputError: The file cannot be read, or a key or value is wrong.
        """
        try:
            with Path(path).open("rb") as file:
                data = parse_yaml(file.read(MAX_BYTES + 1), str(path))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        if not isinstance(data, Mapping):
            raise InputError(f"{path}: expected keys such as run_dir and task")
        for override in overrides:
            data = with_override(data, override)
        check_size(data, f"{path} with its overrides" if overrides else str(path))
        return cls(**{str(key): value for key, value in data.items()})

    @property
    def origin(self) -> Origin | None:
        """`init_from`, however it was written."""
        given = self.init_from or None
        return Origin(run=given) if isinstance(given, str) else given

    def given(self) -> dict[str, Any]:
        """Only the keys that were set, as `Config(**...)` takes them."""
        return dict(_given(self))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        return type(self)(**merged(self.given(), changes))

    def recorded(self) -> dict[str, Any]:
        """Every key as JSON, with no secrets: what snapshots, manifests and MLflow hold."""
        return dict(redact_tree(to_jsonable_python(_given(self, True), fallback=_name_of)))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.reproducible and self.cluster.compression:
            raise ValueError(
                "cluster.compression: rounds differently at each size, so it cannot "
                "be used with reproducible"
            )
        if self.cluster.sharding and (self.compile or self.cluster.compression):
            key = "compile" if self.compile else "cluster.compression"
            raise ValueError(f"{key}: cannot be used with cluster.sharding")
        return self


def _given(value: Any, defaults: bool = False) -> Any:
    if isinstance(value, Section):
        return {
            key: _given(item, defaults)
            for key, item in value
            if defaults or key in value.model_fields_set
        }
    if isinstance(value, list):
        return [_given(item, defaults) for item in value]
    return str(value) if isinstance(value, Duration | Share) else value


def _name_of(value: Any) -> str:
    """A Python object in the configuration is recorded by name, which is the same at each start."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{named.__qualname__}>"
