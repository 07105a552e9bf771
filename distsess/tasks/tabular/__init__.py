"""The `tabular` task: classification and regression on a table."""

from distsess.tasks.tabular.options import Options
from distsess.tasks.tabular.task import Tabular

__all__ = ["Options", "Tabular"]
