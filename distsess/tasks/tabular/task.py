"""Joins a table, its fitted schema and a network into a Task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distsess.config.sections import parse_section
from distsess.control.sums import Sum, Sums
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.formats.columns import Chunk
from distsess.formats.formats import format_of, read_chunks, split_chunks
from distsess.formats.matrices import Matrices
from distsess.formats.source import Reader, Source
from distsess.tasks.assets import FromAsset
from distsess.tasks.protocols import Columns
from distsess.tasks.registry import import_object
from distsess.tasks.tabular.columns import EncodedColumns, typical_row
from distsess.tasks.tabular.ensemble import Ensemble
from distsess.tasks.tabular.layers import Layer, parse_sizes
from distsess.tasks.tabular.network import Network, build_network
from distsess.tasks.tabular.options import Options, default_layers, default_settings
from distsess.tasks.tabular.ramps import FittedRamps, fit_ramps
from distsess.tasks.tabular.rows import EncodedTable, TableBatch
from distsess.tasks.tabular.schema import Schema, fit_schema
from distsess.tasks.tabular.targets import Classes

Side = tuple[float, int, bool]
"""A side of the training file's split: the share held out, the seed, and whether it is held."""

_OWN_LOSS = "#loss"


class Tabular(Task):
    """Predicts some columns or streams of a table from the others."""

    schema = FromAsset("schema", Schema.model_validate)

    def __init__(self, **arguments: Any) -> None:
        self.options = parse_section(Options, arguments, "task")
        self._holds_out = bool(self.options.holdout and not self.options.validation)
        self._unknown_as_zero = False

    def files(self) -> Sequence[str]:
        return [source.path for source in self.options.sources.values()]

    def prepare(self) -> None:
        if "schema" not in self.assets:
            chunks = _chunks(self.options.sources["train"], self._side("train"))
            self.assets["schema"] = fit_schema(chunks, self.options).model_dump(mode="json")
            self._fit_ramps()
        # A resumed run must compare new readings with old ones on the same scale.
        self._unknown_as_zero = self.schema.unknown_as_zero

    def _fit_new_outputs(self) -> None:
        chunks = _chunks(self.options.sources["train"], self._side("train"))
        fitted = fit_schema(chunks, self.options).keeping(self.schema)
        unchanged = [name for name, each in fitted.inputs if (name, each) in self.schema.inputs]
        self.assets["schema"] = fitted.model_dump(mode="json")
        self._unknown_as_zero = False
        self._fit_ramps(keeping=unchanged)

    def _fit_ramps(self, keeping: Sequence[str] = ()) -> None:
        if self.options.ensemble:
            rows = self._rows(self.options.sources["train"], self._side("train"))
            new = fit_ramps(self.schema.inputs, rows.matrices)
            kept = {
                name: old for name, old in self.assets.get("ramps", {}).items() if name in keeping
            }
            self.assets["ramps"] = {name: each.model_dump() for name, each in new.items()} | kept

    def defaults(self) -> Mapping[str, Any]:
        train, (target, *others) = self.options.sources["train"], self.schema.targets
        metric = "loss" if others else "accuracy" if isinstance(target, Classes) else "rmse"
        block = len(next(read_chunks(train))) if format_of(train) == "cntk_binary" else None
        return default_settings(len(self._rows(train, self._side("train"))), block, metric)

    def dataset(self, split: str) -> EncodedTable | None:
        side = self._side(split)
        source = self.options.sources.get("train" if side else split)
        if source is None:
            return None
        as_zero = self._unknown_as_zero and split in ("train", "validation")
        return replace(self._rows(source, side), unknown_as_zero=as_zero)

    def read(self, path: str) -> EncodedTable:
        source = Source(path=path).over(self.options.reader)
        try:
            return self._rows(source)
        except InputError as error:
            unscorable = _for_given_file(error)
        try:
            return self._rows(source, unscorable=unscorable)
        except InputError as error:  # the inputs are at fault, and not only the targets
            raise InputError(_for_given_file(error)) from None

    def serving_example(self) -> Columns:
        return typical_row([each for _, each in self.schema.inputs])

    def serving_dataset(self, columns: Columns) -> EncodedColumns:
        inputs = [each for _, each in self.schema.inputs]
        return EncodedColumns(columns, inputs, lambda tensors: TableBatch(tensors, [], ""))

    def collate(self, samples: TableBatch) -> TableBatch:
        return samples

    def sharded_blocks(self, model: Any) -> list[Any] | None:
        """Our own network has none: a sparse input reads its layer's weight directly."""
        return None if self.options.factory else []

    def model(self) -> torch.nn.Module:
        inputs = dict(self.schema.inputs)
        targets = {target.name: target.width for target in self.schema.targets}
        if factory := self.options.factory:
            build = import_object(factory, "task.factory")
            network = build({name: each.width for name, each in inputs.items()}, targets)
            if not isinstance(network, torch.nn.Module):
                raise InputError(f"task.factory: returned {type(network).__name__}, not a Module")
            return network
        layers, outputs = self.options.layers, sum(targets.values())
        if layers is None:
            layers = default_layers(any(each.sequence for each in inputs.values()))
        elif isinstance(layers, str):
            layers = _hidden(layers, sum(each.width for each in inputs.values()), outputs)
        layers = [*layers, Layer(size=outputs, activation="none")]
        kind: Callable[..., Network] = Network
        if self.options.ensemble:
            stored = self.assets.get("ramps", {})
            ramps = {
                at: FittedRamps(**stored[name]) for at, name in enumerate(inputs) if name in stored
            }
            kind = partial(Ensemble, members=self.options.ensemble, ramps=ramps)
        return build_network(list(inputs.values()), layers, self.options.activation, kind)

    def measure(self, model: Any, batch: TableBatch) -> Sums:
        if batch.unscorable:
            raise InputError(batch.unscorable)
        targets = self.schema.targets
        rows, losses = len(batch.targets[0]), {}
        sums: Sums = {}
        # Trained on the loss of their mean, an ensemble's members would grow into one network.
        members = self.options.ensemble if model.training else None
        outputs = self._outputs(model, batch, by_member=bool(members))
        for target, output, truth in zip(targets, outputs, batch.targets, strict=True):
            prefix = f"{target.name}/" if targets[1:] else ""
            loss, own = target.measure(output.mean(0) if members else output, truth, prefix)
            if members:
                of_all, _ = target.measure(output.flatten(0, 1), truth.repeat(members, 1), prefix)
                loss = Sum(of_all.total / members, loss.count)
            losses[target.name + _OWN_LOSS] = loss
            sums |= own
        total = Sum(sum(loss.total for loss in losses.values()), rows)
        if batch.unknown_as_zero:
            return {"loss": total, **sums}
        return {"loss": total, **losses, **sums} if targets[1:] else {"loss": loss, **sums}

    def summarize(self, sums: Mapping[str, Sum]) -> dict[str, float]:
        """With several targets, each one's loss is a mean over the rows that it can score."""
        losses = {name: each for name, each in sums.items() if name.endswith(_OWN_LOSS)}
        means = super().summarize({name: sums[name] for name in sums if name not in losses})
        if any(each.count != sums["loss"].count for each in losses.values()):
            means["loss"] = sum(each.mean for each in losses.values())
        return means

    def predict(self, model: Any, batch: TableBatch) -> dict[str, Any]:
        pairs = zip(self.schema.targets, self._outputs(model, batch), strict=True)
        return {name: values for t, output in pairs for name, values in t.predict(output).items()}

    def _outputs(self, model: Any, batch: TableBatch, by_member: bool = False) -> Sequence[Tensor]:
        output = (model.of_each_member if by_member else model)(*batch.inputs)
        widths = [target.width for target in self.schema.targets]
        if not isinstance(output, Tensor) or output.shape[1 + by_member :] != (sum(widths),):
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"task.factory: expected (samples, {sum(widths)}) outputs, not {found}"
            )
        return torch.split(output.to(torch.promote_types(output.dtype, torch.float32)), widths, -1)

    def _side(self, split: str) -> Side | None:
        if self._holds_out and split in ("train", "validation"):
            return self.options.holdout, self.seed, split == "validation"
        return None

    def _rows(self, source: Source, side: Side | None = None, unscorable: str = "") -> EncodedTable:
        chunks = (self.schema.encode(chunk, not unscorable) for chunk in _chunks(source, side))
        matrices = Matrices.of(source, [self.assets["schema"], side, not unscorable], chunks)
        if not len(matrices):
            raise InputError(f"{source.path}: too few rows to hold any out; set holdout to 0")
        return EncodedTable(matrices, 0 if unscorable else len(self.schema.targets), unscorable)


def _chunks(source: Source, side: Side | None) -> Iterator[Chunk]:
    return split_chunks(read_chunks(source), *side) if side else read_chunks(source)


def _for_given_file(error: InputError) -> str:
    """The commands that take --data take no keys, so advice to set one needs more words."""
    if not any(f" reader.{key}" in str(error) for key in Reader.model_fields):
        return str(error)
    return (
        f"{error}\nA file given with --data is read with the run's task.reader. Save it to suit "
        "that, or change the key with `distsess train --amend`, which also resumes training."
    )


def _hidden(text: str, inputs: int, outputs: int) -> list[Layer]:
    first, *hidden, last = parse_sizes(text)
    if (first, last) != (inputs, outputs):
        problem = f"the encoded data has {inputs} inputs and {outputs} outputs"
        raise InputError(f"task.layers: {problem}, but {text} has {first} and {last}")
    return [Layer(size=size) for size in hidden]
