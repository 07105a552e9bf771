"""A PyTorch trainer that gives the same run however it is killed or resized."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from distsess.candidate import load as load
    from distsess.config.keys import BatchConfig as BatchConfig
    from distsess.config.keys import CheckpointConfig as CheckpointConfig
    from distsess.config.keys import ClusterConfig as ClusterConfig
    from distsess.config.keys import Config as Config
    from distsess.config.keys import OptimizerConfig as OptimizerConfig
    from distsess.config.keys import ScheduleConfig as ScheduleConfig
    from distsess.config.keys import StopConfig as StopConfig
    from distsess.config.keys import TestConfig as TestConfig
    from distsess.config.keys import TrackingConfig as TrackingConfig
    from distsess.config.keys import ValidationConfig as ValidationConfig
    from distsess.control.events import Anneal as Anneal
    from distsess.control.events import Committed as Committed
    from distsess.control.events import EpochEnded as EpochEnded
    from distsess.control.events import Event as Event
    from distsess.control.events import Finished as Finished
    from distsess.control.events import Log as Log
    from distsess.control.events import RolledBack as RolledBack
    from distsess.control.events import Save as Save
    from distsess.control.events import Skipped as Skipped
    from distsess.control.events import Started as Started
    from distsess.control.events import Stop as Stop
    from distsess.control.events import Trained as Trained
    from distsess.control.events import Validated as Validated
    from distsess.control.result import Result as Result
    from distsess.control.sums import Sum as Sum
    from distsess.engine import metrics as metrics
    from distsess.engine.across import Rows as Rows
    from distsess.engine.across import gather as gather
    from distsess.engine.hook import Hook as Hook
    from distsess.engine.task import Task as Task
    from distsess.errors import InputError as InputError
    from distsess.errors import RunError as RunError
    from distsess.session import TrainingSession as TrainingSession

# Names load on first use, so that `distsess status` and `--help` never wait for torch.
_NAMES = {
    "candidate": "load",
    "config.keys": "BatchConfig CheckpointConfig ClusterConfig Config OptimizerConfig "
    "ScheduleConfig StopConfig TestConfig TrackingConfig ValidationConfig",
    "control.events": "Anneal Committed EpochEnded Event Finished Log RolledBack Save Skipped "
    "Started Stop Trained Validated",
    "control.result": "Result",
    "control.sums": "Sum",
    "engine.across": "Rows gather",
    "engine.hook": "Hook",
    "engine.task": "Task",
    "errors": "InputError RunError",
    "session": "TrainingSession",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = [*_HOMES, "metrics"]


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module("distsess.engine.metrics")
    if name in _HOMES:
        return getattr(import_module(f"distsess.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'distsess' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
