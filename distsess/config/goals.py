"""Which way each built-in metric improves."""

from distsess.config.keys import Goal

_LESS = "loss perplexity error mse rmse mae squared_error cross_entropy binary_cross_entropy"
_MORE = "accuracy correlation mrr ndcg auc roc_auc f1"
KNOWN_GOALS: dict[str, Goal] = {
    **dict.fromkeys(_LESS.split(), "min"),
    **dict.fromkeys(_MORE.split(), "max"),
}
