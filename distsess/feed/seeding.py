"""The global generators of Python, NumPy and torch, treated as one."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distsess.control.order import derived_seed


def seed_generators(*key: int | str, device: torch.device | None = None) -> None:
    """Seeds from `key` alone, so no generator state is ever stored or carried between uses."""
    seed = derived_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is 400 times slower
    if device and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def share_generators(source: int, device: torch.device) -> None:
    """On every rank together: all go on as that rank's generators would."""
    ours = [torch.default_generator]
    ours += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states: list[Any] = [random.getstate(), np.random.get_state()]
    box = [states + [generator.get_state().numpy() for generator in ours]]
    dist.broadcast_object_list(box, source, device=torch.device("cpu"))
    python, numpy, *rest = box[0]
    random.setstate(python)
    np.random.set_state(numpy)
    for generator, state in zip(ours, rest, strict=True):
        generator.set_state(torch.from_numpy(state))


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


def generator_states() -> tuple[Any, ...]:
    """Compares equal for as long as nothing is drawn."""
    _, words, *position = np.random.get_state()
    return (
        random.getstate(),
        np.asarray(words).tobytes(),
        position,
        torch.default_generator.get_state().numpy().tobytes(),
    )
