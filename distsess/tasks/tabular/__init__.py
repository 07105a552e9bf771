"""Classification and regression on a table."""

from distsess.tasks.tabular.options import Options as Options
from distsess.tasks.tabular.task import Tabular as Tabular
