"""The global generators of Python, NumPy and torch, treated as one."""

import random
from typing import Any

import numpy as np
import torch

from distsess.control.order import derived_seed


def seed_generators(*key: int | str, device: torch.device | None = None) -> None:
    """Seeds from `key` alone, so no generator state is ever stored or carried between uses."""
    seed = derived_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is 400 times slower
    if device and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def generator_states() -> tuple[Any, ...]:
    """Compares equal for as long as nothing is drawn."""
    _, words, *position = np.random.get_state()
    return (
        random.getstate(),
        np.asarray(words).tobytes(),
        position,
        torch.default_generator.get_state().numpy().tobytes(),
    )
