"""Objects that a task builds from its assets, such as a vocabulary from its list of words."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from distsess.engine.task import Task

T = TypeVar("T")


class FromAsset(Generic[T]):
    """An attribute that is `build(task.assets[key])`, built again when a load replaces that."""

    def __init__(self, key: str, build: Callable[[Any], T]) -> None:
        self._key, self._build = key, build

    def __get__(self, task: Task, kind: type | None = None) -> T:
        if task is None:
            return self  # looked up on the class
        asset, built = task.assets[self._key], vars(task).setdefault("_from_assets", _Built())
        if self._key not in built or built[self._key][0] is not asset:
            built[self._key] = asset, self._build(asset)
        found: T = built[self._key][1]
        return found


class _Built(dict[str, tuple[Any, Any]]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A worker builds its own, since an object may name a folder in this machine's cache."""
        return _Built, ()
