"""What a worker is given, and what every way of starting workers offers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from distsess.control.criterion import Statistic
from distsess.control.events import Callback, Event
from distsess.control.plan import Plan
from distsess.engine.hook import Hook
from distsess.engine.task import Dataset, Task
from distsess.launch.interrupts import Interrupts


@dataclass(frozen=True)
class Job:
    plan: Plan
    task: Task
    callbacks: list[Callback]
    statistic: Statistic
    recipe: dict[str, Any]
    hooks: Sequence[Hook] = ()
    session: str = ""
    profile: bool = False
    datasets: Mapping[str, Dataset] = field(default_factory=dict)
    """Already open in the driver. They are not pickled: other processes open their own."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "datasets": {}}


class Launcher(Protocol):
    def check(self, job: Job) -> None:
        """Raises InputError if these workers can never run `job`. Writes nothing."""

    def run(self, job: Job, show: Callable[[Event], None], interrupts: Interrupts) -> None:
        """Returns once the run has finished or been interrupted."""

    def close(self) -> None:
        """Leaves no process behind."""
