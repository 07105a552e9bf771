"""The `dssm` task: two towers that bring a query close to its own document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch.nn import functional

from distsess.config.sections import Count, Positive, Section, parse_section
from distsess.control.sums import Sum, Sums
from distsess.engine import metrics
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.formats.encoders import Input
from distsess.formats.formats import read_chunks
from distsess.formats.matrices import Matrices
from distsess.formats.source import Reader, Source
from distsess.formats.survey import Survey, fitted_input
from distsess.tasks.protocols import Columns
from distsess.tasks.tabular.columns import EncodedColumns, typical_row
from distsess.tasks.tabular.layers import Activation, Layer, Layers
from distsess.tasks.tabular.network import build_network
from distsess.tasks.tabular.rows import as_tensor

_SIDES = ("query", "document")
Files = Annotated[
    list[Source],
    Field(min_length=1, max_length=2),
    BeforeValidator(lambda files: files if isinstance(files, list | tuple) else [files]),
]


class Options(Section):
    train: Files
    """`[QUERY, DOCUMENT]` in CNTK's DSSM layout, or one table with streams of those names."""
    validation: Files | None = None
    """Validation pairs, given in the same way."""
    test: Files | None = None
    """Test pairs."""
    reader: Reader = Field(default_factory=Reader)
    """How to read the files, including those given with `--data`."""
    layers: Annotated[Layers, Field(min_length=1)] = Field(
        default_factory=lambda: [Layer(size=size) for size in (300, 300, 128)]
    )
    """The layers of each tower."""
    activation: Activation = "tanh"
    """Of dense layers that name none."""
    negatives: Annotated[Count, Field(le=10_000)] = 4
    """How many other rows' documents each query is ranked against."""
    smoothing: Positive = 10.0
    """Multiplies the cosines before the softmax."""


class PairBatch(NamedTuple):
    queries: Any
    documents: Any
    """For each query its own document, then its negatives."""


@dataclass
class Pairs:
    """Negatives are the rows at some seeded distances, so no cut into batches changes them."""

    queries: Matrices
    documents: Matrices
    negatives: int
    seed: int

    def __post_init__(self) -> None:
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        others, draws = len(self) - 1, np.random.default_rng([self.seed, epoch])
        distances = 1 + draws.choice(others, min(self.negatives, others), replace=False)
        self._distances = np.concatenate([[0], distances])

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> PairBatch:
        return self.__getitems__([range(len(self))[index]])

    def __getitems__(self, indices: Sequence[int]) -> PairBatch:
        candidates = np.add.outer(indices, self._distances).ravel() % len(self)
        (queries,), (documents,) = self.queries.take(indices), self.documents.take(candidates)
        return PairBatch(as_tensor(queries), as_tensor(documents))


class Dssm(Task):
    """Learns from pairs of a query and a document, and ranks each among other rows' documents."""

    def __init__(self, **arguments: Any) -> None:
        self.options = parse_section(Options, arguments, "task")

    def files(self) -> Sequence[str]:
        splits = self.options.train, self.options.validation, self.options.test
        return [source.path for files in splits for source in files or ()]

    def prepare(self) -> None:
        for side, source in self._sources(self.options.train).items():
            if side not in self.assets:
                survey = Survey(side)
                for chunk in read_chunks(source):
                    survey.add(chunk)
                self.assets[side] = fitted_input(side, [survey], standardize=False).model_dump()

    def defaults(self) -> Mapping[str, Any]:
        return {"batch": {"size": 128}, "validation": {"metric": "mrr"}}

    def dataset(self, split: str) -> Pairs | None:
        files = getattr(self.options, split) if split in ("train", "validation", "test") else None
        if files and len(pairs := self._pairs(files)) < 2:
            raise InputError(f"{files[0].path}: ranking needs two or more rows")
        return pairs if files else None

    def read(self, path: str) -> Pairs:
        """One table, or a pair of files as `QUERY,DOCUMENT`."""
        paths = [path] if Path(path).exists() else path.split(",", 1)
        return self._pairs([Source(path=each) for each in paths if each] or [Source(path=path)])

    def serving_example(self) -> Columns:
        return typical_row([self._input(side) for side in _SIDES])

    def serving_dataset(self, columns: Columns) -> EncodedColumns:
        return EncodedColumns(columns, [self._input(side) for side in _SIDES], PairBatch._make)

    def collate(self, samples: PairBatch) -> PairBatch:
        return samples

    def model(self) -> torch.nn.Module:
        layers, activation = self.options.layers, self.options.activation
        return torch.nn.ModuleDict(
            {side: build_network([self._input(side)], layers, activation) for side in _SIDES}
        )

    def sharded_blocks(self, model: Any) -> list[Any]:
        """It has none: a sparse input reads its layer's weight directly."""
        return []

    def measure(self, model: Any, batch: PairBatch) -> Sums:
        cosines = self._compare(model, batch)[0]
        if cosines.shape[1] < 2:
            raise InputError("ranking needs two or more rows")
        count = len(cosines)
        own = torch.zeros(count, dtype=torch.long, device=cosines.device)
        # A tie counts against the model, or one that scores everything alike would look perfect.
        rank = 1 + (~(cosines[:, 1:] < cosines[:, :1])).sum(1).double()
        return {
            "loss": metrics.cross_entropy(self.options.smoothing * cosines, own),
            "accuracy": Sum((rank == 1).sum(), count),
            "mrr": Sum(rank.reciprocal().sum(), count),
            "ndcg": Sum(torch.log2(rank + 1).reciprocal().sum(), count),
        }

    def predict(self, model: Any, batch: PairBatch) -> dict[str, Any]:
        cosines, queries, documents = self._compare(model, batch)
        return {"similarity": cosines[:, 0], "query": queries, "document": documents[:, 0]}

    def _compare(self, model: Any, batch: PairBatch) -> tuple[torch.Tensor, ...]:
        queries = functional.normalize(model["query"](batch.queries))
        documents = functional.normalize(model["document"](batch.documents))
        documents = documents.unflatten(0, (len(queries), -1))
        return (documents * queries[:, None]).sum(-1), queries, documents

    def _input(self, side: str) -> Input:
        return Input.model_validate(self.assets[side])

    def _sources(self, files: list[Source]) -> dict[str, Source]:
        files = [source.over(self.options.reader) for source in files]
        if len(files) == 1:
            return dict.fromkeys(_SIDES, files[0])
        return {
            side: source.model_copy(update={"format": "dssm", "rename": {"features": side}})
            for side, source in zip(_SIDES, files, strict=True)
        }

    def _pairs(self, files: list[Source]) -> Pairs:
        def encoded(side: str, source: Source) -> Matrices:
            encode = self._input(side).encode
            chunks = ([encode(chunk)] for chunk in read_chunks(source))
            return Matrices.of(source, self.assets[side], chunks)

        queries, documents = (encoded(*item) for item in self._sources(files).items())
        if len(queries) != len(documents):
            counts = f"{len(queries):,} queries, but {files[1].path} has {len(documents):,}"
            raise InputError(f"{files[0].path}: {counts} documents; they are paired by row")
        return Pairs(queries, documents, self.options.negatives, self.seed)
