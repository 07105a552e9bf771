"""Checks that the replicas still hold the same weights."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from distsess.engine.group import Group
from distsess.errors import RunError

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Agreement:
    """Buffers are left out: BatchNorm's rightly differ until rank 0's are sent round."""

    def __init__(
        self, replicated: Callable[[], Mapping[str, Tensor]], group: Group, must_hold: bool
    ) -> None:
        self._replicated, self._group, self._must_hold = replicated, group, must_hold
        self._warned = False

    def check(self) -> None:
        """On every rank together. Only rank 0 learns the outcome."""
        if self._group.size == 1 or not (parameters := self._replicated()):
            return
        digests = torch.stack([_digest(p) for p in parameters.values()]).tolist()
        differing = {
            name: [rank for rank, digest in enumerate(ranks) if digest != ranks[0]]
            for name, *ranks in zip(parameters, *self._group.gather(digests), strict=True)
            if len(set(ranks)) > 1
        }
        if not differing or self._warned:
            return
        name, ranks = next(iter(differing.items()))
        more = f" (and {len(differing) - 1} more tensors)" if len(differing) > 1 else ""
        cause = (
            "a faulty device, or another kind of processor or library there"
            if len(ranks) == 1 and self._group.size > 2
            else "a forward pass, hook or optimiser that changes weights by this rank's own data "
            "or draws, as Embedding's max_norm does, or else a faulty device"
        )
        message = (
            f"The replicas have drifted apart: {name}{more} on rank {ranks[0]} differs from "
            f"rank 0's. The likely cause is {cause}."
        )
        if self._must_hold:
            raise RunError(f"{message} This state was not stored.")
        self._warned = True
        logging.getLogger("distsess").warning("%s Rank 0's weights are the ones kept.", message)


def _digest(tensor: Tensor) -> Tensor:
    """The sum of its words: one pass, exact on any device, and changed by any one flipped bit."""
    words = tensor.detach().reshape(-1).view(_WORDS[min(tensor.element_size(), 4)])
    return words.sum(dtype=words.dtype).long()
