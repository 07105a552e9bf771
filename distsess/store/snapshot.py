"""A snapshot, and the HDF5 files that hold it. docs/format.md specifies them."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distsess.control.timeline import Progress
from distsess.control.weights import Array, Weights
from distsess.store.manifest import FORMAT_VERSION, check_version
from distsess.store.uncached import UncachedFile

DOCUMENTS = ("structure", "progress", "config", "assets")


@dataclass(frozen=True)
class Snapshot:
    weights: Weights
    progress: Progress
    config: dict[str, Any]
    assets: dict[str, Any]

    def arrays(self) -> dict[str, Array]:
        """Its tensors, and its documents as the bytes of their JSON."""
        documents = (self.weights.structure, asdict(self.progress), self.config, self.assets)
        encoded = {
            name: Array(np.frombuffer(json.dumps(document).encode(), np.uint8), "uint8")
            for name, document in zip(DOCUMENTS, documents, strict=True)
        }
        encoded["assets"].frozen = True
        return {**encoded, **self.weights.arrays}

    @staticmethod
    def of(
        documents: Mapping[str, Array], tensors: Mapping[str, Array], parts: tuple[str, ...] | None
    ) -> "Snapshot":
        """With the structure of `parts`, or of all parts."""
        structure, progress, config, assets = (
            json.loads(documents[name].data.tobytes()) for name in DOCUMENTS
        )
        structure = {part: structure[part] for part in (structure if parts is None else parts)}
        return Snapshot(Weights(structure, tensors), Progress(**progress), config, assets)


def write_file(
    path: Path,
    arrays: Iterable[tuple[str | None, Array]],
    links: Mapping[str, str],
    contents: Mapping[str, Array] | None = None,
    is_read_next: bool = True,
) -> dict[Array, int]:
    """Returns the byte at which each array begins. Those with no name share one data set.

    `links` names the file, beside this one, of each data set that is stored already.
    `contents` has the data of any array that is only an outline.
    """
    import h5py  # here, since `status` should not wait for it

    starts: dict[Array, int] = {}
    # Through a Python file, a full disk is an OSError, no lock is asked for, and each write
    # releases the GIL, which h5py would otherwise hold against the training thread.
    stream = path.open("w+b") if is_read_next else UncachedFile(path)
    with stream, h5py.File(stream, "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        written: dict[Array, Any] = {}
        packed, create = bytearray(), _creator(file)
        for name, array in arrays:
            if name is None:
                if array not in starts:
                    starts[array] = len(packed)
                    packed += array.data.tobytes()
            elif array in written:
                file[name] = h5py.Dataset(written[array])
            else:
                data = (contents.get(name, array) if contents else array).data
                written[array] = create(name, data, array.dtype)
        if packed:
            first = file.create_dataset("packed", data=np.frombuffer(packed, np.uint8)).id
            starts = {array: first.get_offset() + at for array, at in starts.items()}
        for name, other in links.items():
            file[name] = h5py.ExternalLink(other, name)
        return starts | {array: dataset.get_offset() or 0 for array, dataset in written.items()}


def _creator(file: Any) -> Callable[[str, NDArray[Any], str], Any]:
    """Makes data sets as `create_dataset` would, which holds the GIL three times as long."""
    from h5py import h5a, h5d, h5p, h5s, h5t, string_dtype

    link, layout = h5p.create(h5p.LINK_CREATE), h5p.create(h5p.DATASET_CREATE)
    link.set_create_intermediate_group(True)
    layout.set_obj_track_times(False)
    scalar, text = h5s.create(h5s.SCALAR), string_dtype()
    stored_as = cache(partial(h5t.py_create, logical=True))

    def create(name: str, data: NDArray[Any], dtype: str) -> Any:
        space = h5s.create_simple(data.shape)
        made = h5d.create(file.id, name.encode(), stored_as(data.dtype), space, layout, link)
        made.write(h5s.ALL, h5s.ALL, np.asarray(data, order="C"))
        h5a.create(made, b"dtype", stored_as(text), scalar).write(np.array(dtype, text))
        return made

    return create


def write_snapshot(
    path: Path, snapshot: Snapshot, contents: Mapping[str, Array] | None = None
) -> None:
    """As one file that needs no other, and no index."""
    write_file(path, snapshot.arrays().items(), {}, contents)


def read_snapshot(path: Path, parts: tuple[str, ...] | None = None) -> Snapshot:
    """From such a file, as every snapshot of format 1 is. With the tensors of `parts`, or all."""
    import h5py

    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        check_version(int(file.attrs["format_version"]), str(path))
        documents = {name: Array(file[name][()], "uint8") for name in DOCUMENTS}
        tensors: dict[str, Array] = {}
        snapshot = Snapshot.of(documents, tensors, parts)
        for name in _array_names(snapshot.weights.structure):
            tensors[name] = Array(np.asarray(file[name][()]), file[name].attrs["dtype"])
    return snapshot


def _array_names(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [value["$array"]] if "$array" in value else _array_names(list(value.values()))
    return [n for entry in value for n in _array_names(entry)] if isinstance(value, list) else []
