"""The `causal_lm` task: fine-tune or pre-train a Hugging Face language model."""

from distsess.tasks.causal_lm.options import Options
from distsess.tasks.causal_lm.task import CausalLM

__all__ = ["CausalLM", "Options"]
