"""Settings that suit tables in general. They depend only on a table's size and kind."""

import math
from typing import Any

from distsess.tasks.tabular.layers import Layer

_WIDTH, _DROPOUT = 128, 0.1
_WINDOW_GAP = 25  # updates; an epoch of a small table is too short to show progress


def default_layers(sequences: bool) -> list[Layer]:
    """Part of the stored format: a run with `layers: null` is rebuilt from these."""
    recurrent = [Layer(type="embedding", size=64), Layer(type="lstm", size=64)]
    block = [Layer(size=_WIDTH), Layer(type="dropout", rate=_DROPOUT)]
    return (recurrent if sequences else []) + block * 2


def default_settings(rows: int, batch: int | None, metric: str) -> dict[str, Any]:
    batch = batch or min(512, max(32, 2 ** round(math.log2(rows) / 2)))
    epochs_between = math.ceil(_WINDOW_GAP / math.ceil(rows / batch))
    return {
        "batch": {"size": batch},
        "optimizer": {"name": "adamw", "lr": 0.003},
        "validation": {"metric": metric, "every": f"{epochs_between} epochs", "patience": 4},
        "stop": {"max_epochs": 100 * epochs_between},
    }
