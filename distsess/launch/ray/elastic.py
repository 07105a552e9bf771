"""Makes an elastic run follow its cluster promptly, and commit before it grows."""

import pickle
from collections.abc import Iterable

import ray

from distsess.control.events import Committed, Started
from distsess.launch.messages import Lost


class NodeWatch:
    """Ray Train sizes a run from a list of nodes that it refreshes only every 20 s.

    So it would keep asking for a dead node. It also grows a run by killing the workers
    unannounced, so a new node is pointed out to it only once they have committed.
    """

    def __init__(self) -> None:
        self._nodes = _live_nodes()
        self._training = self._node_waits = False

    def wants_commit(self) -> bool:
        """Looks at the cluster. True once for each arrival of nodes."""
        known, self._nodes = self._nodes, _live_nodes()
        arrived = bool(self._nodes - known)
        self._node_waits |= arrived
        if known - self._nodes or (self._node_waits and not self._training):
            self._refresh()
        return arrived

    def overhear(self, messages: Iterable[bytes]) -> None:
        for message in map(pickle.loads, messages):
            if isinstance(message, Started | Lost):
                self._training = isinstance(message, Started)
            elif isinstance(message, Committed) and self._node_waits:
                self._refresh()

    def _refresh(self) -> None:
        self._node_waits = False
        try:
            keeper = ray.get_actor("AutoscalingCoordinator", namespace="AutoscalingCoordinator")
        except ValueError:  # not started yet, and it starts with a fresh list
            return
        keeper.get_reserved_resources.remote("distsess", recompute=True)


def _live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
