"""How large a network that is described in the configuration may be."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field

from distsess.control.sections import Count
from distsess.errors import InputError

MAX_LAYERS = 1000
MAX_WIDTH = 100_000_000
MAX_PARAMETERS = 4_000_000_000

Width = Annotated[Count, Field(le=MAX_WIDTH)]


def check_parameters(build: Callable[[], torch.nn.Module], key: str) -> None:
    with torch.device("meta"):  # counts without allocating
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > MAX_PARAMETERS:
        raise InputError(f"{key}: {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
