"""Checks that the replicas still hold the same weights."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from distsess.engine.group import Group
from distsess.engine.weights import word_sum
from distsess.errors import RunError


class Agreement:
    """Buffers are left out, since rank 0's are sent round in each update."""

    def __init__(
        self, replicated: Callable[[], Mapping[str, Tensor]], group: Group, must_hold: bool
    ) -> None:
        self._replicated, self._group, self._must_hold = replicated, group, must_hold
        self._warned = False

    def check(self) -> None:
        """On every rank together. Only rank 0 learns the outcome."""
        if self._group.size == 1 or not (parameters := self._replicated()):
            return
        digests = torch.stack([word_sum(p) for p in parameters.values()]).tolist()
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
