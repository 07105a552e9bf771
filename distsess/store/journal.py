"""The history as chunks, so that a commit writes little more than what is new."""

import hashlib
from statistics import fmean

from distsess.store.folder import Folder
from distsess.store.manifest import StoredFile

_LEAST_BYTES = 4096
_MERGED_AT_ONCE = 8


class Journal:
    """Like-sized chunks are merged, which keeps their number logarithmic in the run's length."""

    def __init__(self, chunks: list[tuple[StoredFile, bytes]]) -> None:
        self._chunks = chunks

    def append(self, folder: Folder, name: str, data: bytes) -> list[StoredFile]:
        """Writes one file, which may replace some. Returns the files of the whole history."""
        chunks = list(self._chunks)
        while count := _to_merge([len(chunk) for _, chunk in chunks], len(data)):
            data = b"".join(chunk for _, chunk in chunks[-count:]) + data
            del chunks[-count:]
        self._chunks = [*chunks, (stored(folder, name, data), data)]
        return [file for file, _ in self._chunks]


def stored(folder: Folder, name: str, data: bytes) -> StoredFile:
    folder.write(name, data)
    return StoredFile(name, hashlib.sha256(data).hexdigest())


def _to_merge(sizes: list[int], new: int) -> int:
    """How many of the last chunks join the new one."""
    if sizes and sizes[-1] < _LEAST_BYTES:
        return 1
    last = sizes[1 - _MERGED_AT_ONCE :]
    alike = len(last) == _MERGED_AT_ONCE - 1 and last[0] <= 2 * fmean([*last[1:], new])
    return len(last) if alike else 0
