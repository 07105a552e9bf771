"""HDF5 and NumPy files: each array is a column, whose first axis runs over the samples."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import h5py
import numpy as np
import pyarrow as pa

from distsess import files
from distsess.errors import InputError
from distsess.formats.columns import (
    CHUNK_BYTES,
    CHUNK_VALUES,
    LEAVE_OUT,
    MAX_COLUMNS,
    MAX_DENSE_WIDTH,
    Chunk,
    Column,
)
from distsess.formats.memory import check_room, megabytes
from distsess.formats.source import Source

_LARGE, _BEST_COMPRESSION = 10**9, 10_000  # gzip reaches about 1,000


def read_hdf5(source: Source) -> Iterator[Chunk]:
    path, arrays = files.local_copy(source.path), {}

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:  # a resume could not tell that they had changed
                raise InputError(f"{source.path}: {name}: its values are kept in other files")
            if item.size and not item.id.get_storage_size():
                raise InputError(f"{source.path}: {name}: no values were ever written to it")
            if item.size and item.nbytes > max(
                _LARGE, _BEST_COMPRESSION * item.id.get_storage_size()
            ):
                problem = f"nearly all of its {megabytes(item.nbytes)} were never written"
                raise InputError(f"{source.path}: {name}: {problem}")
            if item.compression:
                block = math.prod(item.chunks) * item.dtype.itemsize
                check_room(2 * block, f"{source.path}: {name}: a chunk, once expanded,")
            arrays[name] = item

    try:
        with h5py.File(path, "r", locking=False) as file:
            file.visititems(collect)
            yield from _chunks(source.path, arrays)
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{source.path}: not valid HDF5: {error}") from None


def read_numpy(source: Source) -> Iterator[Chunk]:
    """An `.npz` archive, or one `.npy` array whose columns are named from 1. Never unpickles."""
    path = files.local_copy(source.path)
    if not zipfile.is_zipfile(path):
        array = _mapped(path, source.path)
        if array.ndim == 2 and array.shape[1] <= MAX_COLUMNS:
            columns = {str(i): column for i, column in enumerate(array.T, 1)}
            yield from (replace(chunk, numbered=True) for chunk in _chunks(source.path, columns))
        else:
            yield from _chunks(source.path, {"1": array})
        return
    with tempfile.TemporaryDirectory() as folder:  # only an unpacked array can be mapped
        arrays = {}
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
                if size > shutil.disk_usage(folder).free:
                    raise InputError(
                        f"{source.path}: unpacked, its {megabytes(size)} do not fit in "
                        f"{Path(folder).parent}; set TMPDIR to a folder with room"
                    )
                for i, name in enumerate(archive.namelist()):
                    unpacked = Path(folder, str(i))
                    with archive.open(name) as member, unpacked.open("wb") as copy:
                        shutil.copyfileobj(member, copy)
                    arrays[name.removesuffix(".npy")] = _mapped(unpacked, f"{source.path}: {name}")
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise InputError(f"{source.path}: cannot be unpacked: {error}") from None
        yield from _chunks(source.path, arrays)


def _mapped(path: Path, shown: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        problem = f"cut short, or not a NumPy array of numbers or strings ({error})"
        raise InputError(f"{shown}: {problem}") from None


def _chunks(path: str, arrays: Mapping[str, Any]) -> Iterator[Chunk]:
    arrays = {name: array for name, array in arrays.items() if array.shape}
    if len(arrays) > MAX_COLUMNS:
        raise InputError(f"{path}: more than the limit of {MAX_COLUMNS:,} arrays")
    lengths = {len(array): name for name, array in arrays.items()}
    if len(lengths) > 1:
        found = ", ".join(f"{name} has {length:,}" for length, name in list(lengths.items())[:5])
        raise InputError(f"{path}: the arrays must have the same number of rows, but {found}")
    widths = {name: math.prod(array.shape[1:]) for name, array in arrays.items()}
    for name, width in widths.items():
        if not 0 < width <= MAX_DENSE_WIDTH:
            problem = f"a sample has {width:,} values; the limits are 1 and {MAX_DENSE_WIDTH:,}"
            raise InputError(f"{path}: {name}: {problem}")
    row_size = sum(widths[name] * array.dtype.itemsize for name, array in arrays.items())
    check_room(2 * row_size, f"{path}: a row")
    step = max(
        1, min(CHUNK_VALUES // max(1, sum(widths.values())), CHUNK_BYTES // max(1, row_size))
    )
    for begin in range(0, max(lengths, default=0), step):
        parts: dict[str, Any] = {}
        for name, array in arrays.items():
            part = np.array(array[begin : begin + step])
            parts |= {field: part[field] for field in part.dtype.names or ()} or {name: part}
        parsers = {name: partial(_column, part, f"{path}: {name}") for name, part in parts.items()}
        yield Chunk(path, "row", begin + 1 + np.arange(len(part)), parsers)


def _column(part: Any, shown: str) -> Column:
    if part.dtype.kind in "biuf" and part.ndim <= 3:
        part = part.astype(part.dtype.newbyteorder("=") if part.dtype.kind in "iu" else np.float64)
        if part.ndim == 3:
            starts = np.arange(len(part) + 1) * part.shape[1]
            return Column(part.reshape(-1, part.shape[2]), starts)
        return Column(part.reshape(len(part), -1))
    if part.dtype.kind in "SUO" and part.size == len(part):
        try:
            return Column(pa.array(part.ravel().tolist(), pa.string()))
        except pa.ArrowException:
            pass
    problem = f"expected numbers on up to 3 axes or UTF-8 text on 1, not {part.ndim}-D {part.dtype}"
    raise InputError(f"{shown}: {problem}; {LEAVE_OUT}")
