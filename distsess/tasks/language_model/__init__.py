"""The `language_model` task: a word-level model of text with one sentence a line."""

from distsess.tasks.language_model.options import Options
from distsess.tasks.language_model.task import LanguageModel

__all__ = ["LanguageModel", "Options"]
