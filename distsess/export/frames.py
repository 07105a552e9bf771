"""How each built-in task takes columns of raw values.

`Task.read` would leave an entry in this machine's cache for every request to a served model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distsess.engine.task import Task
from distsess.export.cells import stream_of
from distsess.export.signature import Spec
from distsess.formats.encoders import Categories, Encoder, Input, Numbers, Sparse
from distsess.formats.streams import Chunk, Stream
from distsess.formats.text_mixture import Sample
from distsess.tasks import dssm
from distsess.tasks.language_model.text_task import TextTask
from distsess.tasks.tabular import Tabular, rows

Columns = dict[str, list[Any]]


@dataclass(frozen=True)
class TextFrames:
    task: TextTask

    def inputs(self) -> list[Spec]:
        return [{"name": "text", "type": "string"}]

    def example(self) -> Columns:
        return {"text": ["a"]}

    def dataset(self, columns: Columns) -> list[Sample]:
        texts = [text.strip() if isinstance(text, str) else "" for text in columns["text"]]
        return [Sample(np.array(ids), 1.0) for ids in self.task.encode(texts)]


@dataclass(frozen=True)
class TableFrames:
    model_inputs: Sequence[Input]
    as_batch: Callable[[list[Any]], Any]

    def inputs(self) -> list[Spec]:
        # MLflow would refuse whole numbers for a "double", and numbered classes for a "string".
        return [{"name": name, "type": "any"} for name in self._encoders]

    def example(self) -> Columns:
        cells = {name: (_typical(e), steps) for name, (e, steps) in self._encoders.items()}
        return {name: [[cell] if steps else cell] for name, (cell, steps) in cells.items()}

    def dataset(self, columns: Columns) -> "_Rows":
        streams = {
            name: partial(stream_of, name, columns[name], *how)
            for name, how in self._encoders.items()
        }
        size = len(next(iter(columns.values())))
        chunk = Chunk("the input", "row", 1 + np.arange(size), streams)
        return _Rows([each.encode(chunk) for each in self.model_inputs], size, self.as_batch)

    @property
    def _encoders(self) -> Mapping[str, tuple[Encoder, bool]]:
        return {e.name: (e, each.sequence) for each in self.model_inputs for e in each.encoders}


@dataclass(frozen=True)
class _Rows:
    streams: list[Stream]
    size: int
    as_batch: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self.as_batch([rows.as_tensor(s.take(np.array(indices))) for s in self.streams])


def frames_for(task: Task) -> TextFrames | TableFrames:
    if isinstance(task, TextTask):
        return TextFrames(task)
    if isinstance(task, Tabular):
        inputs = [each for _, each in task.schema.inputs]
        return TableFrames(inputs, lambda tensors: rows.Batch(tensors, [], ""))
    sides = [Input.model_validate(task.assets[side]) for side in ("query", "document")]
    return TableFrames(sides, lambda tensors: dssm.Batch(*tensors))


def _typical(encoder: Encoder) -> Any:
    match encoder:
        case Numbers():
            return encoder.mean
        case Categories():
            return encoder.labels[0]
        case Sparse():
            return {0: 1.0}
