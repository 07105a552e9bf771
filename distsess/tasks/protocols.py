"""What a task may do beyond `Task`. Any task that has a protocol's methods gets its use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from distsess.engine.task import Dataset

Columns = dict[str, list[Any]]


@runtime_checkable
class ReadsForPrediction(Protocol):
    def read_for_prediction(self, path: str) -> Dataset:
        """For `distsess predict`, in place of `read`: with a sample for all that `read` omits."""


@runtime_checkable
class ExplainsData(Protocol):
    def explain_data(self, datasets: Mapping[str, Any]) -> dict[str, Any]:
        """For `--dry-run`: JSON-like facts about the splits that `dataset` returned."""


@runtime_checkable
class ContinuesText(Protocol):
    def continue_text(self, model: Any, prefix: str, temperature: float, max_length: int) -> str:
        """For `distsess sample`: text that goes on from `prefix`, drawn with torch's generator."""


@runtime_checkable
class AnswersPrompts(Protocol):
    def answer_prompt(self, model: Any, prompt: str, temperature: float, max_length: int) -> str:
        """For `distsess sample --prompt`: the answer alone, drawn with torch's generator."""


@runtime_checkable
class ExportsAdapter(Protocol):
    def export_peft(self, model: Any, folder: Path, weights: Mapping[str, Any]) -> None:
        """For `--format peft`. The model may lack its weights. Each is read as it is looked up."""


@runtime_checkable
class ExportsHuggingFace(Protocol):
    def export_huggingface(self, model: Any, folder: Path) -> None:
        """For `--format huggingface`: writes what `from_pretrained` loads.

        One that also takes `weights=None` saves a large model without holding it. It is then called
        for each part of the `state_dict`, with a model that lacks its weights.
        """


@runtime_checkable
class ServesColumns(Protocol):
    """The MLflow model takes raw columns.

    `serving_types` may give some of them MLflow types, and `serving_packages` may add requirements.
    """

    def serving_example(self) -> Columns:
        """One row or more, which name the columns."""

    def serving_dataset(self, columns: Columns) -> Dataset:
        """A sample for each row. `read` would leave an entry in the cache for every request."""
