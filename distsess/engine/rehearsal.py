"""Tries a task on a few samples, for habits that are right only on one worker.

It does so in a forked child, since nothing less is a copy of all that a task's code can reach.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from distsess.children import Child, GoneError, Parent, die_with
from distsess.control.commands import whole_pass
from distsess.control.plan import Plan
from distsess.control.sums import Sum, Sums, added
from distsess.control.timeline import Progress
from distsess.engine.datasets import Data, for_a_trial, source_of
from distsess.engine.isolation import isolate
from distsess.engine.measurer import Measurer, on_host, whole_batch, whole_model
from distsess.engine.outline import stand_in_model
from distsess.engine.task import Task
from distsess.errors import one_line
from distsess.feed.cut import Dealer, DealtBatch
from distsess.feed.seeding import seed_generators
from distsess.feed.source import Source

BRIEF_SECONDS, PATIENT_SECONDS = 3.0, 30.0
_TICK_SECONDS = 0.05
_PARAMETERS_A_SECOND = 20_000_000  # about what one thread can initialise and then try
_MOST_SAMPLES = 8
_ROUNDS = 8  # noise alone agrees with itself so well about once in 100,000 tries
_RANDOM_LAYERS = (_DropoutNd, nn.RNNBase, nn.MultiheadAttention, nn.RReLU)


@dataclass
class Findings:
    """Each text is a warning for the user."""

    batch_norm: str | None = None
    cut: str | None = None
    kept_outputs: str | None = None
    gathers: bool = False
    """Whether `measure` calls `ds.gather`."""
    obstacle: str | None = None
    """Why the rehearsal was not completed."""

    @property
    def warnings(self) -> list[str]:
        return [text for text in (self.batch_norm, self.cut, self.kept_outputs) if text]

    @property
    def full_account(self) -> list[str]:
        """The warnings and any obstacle, for one who asked for a check."""
        cut_short = f"The rehearsal on a copy of the task was cut short: {self.obstacle}"
        return self.warnings + ([cut_short] if self.obstacle else [])

    def warn(self, in_full: bool = False) -> None:
        for text in self.full_account if in_full else self.warnings:
            logging.getLogger("distsess").warning("%s", text)


def rehearse_task(
    plan: Plan,
    task: Task,
    datasets: Mapping[str, Data],
    seconds: float,
    interruption: Callable[[], str | None] = lambda: None,
) -> Findings:
    """Call it before the run's own model is built, so that the two never need room together.

    It raises nothing: a fault of the task is for the run to meet, where it can be explained.
    """
    if sys.platform != "linux":
        return Findings(obstacle="it needs Linux, to fork safely")
    findings, deadline = Findings(), time.monotonic() + seconds
    main = partial(_in_child, plan, task, datasets, seconds, os.getpid())
    try:
        with closing(Child.fork(main)) as child:
            while not (obstacle := interruption()):
                try:
                    findings, is_last = child.receive(_TICK_SECONDS)
                except TimeoutError:
                    is_last = False
                if is_last:
                    return findings
                if time.monotonic() > deadline:
                    return replace(findings, obstacle=f"it took over {seconds:g} seconds")
    except (GoneError, OSError) as error:
        obstacle = str(error)
    return replace(findings, obstacle=obstacle)


def _in_child(
    plan: Plan,
    task: Task,
    datasets: Mapping[str, Data],
    seconds: float,
    trainer: int,
    parent: Parent,
) -> None:
    """Sends the findings as they grow, since it may be killed at any moment."""
    findings = Findings()
    try:
        die_with(trainer)
        isolate(parent.fileno())
        _keep_torch_simple()
        _limit_parameters(int(seconds * _PARAMETERS_A_SECOND))
        _Rehearsal(plan, task, datasets, findings, lambda: parent.send((findings, False))).run()
    except BaseException as error:
        findings.obstacle = one_line(error)
    parent.send((findings, True))
    parent.await_end()


def _keep_torch_simple() -> None:
    """CUDA does not survive a fork, and compiling is slow."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled yet, and importing is slow
        torch.compiler.set_stance("force_eager")


