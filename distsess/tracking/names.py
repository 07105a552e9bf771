"""What runs, metrics, parameters and files are called."""

import re
from pathlib import Path

from distsess.files import absolute, is_remote

MODEL_DRAFT = "draft.json"
"""In a model's folder: how to load it, its packages and its signature."""
_LONGEST_KEY = 230  # of MLflow's 250 characters; the rest is for a prefix or a number


def run_name(run_dir: str) -> str:
    """The folder's own name, without an S3 URI's options."""
    return Path(run_dir.partition("?")[0] if is_remote(run_dir) else absolute(run_dir)).name


def section_of(split: str) -> str:
    """Keeps a monitored `train` or `test` apart from the training batches and the test pass."""
    return split if split == "validation" else f"monitor/{split}"


class Keys:
    """Gives each name a key of its own that MLflow accepts."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._keys:
            plain = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
            # MLflow also refuses whatever is not a normalised relative path.
            plain = "/".join(part.lstrip(".") or "_" for part in plain.split("/"))
            key = plain = plain[:_LONGEST_KEY].rstrip("/")
            number = 1
            while key in self._keys.values():
                number += 1
                key = f"{plain}_{number}"
            self._keys[name] = key
        return self._keys[name]
