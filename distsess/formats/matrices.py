"""Encoded columns, written once to this machine's cache and then memory-mapped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

from distsess import __version__, cache, files
from distsess.formats.columns import Column, Indices, spans
from distsess.formats.source import Source


class Matrices:
    """Columns over the same samples. It holds no rows in memory, and pickles as its path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = json.loads((folder / "index.json").read_text())
        self._samples: int = index["samples"]
        self._layouts: list[tuple[str, int]] = index["layouts"]

    @classmethod
    def of(cls, source: Source, key: Any, chunks: Iterator[list[Column]]) -> Self:
        """Runs `chunks`, unless they are cached for this `source` and `key`, their only causes."""
        options = source.model_dump() | {"path": None}  # a file may move
        origin = [__version__, files.digest(source.path), Path(source.path).suffixes, options]
        return cls(cache.cached("tables-2", [origin, key], lambda folder: _write(folder, chunks)))

    def __len__(self) -> int:
        return self._samples

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder,)

    def take(self, samples: Sequence[int] | Indices) -> list[Column]:
        rows = np.asarray(samples, np.int64)
        return [_gather(parts, width, rows) for parts, width in self._mapped]

    @cached_property
    def _mapped(self) -> list[tuple[dict[str, Any], int]]:
        mapped = []
        for i, (values, width) in enumerate(self._layouts):
            parts = {}
            for path in self._folder.glob(f"{i}.*"):
                dtype = {".values": values, ".indices": "int32"}.get(path.suffix, "int64")
                whole = np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)
                parts[path.suffix[1:]] = np.asarray(whole)
            mapped.append((parts, width))
        return mapped


def _gather(parts: dict[str, Any], width: int, samples: Indices) -> Column:
    steps, starts = spans(parts["steps"], samples) if "steps" in parts else (samples, None)
    if "indices" not in parts:
        return Column(parts["values"].reshape(-1, width)[steps], starts)
    entries, rows = spans(parts["rows"], steps)
    gathered = parts["values"][entries], parts["indices"][entries], rows
    return Column(sparse.csr_array(gathered, shape=(len(steps), width)), starts)


def _write(folder: Path, chunks: Iterable[list[Column]]) -> None:
    ends: dict[str, int] = {}

    def append(name: str, array: Any) -> None:
        with (folder / name).open("ab") as file:
            file.write(np.ascontiguousarray(array).data)

    def append_starts(name: str, starts: Any) -> None:
        shifted = starts.astype(np.int64) + ends.get(name, 0)
        append(name, shifted[1:] if name in ends else shifted)
        ends[name] = shifted[-1]

    samples, layouts = 0, []
    for columns in chunks:
        for i, column in enumerate(columns):
            append(f"{i}.values", column.values.data if column.is_sparse else column.values)
            if column.is_sparse:
                append(f"{i}.indices", column.values.indices.astype(np.int32))
                append_starts(f"{i}.rows", column.values.indptr)
            if column.starts is not None:
                append_starts(f"{i}.steps", column.starts)
        samples += column.values.shape[0] if column.starts is None else len(column.starts) - 1
        layouts = [(column.values.dtype.name, int(column.values.shape[1])) for column in columns]
    (folder / "index.json").write_text(json.dumps({"samples": samples, "layouts": layouts}))
