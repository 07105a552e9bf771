"""Encoded streams, written once to this machine's cache and then memory-mapped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse

from distsess import __version__, files
from distsess.formats.source import Source
from distsess.formats.streams import Indices, Stream, spans


class Matrices:
    """Streams over the same samples. It holds no rows in memory, and pickles as its path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = json.loads((folder / "index.json").read_text())
        self._samples: int = index["samples"]
        self._layouts: list[tuple[str, int]] = index["layouts"]

    @classmethod
    def of(cls, source: Source, key: Any, chunks: Iterator[list[Stream]]) -> Self:
        """Runs `chunks`, unless they are cached for this `source` and `key`, their only causes."""
        options = source.model_dump() | {"path": None}  # a file may move
        origin = [__version__, files.digest(source.path), Path(source.path).suffixes, options]
        return cls(files.cached("tables-2", [origin, key], lambda folder: _write(folder, chunks)))

    def __len__(self) -> int:
        return self._samples

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder,)

    def take(self, samples: Sequence[int] | Indices) -> list[Stream]:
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


def _gather(parts: dict[str, Any], width: int, samples: Indices) -> Stream:
    steps, starts = spans(parts["steps"], samples) if "steps" in parts else (samples, None)
    if "indices" not in parts:
        return Stream(parts["values"].reshape(-1, width)[steps], starts)
    entries, rows = spans(parts["rows"], steps)
    gathered = parts["values"][entries], parts["indices"][entries], rows
    return Stream(sparse.csr_array(gathered, shape=(len(steps), width)), starts)


def _write(folder: Path, chunks: Iterable[list[Stream]]) -> None:
    ends: dict[str, int] = {}

    def append(name: str, array: Any) -> None:
        with (folder / name).open("ab") as file:
            file.write(np.ascontiguousarray(array).data)

    def append_starts(name: str, starts: Any) -> None:
        shifted = starts.astype(np.int64) + ends.get(name, 0)
        append(name, shifted[1:] if name in ends else shifted)
        ends[name] = shifted[-1]

    samples, layouts = 0, []
    for streams in chunks:
        for i, stream in enumerate(streams):
            append(f"{i}.values", stream.values.data if stream.is_sparse else stream.values)
            if stream.is_sparse:
                append(f"{i}.indices", stream.values.indices.astype(np.int32))
                append_starts(f"{i}.rows", stream.values.indptr)
            if stream.starts is not None:
                append_starts(f"{i}.steps", stream.starts)
        samples += stream.values.shape[0] if stream.starts is None else len(stream.starts) - 1
        layouts = [(stream.values.dtype.name, int(stream.values.shape[1])) for stream in streams]
    (folder / "index.json").write_text(json.dumps({"samples": samples, "layouts": layouts}))
