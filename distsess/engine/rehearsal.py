"""Tries a copy of a task on a few samples, for habits that are right only on one worker."""

import gc
import logging
import math
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from distsess.control.commands import whole_pass
from distsess.control.order import Order
from distsess.control.plan import Plan
from distsess.control.sums import Sum, Sums, added
from distsess.control.timeline import Progress
from distsess.engine.buffers import KeptBuffers
from distsess.engine.datasets import source_of
from distsess.engine.measurer import Measurer, on_host, whole_batch
from distsess.engine.task import Dataset, Task
from distsess.engine.understudy import understudy
from distsess.errors import one_line
from distsess.feed.cut import Dealer, DealtBatch
from distsess.feed.seeding import borrowed_generators, seed_generators
from distsess.feed.source import Source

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

    def warn(self) -> None:
        for text in self.warnings:
            logging.getLogger("distsess").warning("%s", text)


def rehearse_task(
    plan: Plan,
    task: Task,
    datasets: Mapping[str, Dataset],
    device: torch.device,
    interruption: Callable[[], str | None] = lambda: None,
) -> Findings:
    """Call it before the run's own model is built, so that the two never need room together.

    It raises nothing: a fault of the task is for the run to meet, where it can be explained.
    """
    if plan.config.cluster.sharding:
        return Findings(obstacle="a sharded model may not fit one process")
    findings, models = Findings(), weakref.WeakSet[nn.Module]()

    def give_way(*_: Any) -> None:
        if reason := interruption():
            raise InterruptedError(reason)

    def on_a_copy() -> None:
        with borrowed_generators(), understudy(task, datasets) as copies:
            rehearsal = _Rehearsal(plan, *copies, device, findings)
            models.add(rehearsal.measurer.model)
            rehearsal.measurer.register_forward_pre_hook(give_way)
            rehearsal.run()

    try:
        on_a_copy()
    except Exception as error:
        findings.obstacle = one_line(error)
        traceback.clear_frames(error.__traceback__)
    if models:  # it is in a cycle. Collecting is too slow to do always
        gc.collect()
    return findings


class _Rehearsal:
    def __init__(
        self,
        plan: Plan,
        task: Task,
        datasets: Mapping[str, Dataset],
        device: torch.device,
        findings: Findings,
    ) -> None:
        config = plan.config
        self._plan, self._task, self._datasets, self._findings = plan, task, datasets, findings
        self.measurer = Measurer(task, config.updated({"compile": False}), plan.seed, device)
        self._model = self.measurer.model
        size = min(config.batch.schedule[0][1], plan.samples["train"])
        share = config.batch.micro_size or -(-size // config.cluster.fewest)
        fitting = max(share, min(2 * share, 4))  # with no gradient. A half of one has no others
        self._half = min(_MOST_SAMPLES, size, fitting) // 2
        narrow = any(p.is_floating_point() and p.itemsize < 4 for p in self._model.parameters())
        rounding = 1e-4 if device.type == "cpu" else 5e-3  # a GPU may use TF32
        self._tolerance = 3e-2 if narrow or config.precision == "bf16" else rounding

    def run(self) -> None:
        # Compiling would be slow, and what it learns of shapes would choose the run's kernels.
        with (
            _left_as_found(self.measurer),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            try:
                if self._half:
                    self._look_at_the_cut()
            finally:
                if type(self._task).summarize is not Task.summarize:
                    self._look_for_kept_outputs()

    def _look_at_the_cut(self) -> None:
        if layers := self._train_calmly():
            self._findings.batch_norm = (
                f"The loss depends on how a batch is cut: BatchNorm ({layers[0] or 'the model'}) "
                "sees one micro-batch at a time. Set batch.micro_size to get the same cut at any "
                "number of workers, or use GroupNorm or LayerNorm, which ignore the cut."
            )
        gaps: list[float] = []
        for turn in range(_ROUNDS):
            whole, halves = self._whole_and_halves(turn)
            gaps.append(gap := added(halves)["loss"].mean - whole.mean)
            means = [abs(sums["loss"].mean) for sums in halves if sums["loss"].count]
            # Random draws give a gap too, but another each time.
            is_steady = min(map(abs, gaps)) > max(gaps) - min(gaps)
            if not (is_steady and abs(gap) > self._tolerance * max(means, default=math.inf)):
                return
        self._findings.cut = (
            f"The loss depends on how a batch is cut: {2 * self._half} samples give "
            f"{whole.mean:.5g} whole and {whole.mean + gap:.5g} in halves, so workers and "
            "batch.micro_size change what is trained. If measure() compares samples, as in-batch "
            "negatives do, take the others from ds.gather. Otherwise check that ds.Sum gets a "
            "total and not a mean, and that padding is masked."
        )

    def _train_calmly(self) -> list[str]:
        """Training mode, but for layers known to draw or to depend on the cut. Names the latter."""
        self.measurer.eval()  # so that it asks for no gradient
        self._model.train()
        layers = dict(self._model.named_modules())
        normalising = [n for n, m in layers.items() if isinstance(m, _BatchNorm) and m.training]
        for layer in layers.values():
            if isinstance(layer, (_BatchNorm, *_RANDOM_LAYERS)):
                layer.training = False
        return normalising

    def _whole_and_halves(self, turn: int) -> tuple[Sum, list[Sums]]:
        """`turn` chooses the random draws. The samples are always the same."""
        source, gathered = self._source("train", turn, training=True), list[Tensor]()
        start = Progress(updates=turn)
        samples = source.samples(start, 2 * self._half)

        def record(batch: DealtBatch, tensor: Tensor) -> Tensor:
            self._findings.gathers = True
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
        size, samples = max(2 * self._half, 1), self._plan.samples[split]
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
        """It never calls `set_epoch`, which may shuffle data that the copy shares with the run."""
        plan = self._plan
        order = Order(plan.samples[split], plan.seed if plan.config.batch.shuffle else None)
        return source_of(self._task, self._datasets[split], order, plan.seed + turn, training)


@contextmanager
def _left_as_found(measurer: Measurer) -> Iterator[None]:
    """For a `model()` that hands out one global object, which no copy of the task holds."""
    buffers = KeptBuffers(measurer.stored_buffers)
    buffers.keep()
    flags = [(parameter, parameter.requires_grad) for parameter in measurer.parameters()]
    try:
        yield
    finally:
        buffers.put_back()
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
