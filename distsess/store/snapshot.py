"""The HDF5 snapshot file. docs/format.md specifies it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from distsess.control.timeline import Progress
from distsess.control.weights import Array, Weights
from distsess.store.manifest import FORMAT_VERSION, check_version


@dataclass(frozen=True)
class Snapshot:
    weights: Weights
    progress: Progress
    config: dict[str, Any]
    assets: dict[str, Any]


def write_snapshot(path: Path, snapshot: Snapshot) -> None:
    documents = {
        "structure": snapshot.weights.structure,
        "progress": asdict(snapshot.progress),
        "config": snapshot.config,
        "assets": snapshot.assets,
    }
    # Through a Python file, a full disk is an OSError, no lock is asked for, and each write
    # releases the GIL, which h5py would otherwise hold against the training thread.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        for name, document in documents.items():
            file[name] = np.frombuffer(json.dumps(document).encode(), np.uint8)
        written: dict[Array, Any] = {}
        for name, array in snapshot.weights.arrays.items():
            if array in written:
                file[name] = written[array]
            else:
                written[array] = file.create_dataset(name, data=array.data)
                written[array].attrs["dtype"] = array.dtype


def read_snapshot(path: Path, parts: tuple[str, ...] | None = None) -> Snapshot:
    """With the arrays of `parts` only, or of all."""
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        check_version(int(file.attrs["format_version"]), str(path))
        structure, progress, config, assets = (
            json.loads(file[name][()].tobytes())
            for name in ("structure", "progress", "config", "assets")
        )
        structure = {part: structure[part] for part in (structure if parts is None else parts)}
        arrays = {
            name: Array(np.asarray(file[name][()]), file[name].attrs["dtype"])
            for name in _array_names(structure)
        }
    return Snapshot(Weights(structure, arrays), Progress(**progress), config, assets)


def _array_names(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [value["$array"]] if "$array" in value else _array_names(list(value.values()))
    return [n for entry in value for n in _array_names(entry)] if isinstance(value, list) else []
