"""How large a network that is described in the configuration may be."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field

from distsess.config.sections import Count
from distsess.errors import InputError
from distsess.formats.memory import check_room

MAX_LAYERS = 1000
MAX_WIDTH = 100_000_000
MAX_PARAMETERS = 4_000_000_000

Width = Annotated[Count, Field(le=MAX_WIDTH)]


def check_parameters(build: Callable[[], torch.nn.Module], key: str) -> int:
    """How many the network has."""
    with torch.device("meta"):  # counts without allocating
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > MAX_PARAMETERS:
        raise InputError(f"{key}: {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
    return count


def check_room_for(parameters: int, key: str) -> None:
    """Call this where the network is built, which need not be where the run is planned."""
    check_room(4 * parameters, f"{key}: a network of {parameters:,} parameters")
