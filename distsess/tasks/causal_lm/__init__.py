"""The `causal_lm` task: fine-tune a Hugging Face language model."""

from distsess.tasks.causal_lm.task import CausalLM, Options

__all__ = ["CausalLM", "Options"]