def _limit_parameters(most: int) -> None:
    """Gives up on a large model while it is being built, before it takes the time or the memory."""
    sizes: dict[tuple[int, str], int] = {}
    total = 0

    def count(module: nn.Module, name: str, parameter: Tensor) -> None:
        nonlocal total
        size = 0 if is_lazy(parameter) else parameter.numel()
        total += size - sizes.get((id(module), name), 0)
        sizes[id(module), name] = size
        if total > most:
            raise MemoryError(f"the model has over {most:,} parameters")

    register_module_parameter_registration_hook(count)


class _Arithmetic(TorchFunctionMode):
    """Sees narrow floats whatever their cause: `precision`, the weights or the task's autocast."""

    was_narrow = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, Tensor) and each.is_floating_point() and each.itemsize < 4:
                self.was_narrow = True
        return result


class _Rehearsal:
    def __init__(
        self,
        plan: Plan,
        task: Task,
        datasets: Mapping[str, Data],
        findings: Findings,
        report: Callable[[], None],
    ) -> None:
        config, cpu = plan.config, torch.device("cpu")
        self._plan, self._task, self._datasets = plan, task, datasets
        self._data = cache(lambda split: for_a_trial(datasets[split], 2 * _MOST_SAMPLES, plan.seed))
        self._findings, self._report = findings, report
        build = stand_in_model if config.cluster.sharding else whole_model
        self.measurer = Measurer(
            task, config.updated({"compile": False}), plan.seed, cpu, build=build
        )
        self._model = self.measurer.model
        size = min(config.batch.schedule[0][1], len(self._data("train")))
        share = config.batch.micro_size or -(-size // config.cluster.fewest)
        fitting = max(share, min(2 * share, 4))  # with no gradient. A half of one has no others
        self._half = min(_MOST_SAMPLES, size, fitting) // 2
        for name, layer in self._model.named_modules():
            if isinstance(layer, _BatchNorm):
                layer.register_forward_pre_hook(partial(self._calm_batch_norm, name))

    @torch.no_grad()
    def run(self) -> None:
        try:
            if self._half:
                self._look_at_the_cut()
                self._report()
        finally:
            if type(self._task).summarize is not Task.summarize:
                self._look_for_kept_outputs()

    def _look_at_the_cut(self) -> None:
        arithmetic, gaps = _Arithmetic(), list[float]()
        for turn in range(_ROUNDS):
            self._train_calmly()
            with nullcontext() if turn else arithmetic:
                whole, halves = self._whole_and_halves(turn)
            gaps.append(gap := added(halves)["loss"].mean - whole.mean)
            means = [abs(sums["loss"].mean) for sums in halves if sums["loss"].count]
            is_narrow = arithmetic.was_narrow or self._plan.config.precision == "bf16"
            rounding = (3e-2 if is_narrow else 1e-4) * max(means, default=math.inf)
            # Random draws give a gap too, but another each time.
            is_steady = min(map(abs, gaps)) > max(gaps) - min(gaps)
            if not (is_steady and abs(gap) > rounding):
                return
        self._findings.cut = (
            f"The loss depends on how a batch is cut: {2 * self._half} samples give "
            f"{whole.mean:.5g} whole and {whole.mean + gap:.5g} in halves, so workers and "
            "batch.micro_size change what is trained. If measure() compares samples, as in-batch "
            "negatives do, take the others from ds.gather. Otherwise check that ds.Sum gets a "
            "total and not a mean, and that padding is masked."
        )

    def _train_calmly(self) -> None:
        """Training mode, but for layers that are known to draw."""
        self.measurer.eval()  # so that it asks for no gradient
        self._model.train()
        for layer in self._model.modules():
            if isinstance(layer, _RANDOM_LAYERS):
                layer.training = False

    def _calm_batch_norm(self, name: str, layer: nn.Module, inputs: Any) -> None:
        """Its mode counts as it is called, since `measure` may have set it."""
        cut_is_fixed = self._plan.config.batch.micro_size
        if layer.training and not cut_is_fixed and not self._findings.batch_norm:
            self._findings.batch_norm = (
                f"The loss depends on how a batch is cut: BatchNorm ({name or 'the model'}) "
                "sees one micro-batch at a time. Set batch.micro_size to get the same cut at any "
                "number of workers, or use GroupNorm or LayerNorm, which ignore the cut."
            )
            self._report()
        layer.training = False  # or it would hide any other cause

    def _whole_and_halves(self, turn: int) -> tuple[Sum, list[Sums]]:
        """`turn` chooses the random draws. The samples are always the same."""
        source, gathered = self._source("train", turn, training=True), list[Tensor]()
        start = Progress(updates=turn)
        samples = source.samples(start, 2 * self._half)

        def record(batch: DealtBatch, tensor: Tensor) -> Tensor:
            self._findings.gathers = True
            self._report()
            gathered.append(tensor)
            return tensor

        def replay(wholes: Iterator[Tensor], part: int, batch: DealtBatch, own: Tensor) -> Tensor:
            """The other half's rows are those that the whole batch gave."""
            if (whole := next(wholes)).shape != (len(samples), *own.shape[1:]):
                raise ValueError("ds.gather is given something other than a row for each sample")
            return whole.index_copy(0, torch.tensor(batch.offsets[part], device=own.device), own)

        self.measurer.gather = record
        self.measurer(Dealer(source, "predict").deal(start, samples), 0, whole := Sums())
        batch, halves = Dealer(source, "predict", self._half).deal(start, samples), [Sums(), Sums()]
        for part, sums in enumerate(halves):
            self.measurer.gather = partial(replay, iter(gathered), part)
            self.measurer(batch, part, sums)
        return on_host(whole)["loss"], list(map(on_host, halves))

    def _look_for_kept_outputs(self) -> None:
        """Measures more between two calls of `summarize`, and gives both the same sums."""
        split = next(name for name in ("validation", "test", "train") if name in self._datasets)
        size, samples = max(2 * self._half, 1), len(self._data(split))
        dealer = Dealer(self._source(split, 0, training=False), "predict")
        first, second = (
            dealer[Progress(position=min(at, max(samples - size, 0))), min(size, samples)]
            for at in (0, size)
        )
        self.measurer.gather = lambda batch, tensor: tensor
        sums = whole_pass(list(map(whole_batch, self.measurer.evaluate([first]))))
        # The first call may clear what was kept. The next two show what changes by itself.
        _, once, again = (self._summary(sums) for _ in range(3))
        self.measurer.evaluate([second])
        if self._half:
            self._train_calmly()
            self.measurer(
                Dealer(self._source("train", 0, True), "predict")[Progress(), size], 0, {}
            )
        later = self._summary(sums)
        if any(once.get(n) == again.get(n) != later.get(n) for n in again.keys() | later.keys()):
            self._findings.kept_outputs = (
                "summarize() uses something that measure() kept. On several workers it would see "
                "only rank 0's samples, and a resume would lose it. Return those outputs from "
                "measure() as ds.Rows, and summarize() gets every sample's."
            )

    def _summary(self, sums: Mapping[str, Any]) -> dict[str | None, str]:
        """As text, so that NaN equals itself. Failing on an emptied list is an answer too."""
        seed_generators("summarize", self._plan.seed)
        try:
            return {name: repr(value) for name, value in self._task.summarize(dict(sums)).items()}
        except Exception as error:
            return {None: repr(error)}

    def _source(self, split: str, turn: int, training: bool) -> Source:
        """It never calls `set_epoch`, which may be slow, or rewrite files that the run reads."""
        plan = self._plan
        shuffle = plan.seed if plan.config.batch.shuffle else None
        return source_of(self._task, self._data(split), plan.seed + turn, shuffle, training)
