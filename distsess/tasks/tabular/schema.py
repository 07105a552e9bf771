"""A table's inputs and targets, fitted on its training rows."""

import logging
from collections.abc import Iterator
from itertools import chain

import numpy as np

from distsess.config.sections import Section
from distsess.errors import InputError
from distsess.formats.cells import in_order, labels, numbers
from distsess.formats.columns import ANEW, Chunk, Column, folded
from distsess.formats.encoders import Input
from distsess.formats.survey import (
    MAX_CATEGORIES,
    ColumnType,
    Counts,
    Moments,
    Survey,
    fitted_input,
)
from distsess.tasks.tabular.options import Loss, Options
from distsess.tasks.tabular.targets import Classes, Quantities, Target, is_one_hot

_MOST_NUMBERED_CLASSES = 20
log = logging.getLogger("distsess")


class Schema(Section):
    inputs: list[tuple[str, Input]]
    targets: list[Target]
    numbered: list[str]
    """All columns of a training file that names none."""
    unknown_as_zero: bool = True
    """In runs begun in format 1, an unknown class adds 0 to the losses that steer the run."""

    def encode(self, chunk: Chunk, with_targets: bool) -> list[Column]:
        """The targets, then the inputs."""
        if self.numbered and chunk.numbered and len(chunk.columns) != len(self.numbered):
            self._check_that_none_has_moved(chunk)
        targets = self.targets if with_targets else []
        return [t.encode(chunk) for t in targets] + [each.encode(chunk) for _, each in self.inputs]

    def keeping(self, old: "Schema") -> "Schema":
        """With `old`'s encoding of each input that reads the same columns, to suit its weights."""
        known = {(group, *(e.name for e in each.encoders)): each for group, each in old.inputs}
        inputs = [
            (group, known.get((group, *(e.name for e in each.encoders)), each))
            for group, each in self.inputs
        ]
        return self.model_copy(update={"inputs": inputs})

    def _check_that_none_has_moved(self, chunk: Chunk) -> None:
        """Only targets at the end can be left out without moving another column."""
        differing = set(map(folded, chunk.columns.keys() ^ set(self.numbered)))
        if differing - {folded(target.name) for target in self.targets}:
            raise InputError(
                f"{chunk.path}: {len(chunk.columns)} columns, where the training file has "
                f"{len(self.numbered)}. With no header they are matched by position, so keep "
                "them all; to predict, a target's cells may be empty"
            )


def fit_schema(chunks: Iterator[Chunk], options: Options) -> Schema:
    if (head := next(chunks, None)) is None:
        raise InputError(f"{options.train.path}: too few rows to hold any out; set holdout to 0")
    types = {head.spelling(name): kind for name, kind in options.types.items()}
    targets = {
        head.spelling(name): _TargetSurvey(name, types.get(head.spelling(name)))
        for name in options.target
    }
    groups = {
        group: [head.spelling(name) for name in names]
        for group, names in (options.inputs or {}).items()
    }
    unused = targets.keys() | {head.spelling(name) for name in options.ignore}
    used = list(chain(*groups.values())) or [name for name in head.columns if name not in unused]
    for name in targets.keys() & used:
        raise InputError(f"task.inputs: {name!r} is a target")
    surveys = {name: Survey(name, types.get(name)) for name in used}
    for chunk in chain([head], chunks):
        for late in set() if groups else chunk.columns.keys() - head.columns.keys():
            problem = (
                f"the stream {late!r} is missing; list the others in `inputs` to do without it"
            )
            raise InputError(f"{head.path}, {head.unit} {head.places[0]}: {problem}")
        for survey in chain(targets.values(), surveys.values()):
            survey.add(chunk)
    if not groups:
        flat = [name for name in used if not surveys[name].sequence]
        groups = {name: [name] for name in used if surveys[name].sequence}
        if flat or not groups:
            groups = {"other" if "features" in groups else "features": flat} | groups
    return Schema(
        inputs=[
            (group, fitted_input(group, map(surveys.__getitem__, names), options.standardize))
            for group, names in groups.items()
        ],
        targets=[survey.target(options.loss) for survey in targets.values()],
        numbered=list(head.columns) if head.numbered else [],
        unknown_as_zero=False,
    )


class _TargetSurvey(Survey):
    """Also finds out whether numbers stand for classes: one-hot vectors, or a few whole values."""

    def __init__(self, name: str, declared: ColumnType | None) -> None:
        super().__init__(name, declared)
        self._one_hot = declared is None
        self._whole: set[str] | None = set() if declared is None else None

    def add(self, chunk: Chunk) -> None:
        super().add(chunk)
        if self.found is None or isinstance(self.found, Counts):
            return
        column = numbers(chunk, self.name)
        scalar = not column.is_sparse and column.values.shape[1] == 1
        self._one_hot = self._one_hot and not scalar and bool(is_one_hot(column).all())
        if self._whole is not None and scalar and not np.nansum(column.values % 1):
            self._whole.update(labels(chunk, self.name).values.unique().to_pylist())
            if len(self._whole) <= _MOST_NUMBERED_CLASSES:
                return
        self._whole = None

    def target(self, loss: Loss | None) -> Classes | Quantities:
        found = self.found
        if found is None:
            raise InputError(f"task.target: {self.name!r} is empty in every training row")
        if isinstance(found, Counts):
            return self._classes([label for label in found.labels() if label], loss)
        if (width := found.width) > MAX_CATEGORIES:
            raise InputError(f"task.target: wider than the limit of {MAX_CATEGORIES:,} values")
        if self._one_hot:
            return self._classes([str(index) for index in range(width)], loss)
        if self._whole and isinstance(found, Moments) and 2 * len(self._whole) <= found.rows:
            if len(self._whole) > 2:
                advice = f"`types: {{{self.name}: number}}` makes it a regression ({ANEW})"
                log.warning("%s: read as %d classes; %s", self.name, len(self._whole), advice)
            return self._classes(in_order(self._whole - {""}), loss)
        if loss == "cross_entropy":
            advice = f"set `types: {{{self.name}: category}}` if it holds labels"
            raise InputError(f"task.loss: cross_entropy needs classes as the target; {advice}")
        mean, scale = [0.0] * width, [1.0] * width
        if isinstance(found, Moments) and loss != "binary_cross_entropy":
            mean, scale = found.mean.tolist(), found.deviation.tolist()
        return Quantities(name=self.name, mean=mean, scale=scale, loss=loss or "squared_error")

    def _classes(self, names: list[str], loss: Loss | None) -> Classes:
        if len(names) < 2:
            raise InputError(f"task.target: {self.name!r} has one value in every training row")
        one_hot = self._one_hot and not isinstance(self.found, Counts)
        return Classes(name=self.name, labels=names, one_hot=one_hot, loss=loss or "cross_entropy")
