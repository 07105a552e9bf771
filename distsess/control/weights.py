"""A replica's state in host memory: what the engine hands to the store."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Array:
    data: NDArray[Any]
    dtype: str
    """torch's name for it. A type that NumPy lacks is held as unsigned integers of its width."""


@dataclass(frozen=True)
class Weights:
    structure: dict[str, Any]
    """The `model` and `optimizer` state as JSON, with `{"$array": name}` for each tensor."""
    arrays: dict[str, Array]
    """Tied tensors are one object under several names."""

    def sha256(self) -> str:
        """Of the model's bytes, in name order."""
        digest = hashlib.sha256()
        for _, entry in sorted(self.structure["model"].items()):
            if isinstance(entry, dict) and "$array" in entry:
                digest.update(self.arrays[entry["$array"]].data.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()
