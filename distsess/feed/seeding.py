"""The global generators of Python, NumPy and torch, treated as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from distsess.control.order import derived_seed


def seed_generators(*key: int | str, device: torch.device | None = None) -> None:
    """Seeds from `key` alone, so no generator state is ever stored or carried between uses."""
    seed = derived_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators(device):  # torch.manual_seed is 400 times slower
        generator.manual_seed(seed)


def generator_states(device: torch.device | None = None) -> tuple[Any, ...]:
    """Plain data, which compares equal for as long as nothing is drawn."""
    kind, words, *position = np.random.get_state()
    ours = [generator.get_state().numpy().tobytes() for generator in _torch_generators(device)]
    return random.getstate(), (kind, np.asarray(words).tobytes(), *position), ours


def set_generator_states(states: tuple[Any, ...], device: torch.device | None = None) -> None:
    python, (kind, words, position, has_gauss, gauss), ours = states
    random.setstate(python)
    np.random.set_state((kind, np.frombuffer(words, np.uint32), position, has_gauss, gauss))
    for generator, state in zip(_torch_generators(device), ours, strict=True):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _torch_generators(device: torch.device | None) -> list[torch.Generator]:
    if device and device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Puts them back afterwards, or a caller's random search would draw one value for ever."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus_in_use = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus_in_use):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
