"""What a worker is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distsess.control.criterion import Statistic
from distsess.control.events import Callback
from distsess.control.plan import Plan
from distsess.engine.datasets import Data
from distsess.engine.hook import Hook
from distsess.engine.task import Task
from distsess.provenance import Provenance


@dataclass(frozen=True)
class Job:
    plan: Plan
    task: Task
    callbacks: list[Callback]
    statistic: Statistic
    recipe: dict[str, Any]
    hooks: Sequence[Hook] = ()
    session: str = ""
    provenance: Provenance | None = None
    profile: bool = False
    rehearsed: bool = False
    """The caller has done it, so a first start need not."""
    datasets: Mapping[str, Data] = field(default_factory=dict)
    """Already open in the driver. They are not pickled: other processes open their own."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "datasets": {}}
