"""A table file as chunks: picks its reader, and holds out rows for validation."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from distsess.errors import InputError
from distsess.formats.arrays import read_hdf5, read_numpy
from distsess.formats.cntk_binary import read_cntk_binary, read_dssm
from distsess.formats.cntk_text import read_cntk_text
from distsess.formats.columns import Chunk, folded
from distsess.formats.csv_reader import read_csv
from distsess.formats.libsvm import read_libsvm
from distsess.formats.lines import extension
from distsess.formats.parquet import read_parquet
from distsess.formats.source import Format, Source

_READERS: dict[Format, tuple[Callable[[Source], Iterator[Chunk]], str]] = {
    "csv": (read_csv, ".csv .tsv"),
    "parquet": (read_parquet, ".parquet .pq"),
    "hdf5": (read_hdf5, ".h5 .hdf5"),
    "numpy": (read_numpy, ".npy .npz"),
    "libsvm": (read_libsvm, ".libsvm .svm"),
    "cntk_text": (read_cntk_text, ".ctf"),
    "cntk_binary": (read_cntk_binary, ".bin"),
    "dssm": (read_dssm, ""),
}
_CNTK_LINE = re.compile(r"(\d+\s*)?\|(#|[^\s|]+\s+[-+\d|])")
_LIBSVM_LINE = re.compile(r"([-+\d.eE]+\s+)?(qid:\d+\s+)?\d+:[-+\d.eE]+(\s|$)")


def format_of(source: Source) -> Format:
    if source.format:
        return source.format
    suffix = extension(source.path)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source.path}: save the sheet as CSV first")
    for kind, (_, suffixes) in _READERS.items():
        if suffix in suffixes.split():
            return kind
    for line in islice(source.lines(), 1000):
        if (start := line.strip()[:1000]) and not start.startswith("#"):
            if _CNTK_LINE.match(start):
                return "cntk_text"
            return "libsvm" if _LIBSVM_LINE.match(start) else "csv"
    return "csv"


def read_chunks(source: Source) -> Iterator[Chunk]:
    """The whole file in order, a bounded part at a time. There is at least one sample."""
    read, _ = _READERS[format_of(source)]
    renames = {folded(old): new for old, new in source.rename.items()}
    chunk = None
    for chunk in read(source):
        if renames:
            columns = chunk.columns.items()
            kept = {name: parse for name, parse in columns if folded(name) not in renames}
            new = {renames[folded(name)]: parse for name, parse in columns if name not in kept}
            chunk = replace(chunk, columns=kept | new)
        yield chunk
    if chunk is None:
        raise InputError(f"{source.path}: holds no rows of data")


def split_chunks(chunks: Iterable[Chunk], share: float, seed: int, held: bool) -> Iterator[Chunk]:
    """The rows that are held out, or else the others, with no need of their number.

    One row is drawn from each run of `1 / share`, so the size is exact to a row, a file that is
    sorted by class is split evenly, and the result does not depend on the chunks.
    """
    done = 0
    for chunk in chunks:
        rows = np.arange(done, done + len(chunk))
        runs = np.arange(max(0, int(done * share) - 1), int(rows[-1] * share) + 2)
        begins, ends = (np.ceil((runs + i) / share).astype(np.int64) for i in (0, 1))
        draws = np.random.PCG64(seed).advance(int(runs[0])).random_raw(len(runs))
        drawn = begins + (draws >> 1).astype(np.int64) % (ends - begins)
        if len(wanted := np.flatnonzero(np.isin(rows, drawn) == held)):
            yield chunk.take(wanted)
        done += len(chunk)
