"""Each torchrun and Slurm job that has trained the run.

Either may repeat its command unasked. That must not set the run aside once more for `--fresh`, nor
undo `distsess stop`. `repeaters` names each, with a word that changes whenever it repeats.
"""

import json
from collections.abc import Mapping

from distsess.store.decoding import decoded
from distsess.store.folder import Folder

_NAME = "launch.json"


def is_repeat(folder: Folder, repeaters: Mapping[str, str]) -> bool:
    earlier = _read(folder) if repeaters else {}
    return any(earlier.get(name, word) != word for name, word in repeaters.items())


def note_launch(folder: Folder, repeaters: Mapping[str, str]) -> None:
    """The earlier ones stay, since a job may still be in the queue while another trains."""
    if repeaters:
        folder.write(_NAME, json.dumps({**_read(folder), **repeaters}).encode())


def _read(folder: Folder) -> dict[str, str]:
    return decoded(dict[str, str], folder.read(_NAME)) or {}  # a damaged note says nothing
