"""Takes back an update that a lost peer has cut short before its step.

Copying the weights for every update would cost too much, and few tasks need it. So this keeps what
is cheap, and finds out by a trial whether anything else has changed.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils._pytree import tree_leaves

from distsess.engine.across import SeveralMicroBatchesError
from distsess.engine.buffers import KeptBuffers
from distsess.engine.hook import Hook
from distsess.engine.measurer import Measurer
from distsess.engine.state import TrainState
from distsess.engine.transport import LostPeerError
from distsess.feed.cut import DealtBatch

_MOST_BYTES, _BYTES_A_VALUE = 2**20, 1000
"""Of a hook's state that is copied. Any value costs Python as much time as that many bytes."""


class Undo:
    def __init__(self, state: TrainState, measurer: Measurer) -> None:
        self._state, self._measurer = state, measurer
        self._small = list(state.hooks)
        self._kept: list[tuple[Hook, Any]] = []
        """Any other hook is not rewound, so the trial passes only if it may run twice."""
        self._flags: list[bool] = []

    @contextmanager
    def around_hooks(self) -> Iterator[None]:
        """Those that begin an update."""
        self._kept = []
        for hook in self._small:
            with suppress(Exception):  # it may have no state yet, or one that resists a copy
                if _is_small(state := hook.state_dict()):
                    self._kept.append((hook, copy.deepcopy(state)))
                else:
                    self._small = [other for other in self._small if other is not hook]
        yield
        self._flags = self._state.flags()

    def succeeds(self, batch: DealtBatch, run_hooks: Callable[[], None]) -> bool:
        """Whether beginning the update again gives the state that its first beginning left.

        The guard has put the buffers back. After False, the state is of no use.
        """
        try:
            return self._state.flags() == self._flags and self._trial(batch, run_hooks)
        except Exception:  # if it is the task's own, it will come again
            return False

    def _trial(self, batch: DealtBatch, run_hooks: Callable[[], None]) -> bool:
        state, measurer = self._state, self._measurer
        begun = state.digest()
        self._rewind_hooks()
        run_hooks()
        (buffers := KeptBuffers(measurer.stored_buffers)).keep()
        versions = self._versions()
        with suppress(LostPeerError, SeveralMicroBatchesError):  # as far as `ds.gather`
            measurer(batch, next(iter(batch.mine)), {}, eager=True)
        buffers.put_back()
        # Even a write that changes nothing now may have replaced what the first pass had read.
        is_same = self._versions() == versions and state.digest() == begun
        self._rewind_hooks()
        return is_same

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._state.model.parameters()]

    def _rewind_hooks(self) -> None:
        for hook, state in self._kept:
            hook.load_state_dict(copy.deepcopy(state))


def _is_small(state: Any) -> bool:
    sizes = (getattr(leaf, "nbytes", 0) + _BYTES_A_VALUE for leaf in tree_leaves(state))
    return sum(sizes) <= _MOST_BYTES
