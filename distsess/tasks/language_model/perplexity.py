"""The metrics of both language-modelling tasks."""

import math
from collections.abc import Mapping

from distsess.control.sums import Sum


def with_perplexity(sums: Mapping[str, Sum]) -> dict[str, float]:
    loss = sums["loss"].mean
    try:
        return {"loss": loss, "perplexity": math.exp(loss)}
    except OverflowError:
        return {"loss": loss, "perplexity": math.inf}
