"""How readings become a value, and whether that value beats the candidate's."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from distsess.config.keys import Goal, ValidationConfig
from distsess.control.state import Centre
from distsess.errors import InputError, suggestion

Statistic = Callable[[list[float]], float]
STATISTICS: dict[str, Statistic] = {
    "median": statistics.median,
    "mean": statistics.fmean,
    "min": min,
    "max": max,
}

_LESS = "loss perplexity error mse rmse mae squared_error cross_entropy binary_cross_entropy"
_MORE = "accuracy correlation mrr ndcg auc roc_auc f1"
KNOWN_GOALS: dict[str, Goal] = {
    **dict.fromkeys(_LESS.split(), "min"),
    **dict.fromkeys(_MORE.split(), "max"),
}


def check_pairs(config: ValidationConfig, batches: int) -> None:
    if config.confidence and batches < 2:
        raise InputError(
            "validation.confidence: a paired test needs several batches; "
            "lower validation.batch_size"
        )


@dataclass(frozen=True)
class Criterion:
    config: ValidationConfig
    statistic: Statistic

    def reading(self, metrics: Mapping[str, float]) -> float:
        name = self.config.metric
        if name not in metrics:
            raise InputError(
                f"validation.metric: the task reports no {name!r}; {suggestion(name, metrics)}"
            )
        return metrics[name]

    def beats(self, new: Centre, old: Centre | None) -> bool:
        if old is None or old.value is None or new.value is None:
            return True
        config = self.config
        gain, margin = self._gain(new.value, old.value), config.min_improvement * abs(old.value)
        if config.require_train:
            trained = (self.reading(centre.metrics["train"]) for centre in (new, old))
            if not self._gain(*trained) > 0:
                return False
        # Accuracy moves in steps, so there a better fit to the training set breaks a tie.
        tie_wins = config.require_train and config.goal == "max" and gain == margin
        return (gain > margin or tie_wins) and self._is_significant(new, old)

    def _gain(self, new: float, old: float) -> float:
        return new - old if self.config.goal == "max" else old - new

    def _is_significant(self, new: Centre, old: Centre) -> bool:
        if self.config.confidence is None:
            return True
        from scipy.special import stdtr  # slow to import, and seldom needed

        pairs = zip(new.batch_values, old.batch_values, strict=True)
        gains = [gain for pair in pairs if math.isfinite(gain := self._gain(*pair))]
        if len(gains) < 2:
            return False
        mean, error = statistics.fmean(gains), statistics.stdev(gains) / math.sqrt(len(gains))
        if error == 0:
            return mean > 0
        return bool(stdtr(len(gains) - 1, mean / error) > self.config.confidence)
